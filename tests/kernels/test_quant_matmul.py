"""The matmuls with quantized operands, against the reference on dequantized ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.quantized import reference, sm90_decode, sm90_prefill
from pallas_kernels.matmul.quantized.tiles import Tiles
from pallas_kernels.promotion import standard_promotion
from tests.support import (
    KERNEL,
    ON_GPU,
    TARGET,
    assert_gradient_parity,
    assert_parity,
    full,
    hopper_only,
    normals,
    same_on_both_tiers,
    unpacks_in_registers,
)

SCHEMES = {
    "int4": {"bits": 4, "group_size": 128},
    "int4 by 64": {"bits": 4, "group_size": 64},
    "int4 by 32, zero points": {"bits": 4, "group_size": 32, "symmetric": False},
    "int4, zero points": {"bits": 4, "group_size": 128, "symmetric": False},
    "int4 by channel": {"bits": 4, "group_size": None},
    "int4 by channel, zero points": {"bits": 4, "group_size": None, "symmetric": False},
    "int8": {"bits": 8, "group_size": None},
    "int8 by 64": {"bits": 8, "group_size": 64},
    "int8, zero points": {"bits": 8, "group_size": 128, "symmetric": False},
    "fp8": {"bits": "fp8", "group_size": None},
    "fp8 by 128": {"bits": "fp8", "group_size": 128},
    "fp4": {"bits": "fp4", "group_size": 32},
}
BOTH_SHAPES = [(70, 200, 75), full(1, 14336, 512), full(2048, 4096, 4096)]


def quantized(shape, scheme="int4", dtype=jnp.bfloat16, seed=1, axis=-2):
    """Values that are off centre, and whose size changes along both axes, as scales then do."""
    [w] = normals(shape, dtype=jnp.float32, seed=seed)
    rows, columns = (1.5 + np.sin(np.arange(size) / 11) for size in shape[-2:])
    w = (w + 0.25) * np.broadcast_to(np.outer(rows, columns), shape) / 16
    return pk.quantize(w.astype(dtype), **SCHEMES[scheme], axis=axis)


def assert_parity_of_codes(x_scheme, w_scheme, m, k, n, dtype=jnp.bfloat16):
    x, w = quantized((m, k), x_scheme, dtype, seed=3, axis=-1), quantized((k, n), w_scheme, dtype)

    def product(x, w, bias, residual):
        return pk.quant_matmul(x, w, bias, "relu", residual, out_dtype=residual.dtype)

    assert_parity(product, x, w, *normals((n,), dtype=dtype), *normals((m, n)))


@pytest.mark.sample(4)
@unpacks_in_registers
@pytest.mark.parametrize("m", [3, 70])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes(scheme, m):
    """K = 576 ends in the middle of a group of 128."""
    assert_parity(pk.quant_matmul, *normals((m, 576)), quantized((576, 72), scheme))


@unpacks_in_registers
@pytest.mark.parametrize("scheme", ["int4, zero points", "int8", "fp8"])
def test_float16(scheme):
    [x] = normals((5, 256), dtype=jnp.float16)
    assert_parity(pk.quant_matmul, x, quantized((256, 64), scheme, jnp.float16))


@pytest.mark.sample(2)
@unpacks_in_registers
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        pytest.param(1, 1, 1, marks=same_on_both_tiers),
        (17, 100, 37),
        (64, 300, 192),
        (65, 33, 129),
        full(1, 4096, 14336),
        full(16, 14336, 4096),
        full(5, 3584, 18944),
        full(16, 25600, 5120),
        full(256, 14336, 4096),
        full(1, 4096, 1024),
        full(32, 2560, 960),
        full(64, 4096, 4096),
        full(313, 960, 2560),
        full(2, 768, 50257),
        full(4096, 4096, 14336),
    ],
)
@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_shapes(scheme, m, k, n):
    assert_parity(pk.quant_matmul, *normals((m, k)), quantized((k, n), scheme))


@pytest.mark.sample(1)
@unpacks_in_registers
@pytest.mark.parametrize("scheme", ["int4 by 32, zero points", "int8, zero points", "fp8"])
def test_the_kernel_multiplies_by_the_very_values_that_dequantize_gives(scheme):
    w = quantized((64, 64), scheme)
    product = pk.quant_matmul(jnp.eye(64, dtype=w.dtype), w, implementation=KERNEL)
    np.testing.assert_array_equal(product, pk.dequantize(w))


@pytest.mark.sample(1)
@unpacks_in_registers
@pytest.mark.parametrize("out_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("m", [9, 131, full(64), full(2000)])
def test_epilogue(m, out_dtype):
    k, n = (4096, 4100) if ON_GPU else (256, 140)
    x, bias = normals((m, k), (n,))

    def product(x, w, bias, residual):
        return pk.quant_matmul(x, w, bias, "gelu", residual, out_dtype=residual.dtype)

    assert_parity(product, x, quantized((k, n)), bias, *normals((m, n), dtype=out_dtype))


@pytest.mark.sample(1)
@unpacks_in_registers
@pytest.mark.parametrize("scheme", ["int4", "int8", None])
def test_the_epilogue_after_shares_of_k(scheme):
    k, n = (14336, 4096) if ON_GPU else (2200, 72)
    x, dense, bias, residual = normals((1, 70, k), (k, n), (n,), (1, 70, n))
    w, op = (quantized((k, n), scheme), pk.quant_matmul) if scheme else (dense, pk.matmul)

    def product(x, w, bias, residual):
        return op(x, w, bias, "gelu", residual)

    assert_parity(product, x, w, bias, residual)


@pytest.mark.sample(1)
@unpacks_in_registers
@pytest.mark.parametrize("m", [2, 70, full(32), full(64), full(2000)])
def test_gated(m):
    shape = (4096, 14336) if ON_GPU else (256, 136)
    weights = quantized(shape), quantized(shape, seed=2)
    assert_parity(pk.gated_matmul, *normals((m, shape[0])), *weights)


@pytest.mark.parametrize("m", [full(5), full(16)])
def test_gated_with_columns_that_fill_the_sms_unevenly(m):
    weights = (quantized((3584, 18944), seed=seed) for seed in (1, 2))
    assert_parity(pk.gated_matmul, *normals((m, 3584)), *weights)


@pytest.mark.slow
@unpacks_in_registers
@pytest.mark.parametrize(("seq", "head_dim"), [(1, 64), (3, 128), (40, 64), full(32, 128)])
def test_qkv_projection(seq, head_dim):
    k, heads = (4096, (32, 8, 8)) if ON_GPU else (128, (2, 1, 1))
    weights = [quantized((k, each * head_dim), seed=i) for i, each in enumerate(heads)]
    biases = normals(*[(each * head_dim,) for each in heads])

    def project(x, weights, biases):
        rope = pk.rope_tables(jnp.arange(seq) + 5, head_dim)
        return pk.qkv_projection(x, weights, head_dim, biases, rope)

    assert_parity(project, *normals((2, seq, k)), weights, biases)


@pytest.mark.slow
@unpacks_in_registers
@pytest.mark.parametrize(
    ("kernel", "m", "tiles"),
    [
        (sm90_decode, 8, Tiles(8, 128, stages=2, x_stages=2, x_panels=4, splits=2, teams=2)),
        (sm90_decode, 8, Tiles(8, 128, stages=2, x_stages=2, x_panels=4, splits=2, alone=True)),
        (sm90_prefill, 300, Tiles(256, 128, stages=2, x_stages=3, x_panels=1)),
    ],
)
@hopper_only
def test_tiles_that_small_problems_never_choose(kernel, m, tiles):
    [x] = normals((1, m, 1100))
    problem = Problem(x, (Output((quantized((1100, 136)),)),), jnp.dtype(jnp.float32))
    [result] = kernel.solve(problem, TARGET, tiles)
    np.testing.assert_allclose(result, standard_promotion()(reference.solve)(problem)[0], atol=0.1)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("x_scheme", "w_scheme"),
    [
        ("int8", "int8"),
        ("fp8", "fp8"),
        ("int4 by channel", "int8"),
        ("int4 by channel, zero points", "int8"),
    ],
)
@pytest.mark.parametrize(("m", "k", "n"), BOTH_SHAPES)
@hopper_only
def test_both_operands_quantized(x_scheme, w_scheme, m, k, n):
    assert_parity_of_codes(x_scheme, w_scheme, m, k, n)


@pytest.mark.sample(1)
@unpacks_in_registers
@pytest.mark.parametrize(
    ("x_scheme", "w_scheme"),
    [
        ("int4 by channel", "int4 by channel"),
        ("int8", "int4 by channel, zero points"),
        ("int8", "int4 by channel"),
    ],
)
@pytest.mark.parametrize(("m", "k", "n"), BOTH_SHAPES)
@hopper_only
def test_weights_that_the_kernel_widens(x_scheme, w_scheme, m, k, n):
    with pk.explain() as choices:
        assert_parity_of_codes(x_scheme, w_scheme, m, k, n)
    assert "8-bit GEMM that widens the weights" in {choice.reason for choice in choices}


@pytest.mark.sample(1)
@unpacks_in_registers
@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, pytest.param(jnp.float32, marks=hopper_only)], ids=str
)
@pytest.mark.parametrize(
    ("x_scheme", "w_scheme"),
    [
        ("fp8 by 128", "fp8"),
        ("int8", "int4, zero points"),
        ("int4 by 32, zero points", "int4"),
        ("int4, zero points", "int4 by 64"),
    ],
)
@pytest.mark.parametrize(("m", "k", "n"), BOTH_SHAPES)
def test_both_operands_quantized_in_groups(x_scheme, w_scheme, m, k, n, dtype):
    assert_parity_of_codes(x_scheme, w_scheme, m, k, n, dtype)


@pytest.mark.slow
@unpacks_in_registers
@pytest.mark.parametrize("m", [5, 70, full(2048)])
def test_gradients_reach_activations_bias_and_residual(m):
    k, n = (2048, 4096) if ON_GPU else (200, 72)
    w = quantized((k, n), "int4, zero points")

    def product(x, bias, residual):
        return pk.quant_matmul(x, w.astype(x.dtype), bias, "silu", residual)

    assert_gradient_parity(product, *normals((m, k), (n,), (m, n)))


@hopper_only
def test_fp8_is_summed_in_parts_past_4096():
    x, w = quantized((3, 4300), "fp8", seed=3, axis=-1), quantized((4300, 64), "fp8")
    assert_parity(pk.quant_matmul, x, w)


@pytest.mark.slow
@hopper_only
def test_float32_scales_on_both_sides_and_the_biass_gradient():
    x, w = (
        quantized((9, 128), "int8", jnp.float32, axis=-1),
        quantized((128, 64), "int8", jnp.float32),
    )
    [bias] = normals((64,), dtype=jnp.float32)
    with jax.default_matmul_precision("highest"):
        assert_gradient_parity(lambda bias: pk.quant_matmul(x, w, bias, "silu"), bias)


@pytest.mark.slow
@unpacks_in_registers
def test_gradients_of_the_gated_and_qkv_forms():
    weights = [quantized((128, 64), seed=seed) for seed in range(3)]

    def both(x):
        q, k, v = (w.astype(x.dtype) for w in weights)
        rope = pk.rope_tables(jnp.arange(7), 64)
        return pk.gated_matmul(x, q, k), pk.qkv_projection(x, (q, k, v), 64, rope=rope)

    assert_gradient_parity(both, *normals((1, 7, 128)))


@pytest.mark.slow
@unpacks_in_registers
def test_the_gradient_keeps_the_weights_packed_and_gives_them_none():
    [x], w = normals((4, 512)), quantized((512, 128))
    product = functools.partial(pk.quant_matmul, implementation=KERNEL)
    y, pull_back = jax.vjp(product, x, w)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pull_back)) <= x.nbytes + w.nbytes
    assert not pull_back(y)[1].scales.any()


@pytest.mark.slow
@unpacks_in_registers
def test_vmap_over_weights_and_over_activations():
    [x], w = normals((2, 3, 128)), quantized((2, 128, 64))
    assert_parity(jax.vmap(pk.quant_matmul), x, w)
    assert_parity(jax.vmap(pk.quant_matmul, (0, None)), x, quantized((128, 64)))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 64, 8), (2, 0, 8), (2, 64, 0)])
def test_empty_operands(m, k, n):
    y = pk.quant_matmul(jnp.ones((m, k)), pk.quantize(jnp.ones((k, n))), implementation=KERNEL)
    np.testing.assert_array_equal(y, np.zeros((m, n)))


X, W = jnp.ones((2, 64), jnp.bfloat16), jnp.ones((64, 64), jnp.bfloat16)


@same_on_both_tiers
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: pk.quant_matmul(X, W), "call matmul"),
        (lambda q: pk.matmul(X, q(W)), "call quant_matmul"),
        (lambda q: pk.quant_matmul(X[:, :32], q(W)), "K = 32"),
        (lambda q: pk.quant_matmul(X.astype(jnp.float16), q(W)), "x is float16, w is bfloat16"),
        (lambda q: pk.quant_matmul(X, q(W, axis=-1)), "along K"),
        (lambda q: pk.quant_matmul(q(W), q(W)), "axis=-1"),
        (lambda q: pk.quant_matmul(q(X, "fp8", axis=-1), q(W)), "both be fp8"),
        (lambda q: pk.gated_matmul(X, q(W), q(W, 8)), "quantized alike"),
        (lambda q: pk.gated_matmul(X, q(W), W), "quantized alike"),
        (lambda q: pk.gated_matmul(X, q(W), q(W), transpose_w=True), "do not transpose"),
        pytest.param(
            lambda q: pk.quant_matmul(
                q(X, 8, None, axis=-1, symmetric=False), q(W, 8, None), implementation=KERNEL
            ),
            "zero points do not fit",
            marks=hopper_only,
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(pk.quantize)
