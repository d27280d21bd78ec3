"""One row of the benchmark's table."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    unit: str
    ours: float
    peers: dict[str, float]  # Measured in the same run. The first is the one to compare with.
    ratio: float | None  # Above 1, ours is better. None if the peer is not installed.
    rate: str = ""  # Ours again, as TFLOP/s or TB/s; or its memory.
    # Ours, for the roofline. Only matmuls count as operations, and each array's bytes count once.
    flops_per_second: float = 0
    bytes_per_second: float = 0

    @property
    def peer(self) -> str:
        return next(iter(self.peers))
