"""Quantization schemes, and their formats in checkpoints."""
