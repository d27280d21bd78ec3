"""Keys and values in fp8, which land in shared memory as they are and are widened there.

wgmma could multiply the keys' codes, but only by queries in fp8. It cannot take the values' codes
at all, since it transposes no 8-bit operand.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.mosaic import PANEL, SWIZZLED, THREADS, Index, Ref, Tile, span
from pallas_kernels.target import Target

_CHUNK = 8  # Values that a thread widens together.
_LARGEST = 448


def fetch(
    cache: Ref, places: Sequence[tuple[Index, Index]], head: Index, codes: Ref, landed: Ref
) -> None:
    """Starts copying a block into `codes[keys, panels * 64]`. Each piece arrives on `landed`."""
    rows = codes.shape[0] // len(places)
    for i, (page, start) in enumerate(places):
        window = cache.at[page, span(start, rows), head, span(0, codes.shape[1])]
        plgpu.copy_gmem_to_smem(window, codes.at[pl.ds(i * rows, rows)], landed)


def widen(codes: Ref, tile: Tile, target: Target, batch: int = 8) -> None:
    """Fills `tile[panels, keys, 64]` for wgmma, and leaves `codes` free to be overwritten.

    The code for NaN gives a finite number, so that what lies past a row's end needs no clearing.
    A thread has a `batch` of loads in flight.
    """
    (panels, keys, _), dtype = tile.mma.shape, tile.mma.dtype
    # Neighbouring threads read neighbouring bytes: those of two panels, if they come in pairs.
    together = 1 if panels % 2 else 2
    lanes, pitch = together * PANEL // _CHUNK, panels * PANEL
    places = list(itertools.product(range(0, keys, THREADS // lanes), range(0, panels, together)))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SWIZZLED))
    def convert(_: Any, narrow: ptx.Value, wide: ptx.Value) -> None:
        thread = ptx.thread() & THREADS - 1
        row, lane = thread >> lanes.bit_length() - 1, thread & lanes - 1
        source = ptx.value(ptx.shared_address(narrow) + row * pitch + lane * _CHUNK)
        # A panel's row is 128 bytes, whose chunks of 16 it permutes.
        own = ((lane >> 3) * keys + row) * 128 + ((lane ^ row) & 7) * 16
        destination = ptx.value(ptx.shared_address(wide) + own)
        for some in itertools.batched(places, batch):
            loads = (f"ld.shared.v2.b32 {{$0, $1}}, [$2+{r * pitch + p * PANEL}];" for r, p in some)
            loaded = [ptx.asm(code, source, words=2, has_side_effects=True) for code in loads]
            for (r, p), words in zip(some, loaded, strict=True):
                pairs = [_pair(word, half, dtype) for word in words for half in (0, 1)]
                code = f"st.shared.v4.b32 [$0+{(p * keys + r) * 128}], {{$1, $2, $3, $4}};"
                ptx.asm(code, destination, *pairs, has_side_effects=True)

    if target.interpret:
        values = jnp.nan_to_num(codes[...].astype(dtype), nan=_LARGEST)
        tile.mma[...] = values.reshape(keys, panels, PANEL).swapaxes(0, 1)
    else:
        convert(codes, tile.mma)
    plgpu.commit_smem()


def _pair(word: ptx.Value, half: int, dtype: Any) -> ptx.Value:
    """Two codes of four. Each is sign-extended to 16 bits, and moved under the mantissa's top.

    Then a product corrects the exponent's bias, which is right for subnormal codes too.
    """
    info, kind = jnp.finfo(dtype), "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
    mask = (0x8000 | 0x7F << (shift := info.nmant - 3)) * 0x10001
    factor = int(np.array(2.0 ** (info.maxexp - 8), dtype).view(np.uint16)) * 0x10001
    code = f"""{{ .reg .b32 t, u; prmt.b32 t, $1, 0, {0xB3A2 if half else 0x9180};
        shl.b32 t, t, {shift}; and.b32 t, t, {mask};
        mov.b32 u, {factor}; mul.rn.{kind} $0, t, u; }}"""
    return ptx.asm(code, word, words=1)[0]
