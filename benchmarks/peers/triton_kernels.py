"""A GEMM and an RMSNorm in plain Triton, called through jax-triton. Tiles must divide the sizes."""

import jax
import jax_triton
import triton
import triton.language as tl

from pallas_kernels.target import current_target


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    m, k = a.shape
    n = b.shape[1]
    columns = 256 if current_target().smem > 150 * 1024 else 128
    return jax_triton.triton_call(
        a,
        b,
        kernel=_matmul,
        out_shape=jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(8, n // columns, m // (8 * 128)),  # Bands of eight rows of tiles, for L2.
        num_warps=8,
        num_stages=3,
        k=k,
        n=n,
        width=columns,
    )


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    padded = triton.next_power_of_2(x.shape[1])
    return jax_triton.triton_call(
        x,
        scale,
        kernel=_rms_norm,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x),),
        num_warps=min(max(padded // 512, 1), 8),
        width=x.shape[1],
        padded=padded,
    )


@triton.jit
def _matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    k: tl.constexpr,
    n: tl.constexpr,
    width: tl.constexpr,
) -> None:
    rows = (tl.program_id(2) * 8 + tl.program_id(0)) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(1) * width + tl.arange(0, width)[None, :]
    sums = tl.zeros((128, width), tl.float32)
    for start in range(0, k, 64):
        depth = start + tl.arange(0, 64)
        left = tl.load(a + rows * k + depth[None, :])
        right = tl.load(b + depth[:, None] * n + columns)
        sums = tl.dot(left, right, sums)
    tl.store(out + rows * n + columns, sums)


@triton.jit
def _rms_norm(
    x: tl.tensor, scale: tl.tensor, out: tl.tensor, width: tl.constexpr, padded: tl.constexpr
) -> None:
    columns = tl.arange(0, padded)
    places = tl.program_id(0) * width + columns
    inside = columns < width
    row = tl.load(x + places, inside, 0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + 1e-6)
    tl.store(out + places, row * tl.load(scale + columns, inside), inside)
