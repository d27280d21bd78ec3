import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.matmul import fp8_reference as reference
from pallas_kernels.matmul.fp8 import cast
from pallas_kernels.testing import with_gradients
from tests.support import (
    KERNEL,
    TARGET,
    full,
    hopper_only,
    normals,
    same_on_both_tiers,
    unpacks_in_registers,
)

matmul = functools.partial(pk.matmul, fp8=True)


def error(result, exact):
    exact = np.float32(exact)
    return np.linalg.norm(np.float32(result) - exact) / np.linalg.norm(exact)


def results(implementation, function, cotangent, *operands):
    with pk.use_implementation(implementation):
        return jax.tree.leaves(jax.jit(with_gradients(function))(cotangent, *operands))


def assert_near_the_reference(limit, function, *operands):
    types = jax.eval_shape(function, *operands)
    cotangent = jax.tree.map(lambda y: uneven(*y.shape, dtype=y.dtype, seed=7), types)
    ours, peers = (results(each, function, cotangent, *operands) for each in (KERNEL, "xla"))
    for result, peer in zip(ours, peers, strict=True):
        assert jax.typeof(result) == jax.typeof(peer) and error(result, peer) < limit


def uneven(*shape, dtype=jnp.bfloat16, seed=0):
    """Neighbouring rows and blocks need different scales."""
    random = np.random.default_rng(seed)
    values = np.resize(random.standard_normal(100_003, np.float32), shape)
    for axis, size in enumerate(shape):
        gains = np.exp2(random.uniform(-2, 2, size // 128 + 1)).repeat(128)[:size]
        gains *= np.exp2(random.uniform(-1, 1, size))
        values *= np.expand_dims(gains, [i for i in range(len(shape)) if i != axis])
    return jnp.asarray((values / 8).astype(dtype))


@hopper_only
@pytest.mark.parametrize("is_weight", [False, True])
def test_the_cast_gives_the_references_codes_in_both_layouts(is_weight):
    x = uneven(150, 139).at[3].set(0).at[128:, 128:].set(0).at[5, 7].set(448)
    plain, transposed = cast.cast(x, TARGET, is_weight=is_weight)
    expected = reference.rounded(x, 128 if is_weight else 1), reference.rounded(x, 128).T
    for (codes, scales), values in zip((plain, transposed), expected, strict=True):
        decoded = np.float32(codes[0]) * np.repeat(scales.T, 128, axis=1)[: len(values)]
        np.testing.assert_array_equal(decoded, np.pad(values, ((0, 0), (0, 256 - values.shape[1]))))


@hopper_only
@unpacks_in_registers
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("m", "k", "n", "transposed", "dtype"),
    [
        (35, 72, 40, True, "float16"),
        (130, 200, 139, False, "bfloat16"),
        (8, 4300, 16, True, "bfloat16"),
        full(2048, 16500, 2048, True, "bfloat16"),
        (1, 64, 64, True, "float32"),
        full(4099, 576, 1536, True, "bfloat16"),
        full(16384, 2048, 512, True, "bfloat16"),
        full(9000, 8192, 2048, False, "bfloat16"),
    ],
)
def test_the_kernel_multiplies_the_references_codes(m, k, n, transposed, dtype):
    x, w = uneven(m, k, dtype=dtype), uneven(n, k, dtype=dtype, seed=1)
    function = functools.partial(matmul, transpose_b=transposed)
    assert_near_the_reference(2**-7, function, x, w if transposed else w.T)


@hopper_only
@unpacks_in_registers
@pytest.mark.slow
def test_blocks_of_zeros_and_of_very_different_sizes():
    gains = np.repeat([1e3, 0, 1e-20, 1, 0], 128)[None].astype(jnp.bfloat16)
    x, w = uneven(8, 640) * gains, uneven(16, 640, seed=1) * gains
    assert_near_the_reference(2**-7, functools.partial(matmul, transpose_b=True), x, w)


def gated(x, w, scale):
    return pk.gated_matmul(
        x, w, -w[::-1], transpose_w=True, norm=(scale, 1e-5), keep=True, fp8=True
    )


def qkv(x, w, scale):
    rope, weights = pk.rope_tables(jnp.arange(len(x)), 64), (w, w[:64], w[-64:])
    options = {"rope": rope, "transpose_w": True, "norm": (scale, -scale, 1e-5), "fp8": True}
    return pk.qkv_projection(x[None], weights, 64, **options)


def mlp(x, w, bias):
    return matmul(matmul(x, w, activation="gelu", transpose_b=True), w, bias, "silu", x)


@hopper_only
@unpacks_in_registers
@pytest.mark.sample(1)
@pytest.mark.parametrize("function", [qkv, gated, mlp])
@pytest.mark.parametrize(("m", "k", "n"), [(70, 136, 192), full(4099, 576, 1536)])
def test_norms_and_epilogues(function, m, k, n):
    """Values that were computed differently fall to different codes here and there."""
    assert_near_the_reference(0.03, function, uneven(m, k), uneven(n, k, seed=1) / 4, uneven(k))


@same_on_both_tiers
def test_all_three_matmuls_are_rounded_at_any_scale():
    """Three bits of mantissa leave an error of about 4%, where bfloat16's is 0.2%."""
    d_y, x, w = normals((64, 48), (64, 96), (96, 48))
    operands = d_y * 1e-9, x.at[3].multiply(3e4), w
    d_y, x, w = map(np.float32, operands)
    exact = x @ w, d_y @ w.T * 1e9, x.T @ d_y
    y, d_x, d_w = results("xla", matmul, *operands)
    for result, expected in zip((y, d_x * 1e9, d_w), exact, strict=True):
        assert 0.005 < error(result, expected) < 0.05
    assert error(y[4:], exact[0][4:]) < 0.05


@same_on_both_tiers
def test_no_rows_and_zeros():
    for rows in 0, 2:
        zeros = (jnp.zeros(shape) for shape in ((rows, 3), (rows, 8), (8, 3)))
        assert not any(result.any() for result in results("xla", matmul, *zeros))


@same_on_both_tiers
def test_bad_arguments():
    with pytest.raises(ValueError, match="one matrix"):
        matmul(*normals((2, 2, 8), (2, 8, 3)))
    x, w = normals((2, 128), (128, 8))
    with pytest.raises(TypeError, match="not quantized"):
        pk.gated_matmul(x, *[pk.quantize(w, 8)] * 2, fp8=True)
