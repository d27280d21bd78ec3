"""Single ops beside cuBLAS (through XLA), cuDNN and a plain copy, in bfloat16."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from benchmarks.harness.result import Result
from benchmarks.peers.xla_llama import cudnn_attention
from pallas_kernels.testing import check_parity
from pallas_kernels.timing import kernel_microseconds

_LARGE = (4096, 4096, 4096), (8192, 4096, 14336), (16384, 768, 3072)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Any]
    peers: dict[str, Callable[..., Any]]
    flops: int = 0
    bytes_moved: int = 0  # Only for a case that memory bounds.
    dtype: Any = jnp.bfloat16
    checked: int = 0  # Tokens to check, if the reference for all would not fit in memory.

    def operands(self) -> list[jax.Array]:
        keys = jax.random.split(jax.random.key(0, impl="rbg"), len(self.shapes))
        return [jax.random.normal(k, s, self.dtype) for k, s in zip(keys, self.shapes, strict=True)]

    def run(self) -> Result:
        operands = self.operands()
        moved = self.bytes_moved or total_bytes(operands, jax.eval_shape(self.ours, *operands))
        check_parity(self.ours, *(x[:, : self.checked] if self.checked else x for x in operands))
        with pk.use_implementation("pallas"):
            ours, *others = kernel_microseconds([self.ours, *self.peers.values()], operands)
        peers = dict(zip(self.peers, others, strict=True))
        return timed(self.name, ours, peers, self.flops, moved, bool(self.bytes_moved))


def total_bytes(*arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def timed(
    name: str, ours: float, peers: dict[str, float], flops: int, moved: int, memory_bound: bool
) -> Result:
    """Returns a result from times in microseconds."""
    rate = f"{moved / ours / 1e6:.2f} TB/s" if memory_bound else f"{flops / ours / 1e6:.0f} TFLOP/s"
    ratio = next(iter(peers.values())) / ours
    return Result(name, "µs", ours, peers, ratio, rate, flops / ours * 1e6, moved / ours * 1e6)


def cases() -> Iterator[Case]:
    for m, k, n in _LARGE:
        yield Case(
            f"matmul {m}×{k}×{n}", [(m, k), (k, n)], pk.matmul, {"XLA": jnp.matmul}, 2 * m * k * n
        )
    for m, k, n in [(1, 4096, 4096), (32, 4096, 4096), (1, 4096, 14336), (32, 4096, 14336)]:
        work = 2 * m * k * n, 2 * (m * k + k * n + m * n)
        yield Case(f"matmul {m}×{k}×{n}", [(m, k), (k, n)], pk.matmul, {"XLA": jnp.matmul}, *work)
    for sizes in _LARGE:
        yield _fused(*sizes)
    yield _swiglu(8192, 4096, 14336)
    yield _attention(4, 4096, 32, 8, 128)
    yield _attention(16, 1024, 12, 12, 64)
    yield _attention(4, 4096, 32, 8, 256)
    yield _rope(4, 2048, 32, 8, 128)
    yield _decode(1, 32768, 32, 8, 128)
    yield _decode(32, 4096, 32, 8, 128)
    for norm in pk.rms_norm, pk.layer_norm:
        yield _norm(norm, 32768, 4096)
        yield _norm(norm, 65536, 768)


def _fused(m: int, k: int, n: int) -> Case:
    return Case(
        f"epilogue {m}×{k}×{n}",
        [(m, k), (k, n), (n,), (m, n)],
        lambda a, b, bias, residual: pk.matmul(a, b, bias, "gelu", residual),
        {"XLA": lambda a, b, bias, residual: jax.nn.gelu(a @ b + bias) + residual},
        2 * m * k * n,
    )


def _swiglu(m: int, k: int, n: int) -> Case:
    peers = {"XLA": lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up)}
    return Case(
        f"swiglu {m}×{k}×{n}", [(m, k), (k, n), (k, n)], pk.gated_matmul, peers, 4 * m * k * n
    )


def _attention(batch: int, seq: int, heads: int, kv_heads: int, head_dim: int) -> Case:
    q = batch, seq, heads, head_dim
    kv = batch, seq, kv_heads, head_dim
    return Case(
        f"attention {batch}×{seq}×{heads}/{kv_heads}×{head_dim}",
        [q, kv, kv],
        functools.partial(pk.flash_attention, causal=True),
        {"cuDNN": functools.partial(cudnn_attention, is_causal=True)},
        flops=2 * math.prod(q) * seq,
    )


def _rope(batch: int, seq: int, heads: int, kv_heads: int, head_dim: int) -> Case:
    """Returns projection and causal attention, with RoPE in each of the places that it can go."""
    width = heads * head_dim
    kv_width = kv_heads * head_dim

    def attend(place: str, x: jax.Array, *weights: jax.Array) -> jax.Array:
        rope = pk.rope_tables(jnp.arange(seq), head_dim)
        q, k, v = pk.qkv_projection(
            x, weights, head_dim, rope=rope if place == "epilogue" else None
        )
        if place == "apart":
            q = pk.apply_rope(q, rope)
            k = pk.apply_rope(k, rope)
        scale = head_dim**-0.5 / width  # As if the weights had the usual spread.
        return pk.flash_attention(q, k, v, True, scale, rope if place == "attention" else None)

    return Case(
        f"rope {batch}×{seq}×{heads}/{kv_heads}×{head_dim}",
        [(batch, seq, width), (width, width), (width, kv_width), (width, kv_width)],
        functools.partial(attend, "epilogue"),
        {
            "RoPE in attention": functools.partial(attend, "attention"),
            "RoPE apart": functools.partial(attend, "apart"),
        },
        flops=2 * batch * seq * width * (width + 2 * kv_width + seq),
    )


def _decode(batch: int, length: int, heads: int, kv_heads: int, head_dim: int) -> Case:
    cache = (batch, length, kv_heads, head_dim)
    return Case(
        f"decode {batch}×{length}×{heads}/{kv_heads}×{head_dim}",
        [(batch, 1, heads, head_dim), cache, cache],
        lambda q, k, v: pk.decode_attention(q, k, v, jnp.full(batch, length)),
        {"cuDNN": cudnn_attention},
        flops=4 * batch * length * heads * head_dim,
        bytes_moved=4 * math.prod(cache),
    )


def _norm(norm: Callable[..., jax.Array], rows: int, width: int) -> Case:
    peers: dict[str, Callable[..., jax.Array]] = {
        "copy": lambda x, _: -x,  # XLA would leave out a true copy.
        "XLA": functools.partial(norm, implementation="xla"),
    }
    name = f"{norm.__name__} {rows}×{width}"
    return Case(name, [(rows, width), (width,)], norm, peers, bytes_moved=4 * rows * width)
