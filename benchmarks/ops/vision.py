"""Convolution beside cuDNN, TF32 beside cuBLAS, and the memory-bound ops beside a plain copy."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from benchmarks.ops.dense import Case
from pallas_kernels.testing import with_gradients

type _Shape = tuple[int, ...]

# Batch, side, channels in and out, window and stride.
_CONVOLUTIONS = [
    (256, 56, 64, 64, 3, 1),
    (256, 14, 256, 256, 3, 1),
    (256, 56, 128, 128, 3, 2),
    (256, 224, 3, 64, 7, 2),
    (1, 14, 256, 256, 3, 1),
]


def cases() -> Iterator[Case]:
    for sizes in _CONVOLUTIONS:
        yield from _convolution(*sizes)
    peers: dict[str, Callable[..., Any]] = {"XLA": jnp.matmul}
    shapes: list[_Shape] = [(4096, 4096)] * 2
    yield Case("tf32 4096×4096×4096", shapes, pk.matmul, peers, 2 * 4096**3, dtype=jnp.float32)
    for shape in (32768, 4096), (65536, 1000), (4096, 32000), (4096, 50257):
        yield _bound("softmax", pk.softmax, shape)
    yield _bound("softmax log", pk.log_softmax, (32768, 4096))
    yield _bound("softmax cross_entropy", _cross_entropy, (4096, 50257))
    for activation in pk.silu, pk.gelu, pk.swiglu, pk.geglu:
        yield _bound(f"activation {activation.__name__}", activation, (8192, 18432))
    for name, pool in ("max", pk.max_pool), ("avg", pk.avg_pool):
        op = functools.partial(pool, window=3, stride=2, padding=1)
        yield _bound(f"pool {name} 3×3/2", op, (256, 112, 112, 64))
    yield _bound("flux QK-norm", pk.rms_norm, (4, 4608, 48, 128), (128,))
    fused = _bound("flux QK-norm with RoPE", _qk_norm, (4, 4608, 48, 128), (128,))
    apart = _through_xla(functools.partial(_qk_norm, fused=False))  # Here XLA is free to fuse.
    yield dataclasses.replace(fused, peers=fused.peers | {"XLA": apart})
    yield _bound("flux AdaLN", _adaln, (4, 4608, 6144), (4, 1, 6144), (4, 1, 6144))
    yield _backward("softmax", pk.softmax, (32768, 4096))
    yield _backward("softmax cross_entropy", _cross_entropy, (4096, 50257))
    yield _backward("activation swiglu", pk.swiglu, (8192, 18432))
    for name, pool in ("max", pk.max_pool), ("avg", pk.avg_pool):
        op = functools.partial(pool, window=3, stride=2, padding=1)
        yield _backward(f"pool {name} 3×3/2", op, (256, 112, 112, 64))


def _convolution(
    batch: int, side: int, inputs: int, outputs: int, window: int, stride: int
) -> Iterator[Case]:
    ours = functools.partial(pk.conv2d, stride=stride, padding=window // 2)
    x = batch, side, side, inputs
    w = window, window, inputs, outputs
    y = batch, side // stride, side // stride, outputs
    name = f"conv {batch}×{side}×{side}×{inputs}→{outputs}, {window}×{window}/{stride}"
    flops = 2 * math.prod(y[:3]) * math.prod(w)
    peer = _through_xla(ours)
    yield Case(name, [x, w], ours, {"cuDNN": peer}, flops)
    both = {"cuDNN": with_gradients(peer)}
    yield Case(f"{name}, with gradients", [y, x, w], with_gradients(ours), both, 3 * flops)


def _bound(name: str, op: Callable[..., jax.Array], *shapes: _Shape) -> Case:
    """Returns a case beside a copy of as many bytes as the op's first operand and result have."""
    values = math.prod(shapes[0]) + math.prod(_result(op, *shapes))
    peers = {"copy": lambda x, *_: -x.ravel()[: values // 2], "XLA": _through_xla(op)}
    return Case(f"{name} {_sizes(shapes[0])}", list(shapes), op, peers, bytes_moved=2 * values)


def _backward(name: str, op: Callable[..., jax.Array], shape: _Shape) -> Case:
    """Returns a case whose rate counts one read and one write of the operand and of the result."""
    result = _result(op, shape)
    both = with_gradients(op) if result else lambda _, x: jax.value_and_grad(op)(x)
    moved = 4 * (math.prod(shape) + math.prod(result))
    name = f"{name} {_sizes(shape)}, with gradients"
    return Case(name, [result, shape], both, {"XLA": _through_xla(both)}, bytes_moved=moved)


def _through_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: jax.Array) -> Any:
        with pk.use_implementation("xla"):
            return function(*operands)

    return call


def _result(op: Callable[..., jax.Array], *shapes: _Shape) -> _Shape:
    operands = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    return jax.eval_shape(_through_xla(op), *operands).shape


def _sizes(shape: _Shape) -> str:
    return "×".join(map(str, shape))


def _cross_entropy(logits: jax.Array) -> jax.Array:
    return pk.cross_entropy(logits, jnp.arange(len(logits)) % logits.shape[1])


def _qk_norm(x: jax.Array, scale: jax.Array, fused: bool = True) -> jax.Array:
    positions = jnp.arange(x.shape[1])[:, None] // jnp.array([[4096, 64, 1, 4608]]) % 64
    rope = pk.rope_tables(positions, (32, 32, 32, 32), theta=2000)
    if fused:
        return pk.rms_norm(x, scale, rope=rope, interleaved=True)
    return pk.apply_rope(pk.rms_norm(x, scale), rope, interleaved=True)


def _adaln(x: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    return pk.layer_norm(x, 1 + scale, shift, eps=1e-6)
