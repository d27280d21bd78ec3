"""Quantized matrices, and products with them."""
