"""Flax NNX models on the kernels. `load` and `save` are the whole public interface."""

from models.checkpoint.write import save
from models.loading import load

__all__ = ["load", "save"]
