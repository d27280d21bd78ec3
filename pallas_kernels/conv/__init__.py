"""Convolution as an implicit GEMM."""
