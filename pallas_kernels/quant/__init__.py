"""Quantized matrices: their format, and rounding to it."""
