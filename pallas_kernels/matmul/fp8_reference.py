"""How operands are rounded to float8_e4m3fn, and the three matmuls in plain XLA.

A scale covers 128 values of the axis that a matmul sums over, so it depends neither on the rest of
the array nor on an earlier step. Activations and gradients have one for each token, except in the
weights' gradient, which sums over tokens. There, and for weights, 128 × 128 values share one.

One scale for a tensor would need a pass to find it, or a history in the checkpoint. Scales for
whole rows and columns make the GEMM up to 14% faster, but no kernel that holds a tile can know
them.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import pad_to_multiple

BLOCK = 128
CODE = jnp.float8_e4m3fn

# Biased exponents of scales. The GEMM's float32 accumulator holds a sum divided by both operands'
# scales, so with both at the least it overflows above 2**27.
_ONE = 127
_LEAST = 127 - 50


def scale_and_inverse(largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the least power of two that scales a magnitude into fp8's 448, and its inverse."""
    bits = lax.bitcast_convert_type(largest, jnp.int32)
    exponent = (((bits + 0x1FFFFF) >> 23) & 0xFF) - 8  # 448 is 1.75 * 2**8.
    exponent = jnp.where(bits == 0, _ONE, jnp.maximum(exponent, _LEAST))
    scale = exponent << 23
    inverse = (2 * _ONE - exponent) << 23
    return lax.bitcast_convert_type(scale, "float32"), lax.bitcast_convert_type(inverse, "float32")


def rounded(x: jax.Array, rows: int) -> jax.Array:
    """Rounds a matrix to fp8 with a scale for each `rows` × 128 values, and returns float32."""
    padded = pad_to_multiple(lax.reduce_precision(x.astype(jnp.float32), 8, 7), rows, BLOCK)
    blocks = padded.reshape(len(padded) // rows, rows, padded.shape[1] // BLOCK, BLOCK)
    scale, inverse = scale_and_inverse(jnp.abs(blocks).max(axis=(1, 3), keepdims=True))
    codes = lax.optimization_barrier((blocks * inverse).astype(CODE))  # Or XLA may not round.
    return (codes.astype(jnp.float32) * scale).reshape(padded.shape)[: len(x), : x.shape[1]]


@jax.custom_vjp
def product(x: jax.Array, w: jax.Array) -> jax.Array:
    """Returns `x[M, K] @ w[K, N]` of the rounded operands, in float32."""
    return rounded(x, 1) @ rounded(w, BLOCK)


@standard_promotion()
def _gradients(saved: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    d_x = product(d_y, w.T)
    d_w = rounded(x, BLOCK).T @ rounded(d_y, BLOCK)
    return d_x.astype(x.dtype), d_w.astype(w.dtype)


product.defvjp(lambda x, w: (product(x, w), (x, w)), _gradients)
