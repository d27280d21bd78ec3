"""Attention with heads of 512 beside PyTorch's and JAX's, and over latent pages beside a copy."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import pallas_kernels as pk
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.ops.dense import Case, timed
from benchmarks.ops.paged import PAGE, as_data, shuffled_table
from pallas_kernels.testing import with_gradients

_KEYS = 576
_VALUES = 512


def cases() -> Iterator[Case]:
    yield from attention(1, 4096, 32, 4)  # Gemma-4-31B's heads.
    yield from attention(3, 1500, 8, 2)  # Gemma-4-E4B's. The kernel was not tuned on these.
    for heads in 20, 128:
        yield latent_decoding(64, 8192, heads)
    yield latent_decoding(200, 1024, 20)
    yield latent_prompts(2, 4096, 20)


class _BesidePyTorch(Case):
    def run(self) -> Result:
        result = super().run()
        peers = result.peers | in_fresh_process(_time_pytorch, self.shapes)
        fastest_first = dict(sorted(peers.items(), key=lambda peer: peer[1]))
        return timed(self.name, result.ours, fastest_first, self.flops, 0, False)


class _BesideACopy(Case):
    def run(self) -> Result:
        """A copy also writes each byte that it reads, so half of its time is the peer's."""
        result = super().run()
        peers = {"copy": result.peers["copy"] / 2}
        return dataclasses.replace(result, peers=peers, ratio=peers["copy"] / result.ours)


def _time_pytorch(shapes: list[tuple[int, ...]]) -> dict[str, float]:
    from benchmarks.peers import torch_kernels  # It needs an extra.

    return torch_kernels.wide_attention(*shapes)


def attention(batch: int, seq: int, heads: int, kv_heads: int) -> Iterator[Case]:
    """Yields the forward pass, and that with gradients. cuDNN takes no such heads."""
    q = batch, seq, heads, _VALUES
    kv = batch, seq, kv_heads, _VALUES
    name = f"wide attention {batch}×{seq}×{heads}/{kv_heads}×{_VALUES}"
    ours = functools.partial(pk.flash_attention, causal=True)
    xla = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    flops = 2 * math.prod(q) * seq
    yield _BesidePyTorch(name, [q, kv, kv], ours, {"XLA": xla}, flops)
    both = with_gradients(ours), {"XLA": with_gradients(xla)}
    yield _BesidePyTorch(f"{name}, with backward", [q, q, kv, kv], *both, int(3.5 * flops))


def latent_decoding(rows: int, length: int, heads: int) -> Case:
    table = shuffled_table(rows, length)
    lengths = np.full(rows, length, np.int32)
    pages = table.size, PAGE, 1, _KEYS

    def ours(q: jax.Array, pages: jax.Array) -> Any:
        return pk.paged_attention(q, pages, None, *as_data(table, lengths), value_dim=_VALUES)

    return _BesideACopy(
        f"latent decode {rows}×{length}×{heads}",
        [(rows, heads, _KEYS), pages],
        ours,
        {"copy": lambda _, pages: -pages},
        flops=2 * rows * length * heads * (_KEYS + _VALUES),
        bytes_moved=2 * math.prod(pages) * (heads < 64),
    )


def latent_prompts(rows: int, length: int, heads: int) -> Case:
    table = shuffled_table(rows, length)
    lengths = np.full(rows, length, np.int32)

    def ours(q: jax.Array, pages: jax.Array, **options: Any) -> Any:
        layout = as_data(table, lengths, lengths)
        return pk.paged_attention(q, pages, None, *layout, value_dim=_VALUES, **options)

    return Case(
        f"latent prefill {rows}×{length}×{heads}",
        [(rows * length, heads, _KEYS), (table.size, PAGE, 1, _KEYS)],
        ours,
        {"XLA": functools.partial(ours, implementation="xla")},
        flops=rows * length**2 * heads * (_KEYS + _VALUES),
    )
