"""The dense matmuls and their gradients from operands that are rounded to fp8, for training."""
