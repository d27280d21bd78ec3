"""Text generation. The names below are the whole public interface."""

from infer.engine.api import Engine, Stream
from infer.engine.options import Request
from infer.engine.transcript import Completion

__all__ = ["Completion", "Engine", "Request", "Stream"]
