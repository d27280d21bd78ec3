"""Chooses how many rows' logits exist at one time."""

from pallas_kernels.shapes import cdiv, round_up

FEW_CHUNKS = 4  # Up to here, the weights' gradient may be summed in bfloat16, to save memory.
_LEAST_BYTES = 2**25
_MOST_BYTES = 2**30


def choose_chunk_rows(rows: int, vocabulary: int) -> int:
    """Cuts the rows into `FEW_CHUNKS`, or into as many as keep each one's bytes within bounds."""
    size = 2 * rows * vocabulary
    chunks = max(min(FEW_CHUNKS, cdiv(size, _LEAST_BYTES)), cdiv(size, _MOST_BYTES))
    return round_up(cdiv(rows, chunks), 64)
