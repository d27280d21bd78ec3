"""Chooses attention's tiles from the shapes alone."""

import dataclasses
from typing import Literal

from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.shapes import cdiv, round_up

MAX_HEAD_DIM = 512
MAX_LATENT_DIM = 576  # For keys whose start is also the values.
MAX_SUMS = 256  # The columns of a result that one warpgroup's registers hold.
PAGE_MULTIPLE = 64  # A page's size is a multiple of this, the most keys that one copy reads.
BLOCK_Q = 128  # 64 queries for each of two consumer warpgroups.

type Wanted = Literal["q", "kv", "k", "v"]  # The gradients of one backward launch.


@dataclasses.dataclass(frozen=True)
class ForwardTiles:
    block_kv: int
    stages: int
    q_stages: int
    cluster: int = 1  # Thread blocks, with neighbouring queries, that share keys and values.
    q_in_registers: int = 0  # Panels of the queries, which wgmma need not read again.


@dataclasses.dataclass(frozen=True)
class BackwardTiles:
    block: int  # Streamed rows in each stage.
    stages: int
    held_stages: int
    # Then v or the cotangent has one stage, and the gradient goes out through the held rows.
    is_tight: bool = False
    overlaps: bool = False  # The weights are computed while the tensor cores make their cotangents.


@dataclasses.dataclass(frozen=True)
class DecodeTiles:
    block_kv: int
    stages: int
    splits: int  # Thread blocks that share one row of the cache.


@dataclasses.dataclass(frozen=True)
class PortableTiles:
    """One warpgroup holds `rows` rows of one side, and visits the other a `block` at a time."""

    rows: int
    block: int


def choose_forward_tiles(head_dim: int, has_spare_registers: bool = False) -> ForwardTiles:
    """Chooses the forward tiles.

    With blocks of 64 keys, shared memory's bandwidth is the limit, so some of the queries stay in
    registers if they can. Blocks of 128 in one stage are 30% slower, and multicast
    gains under 1%.
    """
    if head_dim <= 64:
        return ForwardTiles(128, stages=4, q_stages=2)
    if head_dim <= 128:
        return ForwardTiles(128, stages=2, q_stages=2)
    return ForwardTiles(64, stages=2, q_stages=1, q_in_registers=2 * has_spare_registers)


def pairs_up(heads: int, q_len: int, sms: int) -> bool:
    """Says whether clusters of two thread blocks should share keys and values.

    A head's blocks of queries must be even in number, and all of them together more than one
    wave. `heads` counts those of the whole batch.

    On an H100 single ones are up to 6% slower at 4608 keys, and up to 20% at a few hundred.
    """
    q_blocks = cdiv(q_len, BLOCK_Q)
    return q_blocks % 2 == 0 and heads * q_blocks > sms


def choose_fp8_forward_tiles(head_dim: int) -> ForwardTiles:
    """Chooses tiles that leave room for a block of fp8 keys and one of values as they land."""
    block_kv = choose_forward_tiles(head_dim).block_kv
    return ForwardTiles(block_kv, stages=2 if head_dim <= 192 else 1, q_stages=1 + (head_dim <= 64))


def column_ranges(width: int) -> list[range]:
    """Cuts a result into the columns of each launch, on the portable tier."""
    return [range(start, min(start + MAX_SUMS, width)) for start in range(0, width, MAX_SUMS)]


def backward_launches(head_dim: int) -> tuple[Wanted, ...]:
    """Returns the gradients of each backward launch. The registers hold 256 columns of them."""
    return ("q", "kv") if head_dim <= 128 else ("q", "k", "v")


def choose_backward_tiles(
    qk_dim: int, v_dim: int, wanted: Wanted, scoring: Scoring
) -> BackwardTiles:
    crowded = scoring.is_crowded
    if max(qk_dim, v_dim) <= 64:
        return BackwardTiles(64 if crowded else 128, stages=3, held_stages=2)
    if max(qk_dim, v_dim) <= 128:
        block = 64 if wanted == "kv" or crowded else 128  # Two gradients take twice the registers.
        is_plain = not crowded and scoring.softcap is None and scoring.slopes is None
        return BackwardTiles(block, stages=256 // block, held_stages=1, overlaps=is_plain)
    is_tight = cdiv(qk_dim, 64) + cdiv(v_dim, 64) > 6 and wanted != "v"
    return BackwardTiles(64, stages=2, held_stages=1, is_tight=is_tight)


def choose_decode_tiles(
    rows: int, capacity: int, head_dim: int, sms: int, in_fp8: bool = False
) -> DecodeTiles:
    """Chooses the decode tiles for a batch with `rows` K/V heads in all.

    Up to heads of 128, two thread blocks fit on an SM, or three for a cache in fp8.
    """
    block_kv = 128 if head_dim <= 64 and not in_fp8 else 64
    return DecodeTiles(block_kv, 2, max(1, min(sms // rows, cdiv(capacity, 128), 32)))


def choose_portable_forward_tiles(
    head_dim: int, q_len: int, crowded: bool = False
) -> PortableTiles:
    """Chooses tiles that fit in 99 KiB of shared memory, as all portable tiles do."""
    if head_dim > 128:
        return PortableTiles(64, 32 if head_dim <= MAX_SUMS else 16)
    if q_len <= 64 or crowded:
        return PortableTiles(64, 64)
    return PortableTiles(128, 64 if head_dim <= 64 else 32)


def choose_portable_backward_tiles(
    head_dim: int, of_keys: bool, crowded: bool, capability: float
) -> PortableTiles:
    if head_dim > 128:
        return PortableTiles(64, 16)
    if crowded or (head_dim > 64 and capability >= 10):  # The tiles below would spill.
        return PortableTiles(64, 32 if of_keys and head_dim > 64 else 64)
    if of_keys:  # Two gradients take twice the registers.
        return PortableTiles(128, 32) if head_dim <= 64 else PortableTiles(64, 64)
    return PortableTiles(128, 64 if head_dim <= 64 else 32)


def portable_backward_bytes(head_dim: int) -> int:
    """Returns the shared memory that heads above 256 need, with one slot for the streamed rows."""
    return 2 * (64 + 16) * round_up(head_dim, 64) * 2 + 1024


def choose_score_gradient_tiles(head_dim: int) -> PortableTiles:
    return PortableTiles(64, 64 if head_dim <= 128 else 32 if head_dim <= MAX_SUMS else 16)


def choose_portable_decode_tiles(rows: int, capacity: int, head_dim: int, sms: int) -> DecodeTiles:
    splits = max(1, min(2 * sms // rows, cdiv(capacity, 128), 32))
    if head_dim > MAX_SUMS:
        return DecodeTiles(16, 1, splits)
    return DecodeTiles(64 if head_dim <= 128 else 32, 2, splits)
