"""Matmuls with quantized operands."""
