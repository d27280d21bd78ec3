"""Finds one head's rows in an array `[batch, seq, heads, head_dim]`."""

from pallas_kernels.gpu.mosaic import Index, Ref
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix


def rows_of(
    ref: Ref, batch: Index, row: Index, head: Index, end: Index | None = None, column: int = 0
) -> GlobalMatrix:
    return GlobalMatrix(ref, (batch, row, head, column), axis=1, end=end)
