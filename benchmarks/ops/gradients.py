"""Single ops with their gradients, beside cuDNN and XLA, in bfloat16."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import pallas_kernels as pk
from benchmarks.harness.result import Result
from benchmarks.ops.dense import Case
from benchmarks.peers.xla_llama import cudnn_attention
from pallas_kernels.testing import with_gradients

LOSS_MEMORY = "loss temporaries"
_LOSS_SHAPE = 8192, 2048, 128_256


def cases() -> Iterator[Case]:
    yield _attention(4, 4096, 32, 8, 128)
    yield dataclasses.replace(_attention(1, 32768, 32, 8, 128), checked=8192)
    yield _attention(16, 1024, 12, 12, 64)
    yield _attention(4, 4096, 32, 8, 256)
    yield _one_pass(_attention(4, 4096, 32, 8, 64))
    for norm in pk.rms_norm, pk.layer_norm:
        yield _norm(norm, 32768, 4096)
        yield _norm(norm, 65536, 768)
        yield _norm(norm, 8192, 16384)
    yield _mlp(32768, 768, 3072)
    yield _swiglu(8192, 2048, 8192)
    yield _loss(*_LOSS_SHAPE)


def loss_memory() -> Result:
    """Measures what XLA sets aside for the call, beyond its operands and results."""
    case = _loss(*_LOSS_SHAPE)
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in case.shapes]

    def mebibytes(function: Callable[..., Any]) -> float:
        memory: Any = jax.jit(function).lower(*operands).compile().memory_analysis()
        return memory.temp_size_in_bytes / 2**20

    with pk.use_implementation("pallas"):
        ours = mebibytes(case.ours)
        peers = {name: mebibytes(f) for name, f in case.peers.items()}
    return Result(LOSS_MEMORY, "MiB", ours, peers, next(iter(peers.values())) / ours)


def _attention(batch: int, seq: int, heads: int, kv_heads: int, head_dim: int) -> Case:
    q = batch, seq, heads, head_dim
    kv = batch, seq, kv_heads, head_dim
    return Case(
        f"grad attention {batch}×{seq}×{heads}/{kv_heads}×{head_dim}",
        [q, q, kv, kv],
        with_gradients(functools.partial(pk.flash_attention, causal=True)),
        {"cuDNN": with_gradients(functools.partial(cudnn_attention, is_causal=True))},
        flops=7 * math.prod(q) * seq,
    )


def _one_pass(case: Case) -> Case:
    ours = with_gradients(functools.partial(pk.flash_attention, causal=True, deterministic=False))
    name = case.name.replace("attention", "one-pass attention")
    return dataclasses.replace(
        case, name=name, ours=ours, peers=case.peers | {"two passes": case.ours}
    )


def _norm(norm: Callable[..., jax.Array], rows: int, width: int) -> Case:
    def backward(*operands: jax.Array, **options: Any) -> Any:
        return with_gradients(functools.partial(norm, **options))(*operands)[1]

    return Case(
        f"grad {norm.__name__} {rows}×{width}",
        [(rows, width)] * 2 + [(width,)] * (2 if norm is pk.layer_norm else 1),
        backward,
        {"XLA": functools.partial(backward, implementation="xla")},
        bytes_moved=6 * rows * width,
    )


def _mlp(m: int, k: int, n: int) -> Case:
    return Case(
        f"grad matmul+bias+gelu {m}×{k}×{n}",
        [(m, n), (m, k), (k, n), (n,)],
        with_gradients(functools.partial(pk.matmul, activation="gelu")),
        {"XLA": with_gradients(lambda x, w, bias: jax.nn.gelu(x @ w + bias))},
        flops=6 * m * k * n,
    )


def _swiglu(m: int, k: int, n: int) -> Case:
    return Case(
        f"grad swiglu {m}×{k}×{n}",
        [(m, n), (m, k), (k, n), (k, n)],
        with_gradients(pk.gated_matmul),
        {"XLA": with_gradients(lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up))},
        flops=12 * m * k * n,
    )


def _loss(rows: int, width: int, vocabulary: int) -> Case:
    def with_its_gradients(loss: Callable[..., jax.Array]) -> Callable[..., Any]:
        def run(x: jax.Array, w: jax.Array) -> Any:
            labels = jax.random.randint(jax.random.key(0), (rows,), 0, vocabulary)
            return jax.value_and_grad(loss, (0, 1))(x * width**-0.5, w, labels)

        return run

    def plain(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
        logits = (x @ w).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    reference = functools.partial(pk.linear_cross_entropy, implementation="xla")
    return Case(
        f"loss {rows}×{width}×{vocabulary}",
        [(rows, width), (width, vocabulary)],
        with_its_gradients(pk.linear_cross_entropy),
        {
            "XLA": with_its_gradients(plain),
            "XLA with float32 logits": with_its_gradients(reference),
        },
        flops=6 * rows * width * vocabulary,
    )
