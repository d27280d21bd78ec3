"""Generating and embedding. The names below are the whole public interface."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from infer.encoder.api import Encoder
    from infer.engine.api import Completion, Engine, Request, RequestState, Statistics, Stream
    from infer.images.engine import ImageEngine

# A user's own folder of this name, with no `__init__.py`, stays importable, and imports no JAX.
__path__ = pkgutil.extend_path(__path__, __name__)
__all__ = [
    "Completion",
    "Encoder",
    "Engine",
    "ImageEngine",
    "Request",
    "RequestState",
    "Statistics",
    "Stream",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'infer' has no attribute {name!r}")
    from pallas_kernels import shadowing

    shadowing.raise_if_hidden("models")
    module = {"Encoder": "encoder.api", "ImageEngine": "images.engine"}.get(name, "engine.api")
    return pkgutil.resolve_name(f"infer.{module}:{name}")
