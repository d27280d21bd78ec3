"""The matmul of one row (GEMV), and the norm that it takes in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.support import (
    KERNEL,
    assert_gradient_parity,
    assert_parity,
    full,
    normals,
    unpacks_in_registers,
)

SCHEMES = {
    "dense": None,
    "int4": {"bits": 4, "group_size": 128},
    "int4 with zero points": {"bits": 4, "group_size": 32, "symmetric": False},
    "int8": {"bits": 8, "group_size": None},
    "int8 with zero points": {"bits": 8, "group_size": 64, "symmetric": False},
    "fp8": {"bits": "fp8", "group_size": None},
}


def weights(scheme, k, *widths, dtype=jnp.bfloat16):
    dense = [w * k**-0.5 for w in normals(*[(n, k) for n in widths], dtype=dtype, seed=3)]
    return [pk.quantize(w.T, **SCHEMES[scheme]) for w in dense] if SCHEMES[scheme] else dense


@pytest.mark.sample(2)
@pytest.mark.parametrize(("k", "n"), [(200, 37), (5000, 20), full(14336, 4096), full(3584, 18944)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_epilogue(scheme, k, n):
    multiply = (
        pk.quant_matmul if SCHEMES[scheme] else functools.partial(pk.matmul, transpose_b=True)
    )
    x, bias, residual = normals((1, k), (n,), (1, n))
    with pk.explain() as choices:
        assert_parity(
            lambda x, w, bias, residual: multiply(x, w, bias, "gelu", residual),
            *(x, *weights(scheme, k, n), bias, residual),
        )
    assert choices[0].reason == "GEMV for one row"


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1064, 26), (3, 64, 64), full(1, 4096, 14336), full(1, 2560, 10240)]
)
@pytest.mark.parametrize("scheme", ["dense", "int4", "int8"])
def test_norm_and_gate(scheme, m, k, n):
    if m > 1 and SCHEMES[scheme]:
        m, k = 1, 77

    def mlp(x, scale, gate, up):
        return pk.gated_matmul(x, gate, up, transpose_w=scheme == "dense", norm=(scale, 1e-5))

    x, scale = normals((m, k), (k,))
    with pk.explain() as choices:
        assert_parity(mlp, x * 300, scale, *weights(scheme, k, n, n))
    assert sum(choice.implementation == KERNEL for choice in choices) == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("scheme", "k", "head_dim"),
    [("dense", 136, 32), ("dense", 1024, 64), ("int4", 256, 128), full("int4", 4096, 128)],
)
def test_norm_and_rope(scheme, k, head_dim):
    widths, rope = (2 * head_dim, head_dim, head_dim), pk.rope_tables(np.array([4321]), head_dim)
    x, scale, *biases = normals((1, 1, k), (k,), *[(n,) for n in widths])

    def project(x, scale, weights, biases):
        options = {"transpose_w": scheme == "dense", "norm": (scale, 1e-6)}
        return pk.qkv_projection(x, weights, head_dim, biases, rope, **options)

    assert_parity(project, x, scale, weights(scheme, k, *widths), biases)


def head(x, scale, w):
    return pk.matmul(x, w, transpose_b=True, norm=(scale, 0.5))


def test_the_norm_is_rms_norm():
    x, scale, w = normals((1, 64), (64,), (24, 64))
    with pk.use_implementation("xla"):
        expected = pk.matmul(pk.rms_norm(x, scale, 0.5), w, transpose_b=True)
        np.testing.assert_array_equal(head(x, scale, w), expected)


def test_float16_rows_that_overflow_before_they_are_normalised():
    x, scale, w = normals((1, 64), (64,), (24, 64), dtype=jnp.float16)
    assert_parity(head, x * 10_000, scale.astype(jnp.float32) * 20, w)


@pytest.mark.parametrize("size", [1e-15, 1e10])
def test_packed_weights_take_tiny_and_huge_rows(size):
    [x] = normals((1, 256))
    assert_parity(pk.quant_matmul, x * size, *weights("int4", 256, 16))


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 5])
def test_gradients(m):
    assert_gradient_parity(head, *normals((m, 128), (128,), (64, 128)))


@pytest.mark.slow
@pytest.mark.parametrize("op", ["gated", "qkv"])
@pytest.mark.parametrize(("m", "normed"), [(1, True), (70, True), (5, False)])
def test_keep_carries_a_skip_connection(op, m, normed):
    def product(x, scale, w):
        options = {"transpose_w": True, "norm": (scale, 1e-6) if normed else None, "keep": True}
        if op == "qkv":
            return pk.qkv_projection(x, w, 32, **options)
        return pk.gated_matmul(x, *w[:2], **options)

    x, scale = normals((1, m, 256), (256,))
    operands = x, scale, weights("dense", 256, 128, 128, 128)
    np.testing.assert_array_equal(assert_parity(product, *operands)[-1], x)
    assert_gradient_parity(product, *operands)


@pytest.mark.slow
@unpacks_in_registers
def test_keep_with_quantized_weights():
    (x, scale), w = normals((1, 64), (64,)), weights("int8", 64, 64, 64)
    gated = functools.partial(pk.gated_matmul, norm=(scale, 1e-6), keep=True, implementation=KERNEL)
    (y, kept), pull_back = jax.vjp(lambda x: gated(x, *w), x)
    np.testing.assert_array_equal([kept, *pull_back((0 * y, -x))], [x, -x])


def test_a_gradient_saves_no_normalised_rows():
    x, scale, w = normals((70, 128), (128,), (64, 128))
    with pk.use_implementation(KERNEL):
        saved = jax.eval_shape(lambda *operands: jax.vjp(head, *operands)[1], x, scale, w)
    assert sum(each.size == x.size for each in jax.tree.leaves(saved)) == 1


@pytest.mark.slow
def test_vmap():
    assert_parity(jax.vmap(head, (0, None, None)), *normals((2, 1, 64), (64,), (24, 64)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": np.ones(8)}, r"norm must be a pair \(scale, eps\)"),
        ({"norm": (np.ones(7), 1e-6)}, r"norm's scale must have shape \(8,\)"),
        ({"norm": (np.ones(8), 1e-6), "transpose_a": True}, "cannot go with transpose_a"),
    ],
)
def test_bad_norms(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.matmul(*normals((8, 8), (8, 8)), **options)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("scheme", "k", "n"),
    [("int4", 96, 20), ("dense", 2200, 20), full("dense", 768, 3072), full("int8", 1600, 99)],
)
def test_layer_norm(scheme, k, n):
    multiply = (
        pk.quant_matmul if SCHEMES[scheme] else functools.partial(pk.matmul, transpose_b=True)
    )
    (x, scale, bias), [w] = normals((1, k), (k,), (k,)), weights(scheme, k, n)
    with pk.explain() as choices:
        assert_parity(
            lambda x, w, *affine: multiply(x, w, norm=(*affine, 1e-5)), x + 5, w, scale, -bias
        )
    assert sum(choice.implementation == KERNEL for choice in choices) == 1


@pytest.mark.slow
def test_the_gradient_of_a_layer_norm_and_its_matmul():
    def multiply(x, w, *affine):
        return pk.matmul(x, w, norm=(*affine, 1e-5))

    assert_gradient_parity(multiply, *normals((9, 64), (64, 64), (64,), (64,)))
