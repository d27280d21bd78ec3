"""The GEMM of the portable tier."""
