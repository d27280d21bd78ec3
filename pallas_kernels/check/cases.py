"""What the check runs: at least one case for each op that has a kernel, at a real model's sizes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_kernels.presets import SCHEMES
from pallas_kernels.testing import with_gradients

type _Shape = tuple[int, ...]

_WIDTH = 2048
_HIDDEN = 4096


class Case(NamedTuple):
    function: Callable[..., Any]
    shapes: list[_Shape]  # Of its operands, which are normal values in bfloat16.
    has_gradients: bool = True
    prepare: Callable[..., tuple[Any, ...]] = lambda *operands: operands  # It is not timed.

    def built(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Returns the function, with any gradients as further results, and its operands."""
        random = np.random.default_rng(0)

        def draw(shape: _Shape, dtype: Any = jnp.bfloat16) -> jax.Array:
            values = random.standard_normal(min(np.prod(shape, dtype=int), 1_000_003), np.float32)
            return jnp.asarray(np.resize(values.astype(dtype), shape))

        operands = self.prepare(*map(draw, self.shapes))
        if not self.has_gradients:
            return self.function, operands
        with pk.use_implementation("xla"):
            results = jax.eval_shape(self.function, *operands)
        cotangents = jax.tree.map(lambda y: draw(y.shape, y.dtype), results)
        return with_gradients(self.function), (cotangents, *operands)


def _layer(x: jax.Array, w: jax.Array, bias: jax.Array, **options: Any) -> jax.Array:
    return pk.matmul(x, w, bias, "gelu", transpose_b=True, **options)


def _scaled_down(x: jax.Array, *others: jax.Array) -> tuple[jax.Array, ...]:
    """Keeps the products near 1, as they are in a model."""
    return x * x.shape[-1] ** -0.5, *others


def _dense(rows: int) -> Case:
    shapes: list[_Shape] = [(rows, _WIDTH), (_HIDDEN, _WIDTH), (_HIDDEN,)]
    return Case(_layer, shapes, rows > 64, _scaled_down)


def _quantized(rows: int, scheme: str) -> Case:
    def prepare(x: jax.Array, w: jax.Array) -> tuple[Any, ...]:
        return x, jax.jit(lambda w: pk.quantize(w, *SCHEMES[scheme]))(w)

    return Case(pk.quant_matmul, [(rows, _WIDTH), (_WIDTH, _HIDDEN)], False, prepare)


def _both_quantized() -> Case:
    def prepare(x: jax.Array, w: jax.Array) -> tuple[Any, ...]:
        return pk.quantize(x, 8, None, axis=-1), pk.quantize(w, 8, None)

    return Case(pk.quant_matmul, [(1024, _WIDTH), (_WIDTH, _HIDDEN)], False, prepare)


def _projections(x: jax.Array, wq: jax.Array, wk: jax.Array, wv: jax.Array) -> Any:
    return pk.qkv_projection(x, (wq, wk, wv), 64, rope=pk.rope_tables(np.arange(x.shape[1]), 64))


def _attention(head_dim: int) -> Case:
    causal = functools.partial(pk.flash_attention, causal=True)
    return Case(causal, [(2, 1024, heads, head_dim) for heads in (16, 4, 4)])


def _decoding(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return pk.decode_attention(q, k, v, np.linspace(1, k.shape[1], len(q), dtype=np.int32))


def _paged(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Attends for a prompt's chunk and 31 decoding rows, which all share their first pages."""
    table = np.arange(len(k), dtype=np.int32).reshape(32, -1)
    table[:, :16] = table[0, :16]
    kv_lengths = np.linspace(1100, table.shape[1] * 64, 32, dtype=np.int32)
    q_lengths = np.array([1] * 31 + [len(q) - 31], np.int32)
    rows = jax.lax.optimization_barrier((table, kv_lengths, q_lengths))
    return pk.paged_attention(q, k, v, *rows, cascade=True)


def _latent(q: jax.Array, pages: jax.Array) -> jax.Array:
    """Attends for 16 decoding rows whose values are the first 512 of each key's."""
    table = np.arange(len(pages), dtype=np.int32).reshape(16, -1)
    kv_lengths = np.linspace(1, table.shape[1] * 64, 16, dtype=np.int32)
    rows = jax.lax.optimization_barrier((table, kv_lengths))
    return pk.paged_attention(q, pages, None, *rows, value_dim=512)


def _gates(*shape: int) -> tuple[jax.Array, jax.Array]:
    """Returns log-decays and betas."""
    first, second = np.random.default_rng(0).random((2, *shape), np.float32)
    return jnp.asarray(-first / 8), jnp.asarray(second)


def _delta_rule(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return pk.gated_delta_rule(q, k, v, *_gates(*v.shape[:3]), normalize_qk=True)


def _recurrent_step(x: jax.Array, w: jax.Array, inputs: jax.Array, states: jax.Array) -> Any:
    """Runs both cached ops for 30 decoding rows, and a prompt's chunk that takes a snapshot."""
    slots = np.arange(31)
    lengths = np.array([1] * 30 + [len(x) - 30])
    rows = pk.StateRows(slots, slots, lengths, np.array([-1] * 30 + [31]), lengths // 2)
    rows = jax.lax.optimization_barrier(rows)
    q, k, v = jnp.split(x.reshape(len(x), -1, 128), (8, 16), axis=1)
    operands = q, k, v, *_gates(*v.shape[:2]), states.astype(jnp.float32)
    return (
        pk.cached_causal_conv1d(x, w, inputs, rows, activation="silu"),
        pk.cached_gated_delta_rule(*operands, rows, normalize_qk=True),
    )


def _rotation(q: jax.Array, k: jax.Array, scale: jax.Array) -> Any:
    rope = pk.rope_tables(np.arange(q.shape[1]), q.shape[3])
    return pk.rotate_qk(q, k, rope, norm=(scale, scale, 1e-6))


def _grouped(x: jax.Array, w: jax.Array) -> jax.Array:
    return pk.grouped_matmul(x, w, np.array([700, 0, 1, 347, 1000], np.int32))


def _experts(x: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
    logits = np.random.default_rng(0).standard_normal((len(x), len(down)), np.float32)
    return pk.expert_mlp(x, *pk.choose_experts(jnp.asarray(logits), 2), gate_up, down)


def _loss(x: jax.Array, w: jax.Array) -> jax.Array:
    return pk.linear_cross_entropy(x, w, np.arange(len(x)), transpose_w=True, reduction="sum")


def _sampling(logits: jax.Array) -> jax.Array:
    """Returns the logits of the drawn tokens, since the parity rule compares floats."""
    keys = jax.random.split(jax.random.key(0), len(logits))
    tokens = pk.sample(logits, keys, top_k=20)
    return jnp.take_along_axis(logits, tokens[:, None], axis=1)


_ROWS = 8192, _WIDTH
_IMAGES = 16, 56, 56, 64
CASES = {
    **{f"matmul, {rows} rows": _dense(rows) for rows in (2048, 16)},
    "matmul, 1 row": _dense(1),
    "gated_matmul": Case(
        pk.gated_matmul, [(2048, _WIDTH), *[(_WIDTH, _HIDDEN)] * 2], True, _scaled_down
    ),
    "qkv_projection": Case(_projections, [(2, 1024, _WIDTH), *[(_WIDTH, 512)] * 3]),
    **{f"quant_matmul, {rows} rows in int4": _quantized(rows, "int4") for rows in (1024, 16)},
    "quant_matmul, 1 row in int4": _quantized(1, "int4"),
    "quant_matmul, 16 rows in int8": _quantized(16, "int8"),
    "quant_matmul, both in int8": _both_quantized(),
    "grouped_matmul": Case(_grouped, [(2048, 1024), (5, 1024, 1024)]),
    "expert_mlp": Case(
        _experts, [(1024, 1024), (8, 1024, 1024), (8, 1024, 512)], True, _scaled_down
    ),
    **{f"flash_attention, heads of {size}": _attention(size) for size in (64, 128, 512)},
    "decode_attention": Case(_decoding, [(8, 32, 128), *[(8, 4096, 8, 128)] * 2], False),
    "paged_attention": Case(_paged, [(512, 32, 128), *[(1024, 64, 8, 128)] * 2], False),
    "paged_attention, latent": Case(_latent, [(16, 20, 576), (1024, 64, 1, 576)], False),
    "gated_delta_rule": Case(_delta_rule, [(2, 1024, heads, 128) for heads in (8, 8, 16)]),
    "causal_conv1d": Case(
        functools.partial(pk.causal_conv1d, activation="silu"), [(2, 1024, _HIDDEN), (4, _HIDDEN)]
    ),
    "cached_gated_delta_rule and cached_causal_conv1d": Case(
        _recurrent_step, [(512, 4096), (4, 4096), (32, 3, 4096), (32, 16, 128, 128)], False
    ),
    "linear_cross_entropy": Case(_loss, [(1024, 768), (50257, 768)], True, _scaled_down),
    "sample": Case(_sampling, [(16, 128256)], False),
    "rms_norm": Case(pk.rms_norm, [_ROWS, (_WIDTH,)]),
    "layer_norm": Case(pk.layer_norm, [_ROWS, (_WIDTH,), (_WIDTH,)]),
    "group_norm": Case(lambda x, *affine: pk.group_norm(x, 8, *affine), [_IMAGES, (64,), (64,)]),
    "rotate_qk": Case(_rotation, [(2, 2048, 16, 128), (2, 2048, 8, 128), (128,)]),
    "softmax": Case(lambda x: (pk.softmax(x), pk.log_softmax(x)), [_ROWS]),
    "cross_entropy": Case(lambda x: pk.cross_entropy(x, np.arange(len(x))), [(1024, 50257)]),
    "silu": Case(pk.silu, [_ROWS]),
    "gelu": Case(pk.gelu, [_ROWS]),
    "swiglu": Case(pk.swiglu, [_ROWS, _ROWS]),
    "geglu": Case(pk.geglu, [_ROWS, _ROWS]),
    "conv2d": Case(pk.conv2d, [_IMAGES, (3, 3, 64, 64)]),
    "max_pool and avg_pool": Case(lambda x: (pk.max_pool(x, 2), pk.avg_pool(x, 2)), [_IMAGES]),
}
