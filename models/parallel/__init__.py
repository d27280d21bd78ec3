"""Tensor parallelism: one model, of which each device holds and computes a share."""
