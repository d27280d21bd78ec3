"""Softmaxes of rows, and cross-entropy from logits."""
