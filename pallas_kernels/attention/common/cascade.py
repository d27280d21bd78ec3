"""Cascade decoding: further thread blocks take the start of rows' keys, and a kernel merges them.

A row's *prefix* is those of its pages that its own thread block leaves out. It is cut into *parts*.
A part's thread block attends for a whole tile of neighbouring tokens, since wgmma has rows to
spare. So a prefix that the tile's rows share, such as a system prompt, is read once. A row that
shares nothing gets a prefix if it is so long that the other rows would finish well before it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.common.cache import DecodingRows
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import MMA_ROWS, THREADS, Ref, grid_index, unravel
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.shapes import cdiv, pad_to_multiple
from pallas_kernels.target import Target

_LEAST_KEYS = 512  # A shorter part, or a smaller saving, does not repay the merge.
_LEAST_SHARE = 4  # A row shares a prefix only if it is at most this many times as long.
_VECTOR = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cascade:
    """The prefixes of one call. Inside a kernel the arrays are refs."""

    # For each row:
    skipped: Any  # The keys of its prefix.
    first_part: Any
    parts: Any  # How many its prefix has.
    place: Any  # Its index in their tile.
    # For each part:
    row: Any  # A row whose page table lists it.
    token: Any  # The first of its tile, or -1 if it is not in use.
    start: Any
    end: Any

    tile: int = jax.tree.static()  # The tokens of a part's thread block.


def tile_tokens(group: int) -> int:
    """Returns the tokens in a tile, or 0 if the group is too large.

    The tile has a run of rows for each query head of the group. TMA starts each at a multiple of 8.
    """
    return MMA_ROWS // group // 8 * 8


def plan(rows: DecodingRows, pages: jax.Array, groups: int, tile: int, sms: int) -> Cascade:
    """Finds the prefixes, and cuts them so that no thread block has more than an even share.

    A row takes a thread block for each of its `groups` of heads. With a `tile` of one token, no
    prefix is shared.
    """
    page_size = pages.shape[1]
    workers = cdiv(2 * sms, groups)
    least = cdiv(_LEAST_KEYS, page_size)
    index = jnp.arange(rows.count, dtype=jnp.int32)
    tokens = index if rows.tokens is None else rows.tokens
    # The page with the query's own key stays with the row, whose thread block writes that key.
    # `whole` counts the pages before it.
    whole = jnp.where(tokens < 0, 0, jnp.clip(rows.lengths, 1, rows.capacity(pages)) - 1)
    whole //= page_size
    shares: Any = workers
    if tile > 1:
        shared, owner = _shared_pages(rows.page_table, whole, tokens, tile, least)
    else:  # Each row rounds its parts up, which must not start a third wave of thread blocks.
        shared, owner = jnp.zeros_like(whole), index
        shares = jnp.maximum(workers - (whole > 0).sum(dtype=jnp.int32), cdiv(workers, 2))
    is_owner = owner == index

    size = jnp.maximum((whole - shared * ~is_owner).sum() // shares + 1, least)
    alone = jnp.maximum(whole - 1, 0) // size
    parts = jnp.where(shared > 0, (shared + size - 1) // size, alone)
    skipped = jnp.where(shared > 0, shared, whole * alone // (alone + 1))
    ends = jnp.cumsum(parts * is_owner, dtype=jnp.int32)
    first_part = (ends - parts)[owner]

    part = jnp.arange(workers + 2 * cdiv(rows.count, tile) * (tile > 1), dtype=jnp.int32)
    row = jnp.minimum((ends <= part[:, None]).sum(axis=1, dtype=jnp.int32), rows.count - 1)
    start, end = (
        skipped[row] * (part - first_part[row] + i) // jnp.maximum(parts[row], 1) * page_size
        for i in (0, 1)
    )
    token = jnp.where(part < ends[-1], tokens[row], -1)
    place = tokens - tokens[owner]
    return Cascade(skipped * page_size, first_part, parts, place, row, token, start, end, tile)


def _shared_pages(
    table: jax.Array, whole: jax.Array, tokens: jax.Array, tile: int, least: int
) -> tuple[jax.Array, jax.Array]:
    """Returns how many pages each row shares, and the first row that it shares them with.

    Each run of `tile` rows gets a prefix for each of its two commonest first pages, since it often
    holds the samples of two prompts. A row that shares nothing names itself.
    """
    count, width = table.shape
    table = pad_to_multiple(table, tile, 1).reshape(-1, tile, width)
    whole, tokens = (pad_to_multiple(x, tile).reshape(-1, tile) for x in (whole, tokens))
    firsts = table[:, :, 0]
    is_alike = (firsts[:, :, None] == firsts[:, None]) & (whole[:, None] > 0)
    votes = is_alike.sum(axis=2) * (whole > 0)
    votes = jnp.stack([votes, votes * (firsts != _best(firsts, votes))])
    lengths, owners = jax.vmap(lambda each: _prefix(table, whole, tokens, each, least))(votes)
    owner = jnp.where(lengths[0] > 0, owners[0], owners[1])
    return lengths.max(axis=0).ravel()[:count], owner.ravel()[:count]


def _prefix(
    table: jax.Array, whole: jax.Array, tokens: jax.Array, votes: jax.Array, least: int
) -> tuple[jax.Array, jax.Array]:
    """Finds a prefix for each run of rows to share.

    It is the start of the row with the most votes, cut at the length that saves the most reads.
    The arrays are `[runs, tile, ...]`. A row with no votes takes no part.
    """
    _, tile, width = table.shape
    differs = table != _best(table, votes)
    common = jnp.where(differs, jnp.arange(width, dtype=jnp.int32)[None, None], width).min(axis=2)
    common = jnp.minimum(common, whole) * (votes > 0)
    # A prompt's tokens may lie between the rows, and push the later ones out of the tile.
    common *= tokens < _best(tokens, common > 0) + tile

    def joins(pages: jax.Array) -> jax.Array:
        """Says for each of these lengths of the prefix which rows would share it."""
        pages = pages[:, :, None]
        return (common[:, None] >= pages) & (_LEAST_SHARE * pages >= whole[:, None]) & (pages > 0)

    savings = common * (joins(common).sum(axis=2, dtype=jnp.int32) - 1)
    length = _best(common * (savings >= least), savings)
    is_member = joins(length)[:, 0]
    index = jnp.arange(whole.size, dtype=jnp.int32).reshape(whole.shape)
    return length * is_member, jnp.where(is_member, _best(index, is_member), index)


def _best(values: jax.Array, scores: jax.Array) -> jax.Array:
    """Returns the values of each run's row with the highest score."""
    chosen = scores.argmax(axis=1).reshape(-1, *[1] * (values.ndim - 1))
    return jnp.take_along_axis(values, chosen, axis=1)


def merged(
    results: list[jax.Array], cascade: Cascade, rows: DecodingRows, target: Target
) -> jax.Array:
    """Folds each row's parts into its own result, in place.

    `results` are the rows' values `[tokens, heads, dim]` and their log-sum-exps in base 2, and then
    those of the parts, `[parts, groups, rows, dim]`. A log-sum-exp is repeated along its last axis.
    """
    _, heads, dim = results[0].shape
    group = heads // results[2].shape[1]
    tile = Registers(THREADS, 2, _VECTOR, target)
    sizes = rows.count, cdiv(heads * dim, tile.shape[1])

    def body(
        out: Ref, logs: Ref, values: Ref, part_logs: Ref, cascade: Cascade, rows: DecodingRows
    ) -> None:
        row, chunk = unravel(grid_index("block"), sizes)
        count = cascade.parts[row]

        @pl.when(count > 0)
        def _() -> None:
            token = rows.token(row)
            first = cascade.first_part[row]
            flat = chunk * tile.shape[1] + tile.starts.iota(1) * _VECTOR
            head = lax.div(flat, dim)
            column = flat - head * dim
            kv_head = lax.div(head, group)
            place = cascade.place[row]
            if group > 1:  # Mosaic cannot compile the zeros that this would be folded to.
                place += (head - kv_head * group) * cascade.tile

            def fold(part: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                sums, total, top = state
                log = tile.load(part_logs, part, kv_head, place, 0)
                value = tile.load(values, part, kv_head, place, column)
                peak = jnp.maximum(top, log)
                old, new = jnp.exp2(top - peak), jnp.exp2(log - peak)
                return sums * old + value * new, total * old + new, peak

            own = tile.load(out, token, head, column).astype(jnp.float32)
            state = own, tile.full(1), tile.load(logs, token, head, 0)
            sums, total, _ = lax.fori_loop(first, first + count, fold, state)
            tile.store(out, token, head, column, value=sums / total)

    grid = {"block": sizes[0] * sizes[1]}
    kernel = mosaic.launch(
        body, target, name="decode_attention_cascade", out_type=(), grid=grid, in_place=1
    )
    return kernel(*results, cascade, rows)[0]
