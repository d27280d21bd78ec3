"""Paged attention: decoding beside cuDNN's paged kernel, and prompts beside our flash attention."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from benchmarks.ops.dense import Case

PAGE = 64
_HEADS = 32
_KV_HEADS = 8
_FP8 = jnp.float8_e4m3fn


def cases() -> Iterator[Case]:
    yield _decoding(256, 1024, 128)
    yield _decoding(32, 4096, 128)
    yield _decoding(256, 1024, 64)
    yield _prompts(4, 4096, 128)
    yield _prompts(16, 1024, 64)
    yield from map(_in_fp8, (_decoding(256, 1024, 128), _prompts(4, 4096, 128)))


class _Fp8Case(Case):
    """A case whose operands are the queries, and the pages in bfloat16 and then in fp8."""

    def operands(self) -> list[jax.Array]:
        *others, k, v = super().operands()
        return [*others, k.astype(_FP8), v.astype(_FP8)]


def _in_fp8(case: Case) -> Case:
    def ours(q: jax.Array, *pages: jax.Array) -> Any:
        return case.ours(q, *(x.astype(_FP8) for x in pages[2:]))

    peers: Any = {"bfloat16 pages": lambda *operands: case.ours(*operands[:3])}
    name = f"{case.name}, fp8 pages"
    shapes = case.shapes + case.shapes[1:]
    return _Fp8Case(name, shapes, ours, peers, case.flops, case.bytes_moved // 2)


def shuffled_table(rows: int, length: int) -> np.ndarray:
    pages = np.random.default_rng(0).permutation(rows * length // PAGE)
    return pages.astype(np.int32).reshape(rows, -1)


def as_data(*arrays: np.ndarray) -> Any:
    """Keeps XLA from doing the work that depends on them while it compiles."""
    return jax.lax.optimization_barrier(arrays)


def _decoding(rows: int, length: int, head_dim: int) -> Case:
    table = shuffled_table(rows, length)
    lengths = np.full(rows, length, np.int32)
    pages = table.size, PAGE, _KV_HEADS, head_dim

    def cudnn(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        from jax._src.cudnn.fused_attention_stablehlo import (
            paged_attention,  # It has no public name.
        )

        tables = [jnp.asarray(table)[:, None, :, None]] * 2
        counts = jnp.ones(rows, jnp.int32), jnp.asarray(lengths)
        return paged_attention(q[:, None], k, v, *counts, *tables, scale=head_dim**-0.5)  # type: ignore[arg-type]

    return Case(
        f"paged decode {rows}×{length}×{_HEADS}/{_KV_HEADS}×{head_dim}",
        [(rows, _HEADS, head_dim), pages, pages],
        lambda q, k, v: pk.paged_attention(q, k, v, *as_data(table, lengths)),
        {"cuDNN": cudnn},
        flops=4 * rows * length * _HEADS * head_dim,
        bytes_moved=4 * rows * length * _KV_HEADS * head_dim,
    )


def _prompts(rows: int, length: int, head_dim: int) -> Case:
    table = shuffled_table(rows, length)
    lengths = np.full(rows, length, np.int32)
    pages = table.size, PAGE, _KV_HEADS, head_dim

    def contiguous(*qkv: jax.Array) -> jax.Array:
        q, k, v = (x.reshape(rows, length, -1, head_dim) for x in qkv)
        return pk.flash_attention(q, k, v, causal=True)

    return Case(
        f"paged prefill {rows}×{length}×{_HEADS}/{_KV_HEADS}×{head_dim}",
        [(rows * length, _HEADS, head_dim), pages, pages],
        lambda q, k, v: pk.paged_attention(q, k, v, *as_data(table, lengths, lengths)),
        {"flash_attention": contiguous},
        flops=2 * rows * length**2 * _HEADS * head_dim,
    )
