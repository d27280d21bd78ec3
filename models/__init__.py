"""Flax NNX models on the kernels. `load` and `save` are the whole public interface."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.checkpoint.write import save
    from models.loading import load

# A user's own folder of this name, with no `__init__.py`, stays importable, and imports no JAX.
__path__ = pkgutil.extend_path(__path__, __name__)
__all__ = ["load", "save"]


def __getattr__(name: str) -> Any:
    if module := {"load": "loading", "save": "checkpoint.write"}.get(name):
        return pkgutil.resolve_name(f"models.{module}:{name}")
    raise AttributeError(f"module 'models' has no attribute {name!r}")
