"""The grouped matmul in plain XLA: each weight in turn multiplies all rows, and keeps its own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.quant.reference import dequantize
from pallas_kernels.sharding import varying_like


@functools.partial(jax.jit, static_argnames="precision")
def solve(grouped: Any, precision: lax.PrecisionLike = None) -> jax.Array:
    x = grouped.x
    ends = grouped.ends
    wide = jnp.promote_types(x.dtype, jnp.float32)
    groups = (ends <= jnp.arange(len(x))[:, None]).sum(axis=1, keepdims=True)

    @jax.checkpoint
    def step(result: jax.Array, own: tuple[jax.Array, Any]) -> tuple[jax.Array, None]:
        is_own = groups == own[0]
        w = own[1]
        w = lax.stop_gradient(dequantize(w)) if grouped.is_packed else w
        factors = jnp.where(is_own, x, 0), w.T if grouped.transpose_w else w
        product = jnp.matmul(*factors, precision=precision, preferred_element_type=wide)
        return jnp.where(is_own, product.astype(result.dtype), result), None

    zeros = varying_like(jnp.zeros((len(x), grouped.n), grouped.out_dtype), grouped)
    return lax.scan(step, zeros, (jnp.arange(len(ends)), grouped.w))[0]
