"""One row of the benchmark's table."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    unit: str
    ours: float
    peers: dict[str, float]  # Measured in the same run. The first is the one to compare with.
    ratio: float | None  # Above 1, ours is better. None if the peer is not installed.
    rate: str = ""  # Our result in other terms, such as TFLOP/s, TB/s or memory.
    # Our rates for the roofline. Only matmuls count as operations, and each array counts once.
    flops_per_second: float = 0
    bytes_per_second: float = 0
    latency: dict[str, Any] | None = None  # A load, and each delay's median and p99 there.

    @property
    def peer(self) -> str:
        return next(iter(self.peers))
