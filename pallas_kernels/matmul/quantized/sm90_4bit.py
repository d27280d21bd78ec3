"""The Hopper GEMM on 4-bit weights and integer activations, each with one scale for all of K.

Hopper has no 4-bit wgmma, so the weight-only kernel's consumers widen the weights to int8 in their
registers. XLA widens 4-bit activations beforehand, since wgmma reads those from shared memory.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import PER_COLUMN, WGMMA, Index, Ref, load_global, spread
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized import sm90_prefill
from pallas_kernels.matmul.quantized.sm90_8bit import in_8_bits
from pallas_kernels.matmul.quantized.sm90_pipeline import Strip
from pallas_kernels.matmul.quantized.tiles import prefill_candidates
from pallas_kernels.matmul.quantized.unpack import widen
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.shapes import pad_to_multiple
from pallas_kernels.target import Target

_WORDS = 32  # Those of a panel, which is 128 codes.


def suits(w: Quantized) -> bool:
    return w.bits == 4 and w.dtype.itemsize == 2


@functools.partial(jax.jit, static_argnames="target")
def solve(problem: Problem, target: Target) -> tuple[jax.Array, ...]:
    codes = dataclasses.replace(problem, a=in_8_bits(problem.a))
    tiles = prefill_candidates(codes, target)[0]
    scales = problem.a.scales.reshape(-1).astype(jnp.float32)
    if problem.outputs[0].weights[0].zero_points is None:
        scales /= 16  # See `widen`.
    padded = pad_to_multiple(scales, tiles.m)
    return sm90_prefill.solve_with(_MainLoop, "gemm_4bit", codes, tiles, target, padded)


@dataclasses.dataclass(frozen=True)
class _MainLoop(sm90_prefill.MainLoop):
    SUMS = jnp.int32

    row_scales: Ref

    def operand(self, strip: Strip, panel: int) -> jax.Array:
        words = strip.words[:, panel * _WORDS : (panel + 1) * _WORDS]
        zero_points = [spread(groups[0], words.shape, 0) for groups in strip.tables[1:]]
        return widen(words, zero_points, (WGMMA, plgpu.Layout.WGMMA_8BIT), self.target)

    def products(self, turn: Index, own: Sequence[Index], row: Index) -> list[jax.Array]:
        [sums] = super().products(turn, own, row)
        scales = load_global(self.row_scales.at[pl.ds(row, self.tiles.m)], PER_COLUMN)
        return [sums * spread(scales, sums.shape, 1)]
