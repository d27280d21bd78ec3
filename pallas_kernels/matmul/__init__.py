"""Matmuls with fused epilogues."""
