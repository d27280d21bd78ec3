"""Text generation. The names below are the whole public interface."""

from infer.engine import Engine, Stream
from infer.transcript import Completion

__all__ = ["Completion", "Engine", "Stream"]
