"""Keys and values in fp8, which land in shared memory as they are and are widened there.

wgmma could multiply the keys' codes, but only by queries in fp8. It cannot take the values' codes
at all, since it transposes no 8-bit operand. The codes become float16, for which there is an
instruction, and so do the queries. Widening to bfloat16 makes prompts 7% slower.

Decoding widens a block and then multiplies it. Widening during the matmul before is 3% slower.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.mosaic import PANEL, SWIZZLED, THREADS, WGMMA, Index, Ref, Tile, span
from pallas_kernels.target import Target

_CHUNK = 8  # Values that a thread widens together.


def fetch(
    cache: Ref, places: Sequence[tuple[Index, Index]], head: Index, codes: Ref, landed: Ref
) -> None:
    """Starts copying a block into `codes[keys, panels * 64]`. Each piece arrives on `landed`."""
    rows = codes.shape[0] // len(places)
    for i, (page, start) in enumerate(places):
        window = cache.at[page, span(start, rows), head, span(0, codes.shape[1])]
        plgpu.copy_gmem_to_smem(window, codes.at[pl.ds(i * rows, rows)], landed)


def widen(codes: Ref, tile: Tile, valid: Index | None, target: Target, batch: int = 8) -> None:
    """Fills the float16 `tile[panels, keys, 64]` for wgmma, and leaves `codes` free to be refilled.

    Rows past the `valid` ones become zeros. A thread has a `batch` of loads in flight.
    """
    panels, keys, _ = tile.mma.shape
    # Neighbouring threads read neighbouring bytes: those of two panels, if they come in pairs.
    together = 1 if panels % 2 else 2
    lanes = together * PANEL // _CHUNK
    pitch = panels * PANEL
    places = list(itertools.product(range(0, keys, THREADS // lanes), range(0, panels, together)))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SWIZZLED, ptx.SCALAR))
    def convert(_: Any, narrow: ptx.Value, wide: ptx.Value, count: ptx.Int) -> None:
        thread = ptx.thread() & THREADS - 1
        row = thread >> lanes.bit_length() - 1
        lane = thread & lanes - 1
        source = ptx.value(ptx.shared_address(narrow) + row * pitch + lane * _CHUNK)
        # A panel's row is 128 bytes, whose chunks of 16 it permutes.
        own = ((lane >> 3) * keys + row) * 128 + ((lane ^ row) & 7) * 16
        destination = ptx.value(ptx.shared_address(wide) + own)

        def load(top: int, panel: int) -> Any:
            code = f"ld.shared.v2.b32 {{$0, $1}}, [$2+{top * pitch + panel * PANEL}];"
            checks = [] if valid is None else [ptx.value(count - row > top)]
            code = f"mov.b32 $0, 0; mov.b32 $1, 0; @$3 {code}" if checks else code
            return ptx.asm(code, source, *checks, words=2, has_side_effects=True)

        for some in itertools.batched(places, batch):
            for (r, p), words in zip(some, list(itertools.starmap(load, some)), strict=True):
                pairs = [pair for word in words for pair in _as_float16(word)]
                code = f"st.shared.v4.b32 [$0+{(p * keys + r) * 128}], {{$1, $2, $3, $4}};"
                ptx.asm(code, destination, *pairs, has_side_effects=True)

    count = jnp.int32(keys if valid is None else valid)
    if target.interpret:
        is_valid = lax.broadcasted_iota(jnp.int32, codes.shape, 0) < count
        values = jnp.where(is_valid, codes[...].astype(jnp.float16), 0)
        tile.mma[...] = values.reshape(keys, panels, PANEL).swapaxes(0, 1)
    else:
        convert(codes, tile.mma, count)
    plgpu.commit_smem()


def convert_queries(queries: Tile, dtype: Any) -> None:
    """Converts a float16 tile that holds the bits of another dtype."""
    for panel in range(queries.mma.shape[0]):
        bits = plgpu.load(queries[panel].mma, layout=WGMMA)
        values = lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)
        queries[panel].mma[...] = values.astype(jnp.float16)
    plgpu.commit_smem()


def _as_float16(word: ptx.Value) -> list[ptx.Value]:
    code = """{ .reg .b16 a, b; mov.b32 {a, b}, $2;
        cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"""
    return list(ptx.asm(code, word, words=2))
