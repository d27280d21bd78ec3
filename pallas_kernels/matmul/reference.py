"""The dense matmuls in plain XLA."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.activation.reference import ACTIVATIONS
from pallas_kernels.matmul import fp8_reference
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.rope import Rope, apply_rope


@jax.jit
def solve(problem: Problem) -> tuple[jax.Array, ...]:
    return tuple(_result(problem, output) for output in problem.outputs)


def rotate_heads(y: jax.Array, rope: Rope) -> jax.Array:
    head_dim = 2 * rope[0].shape[-1]
    heads = y.reshape(*y.shape[:2], y.shape[2] // head_dim, head_dim)
    return apply_rope(heads, rope).reshape(y.shape)


def _result(problem: Problem, output: Output) -> jax.Array:
    left = "bkm" if problem.transpose_a else "bmk"
    right = "bnk" if problem.transpose_b else "bkn"
    wider = jnp.promote_types(problem.a.dtype, problem.out_dtype)

    def multiply(w: jax.Array) -> jax.Array:
        if problem.fp8:
            matrix = w[0].T if problem.transpose_b else w[0]
            return fp8_reference.product(problem.a[0], matrix)[None]
        return jnp.einsum(f"{left},{right}->bmn", problem.a, w, preferred_element_type=wider)

    return finished(output, problem.out_dtype, *map(multiply, output.weights))


def finished(output: Output, dtype: Any, y: jax.Array, *ups: jax.Array) -> jax.Array:
    """Applies an output's epilogue to its matmuls."""
    y = y.astype(jnp.promote_types(y.dtype, jnp.float32))
    if output.bias is not None:
        y += output.bias
    if output.activation:
        y = ACTIVATIONS[output.activation](y)
    for up in ups:
        y *= up
    if output.gate is not None:
        y *= output.gate
    if output.head_scale is not None:
        heads = y.reshape(*y.shape[:2], -1, len(output.head_scale))
        inverse = jax.lax.rsqrt(jnp.square(heads).mean(axis=3, keepdims=True) + output.head_eps)
        # Fusing the norm with the rotation, XLA 0.11.2 gives wrong values on a GPU for some shapes.
        y = jax.lax.optimization_barrier(heads * inverse * output.head_scale).reshape(y.shape)
    if output.rope:
        y = rotate_heads(y, output.rope)
    if output.residual is not None:
        y += output.residual
    return y.astype(dtype)
