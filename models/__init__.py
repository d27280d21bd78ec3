"""Flax NNX models on the kernels. `load` is the whole public interface."""

from models.loading import load

__all__ = ["load"]
