"""The sum of several matmuls in one Hopper GEMM, whose main loop takes their Ks in turn."""

import abc
import dataclasses
import functools
from collections.abc import Sequence

import jax

from pallas_kernels.gpu.mosaic import MMA_ROWS, PANEL, Index
from pallas_kernels.matmul.common import operands
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.sm90 import gemm as sm90
from pallas_kernels.matmul.tiles import choose_tiles
from pallas_kernels.target import Target


@functools.partial(jax.jit, static_argnames="target")
def solve(terms: Sequence[Problem], target: Target) -> jax.Array:
    """Sums plain 16-bit matmuls that differ only in K, and whose `a` is not transposed."""
    first = terms[0]
    tiles = choose_tiles(like_one(terms), target.sms, may_split=False)
    others = [operands.aligned(term, MMA_ROWS, PANEL) for term in terms[1:]]
    out_type = operands.result_types(first)
    results = sm90.launch(_PlainBlock, "gemm_sum", first, out_type, tiles, target, others)
    return operands.trimmed(first, results)[0]


def like_one(terms: Sequence[Problem]) -> Problem:
    """Returns one matmul with all the terms' K, for which tiles can be chosen."""
    shape = 1, terms[0].m, sum(term.k for term in terms)
    return dataclasses.replace(terms[0], a=jax.ShapeDtypeStruct(shape, terms[0].a.dtype))


class Block[Extra](sm90.Block[Extra], abc.ABC):
    """A thread block whose main loop takes the K of `problem`, and then of each of the `others`."""

    @property
    @abc.abstractmethod
    def others(self) -> Sequence[Problem]: ...

    @property
    def terms(self) -> list[sm90.Block]:
        plain = sm90.Block(**vars(self))
        return [dataclasses.replace(plain, problem=p) for p in (self.problem, *self.others)]

    @property
    def k_steps(self) -> int:
        return sum(term.k_steps for term in self.terms)

    def fetch(
        self, first_step: Index, batch: Index, first_k: Index, row: Index, index: int, column: Index
    ) -> None:
        for term in self.terms:
            term.fetch(first_step, batch, first_k, row, index, column)
            first_step += term.k_steps


class _PlainBlock(Block[list[Problem]]):
    @property
    def others(self) -> Sequence[Problem]:
        return self.extra
