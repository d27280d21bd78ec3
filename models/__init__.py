"""Flax NNX models on the kernels. `load` is the whole public interface."""

from models.checkpoint import load

__all__ = ["load"]
