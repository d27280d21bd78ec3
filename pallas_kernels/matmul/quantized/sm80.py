"""The portable GEMM on packed weights, which each warp dequantizes in its registers."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.mosaic import Index, div
from pallas_kernels.gpu.sm80.fragments import DEPTH
from pallas_kernels.gpu.sm80.global_memory import GlobalMatrix
from pallas_kernels.gpu.sm80.shared_memory import Shared
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.quantized.unpack import codes_per_word, dequantize, tables
from pallas_kernels.matmul.sm80 import gemm as sm80
from pallas_kernels.matmul.sm80.tiles import Tiles, candidates
from pallas_kernels.matmul.tuned import tiles_for
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.target import Target

_RUN = 32  # Codes that are unpacked together, all of one group.


@functools.partial(jax.jit, static_argnames=("target", "tiles"))
def solve(problem: Problem, target: Target, tiles: Tiles | None = None) -> tuple[jax.Array, ...]:
    tiles = tiles or tiles_for("mma_quant", candidates, target, problem)
    run = functools.partial(sm80.launch, Block, "mma_quant", tiles=tiles, target=target)
    return operands.summed_over_shares(run, problem, tiles.splits)


class Block[Extra](sm80.Block[Extra]):
    """A thread block whose buffers hold each weight's words, scales and any zero points."""

    @staticmethod
    def weight_buffers(problem: Problem, tiles: Tiles) -> list[Any]:
        w = problem.outputs[0].weights[0]
        n = tiles.block[1]
        words = plgpu.SMEM((tiles.stages, n, tiles.k // codes_per_word(w)), w._words.dtype)
        groups = max(tiles.k // (w.group_size or tiles.k), 1)
        return [words, *(plgpu.SMEM((tiles.stages, groups, n), w.dtype) for _ in tables(w))]

    def fetch_weight(
        self, w: Quantized, buffers: list[Shared], batch: Index, k: jax.Array, column: Index
    ) -> None:
        stack = (batch,) * (w.ndim - 2)
        group = div(k, w.group_size) if w.group_size else 0
        buffers[0].fetch(GlobalMatrix(w._words, (*stack, column, div(k, codes_per_word(w)))))
        for table, buffer in zip(tables(w), buffers[1:], strict=True):
            buffer.fetch(GlobalMatrix(table, (*stack, group, column)))

    def weight_slices(self, buffers: list[Shared], across: Index) -> Iterator[jax.Array]:
        w = self.problem.outputs[0].weights[0]
        n = self.tiles.n
        partition = self.tiles.warps.right
        packed = dataclasses.replace(partition, pack=4 // w._words.dtype.itemsize)
        words = buffers[0].load(packed, (n, self.tiles.k // codes_per_word(w)), across, 0)

        @functools.cache
        def group(index: int) -> list[jax.Array]:
            columns = (b.T.load(partition, (n, 8), across, index, repeat=True) for b in buffers[1:])
            return [jnp.concatenate([column] * (_RUN // 8), axis=1) for column in columns]

        for k in range(0, self.tiles.k, _RUN):
            run = words[:, k // codes_per_word(w) : (k + _RUN) // codes_per_word(w)]
            values = group(k // w.group_size if w.group_size else 0)
            weights = dequantize(
                w, run, values, (packed.layout, partition.layout), self.copies.target
            )
            yield from (weights[:, i : i + DEPTH] for i in range(0, _RUN, DEPTH))
