import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels.matmul import select
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.sm90 import short_k
from pallas_kernels.matmul.tiles import Tiles, candidates
from tests.support import (
    KERNEL,
    TARGET,
    assert_parity,
    full,
    full_size,
    hopper_only,
    normals,
    precise_xla,
    same_on_both_tiers,
    unpacks_in_registers,
)

BOTH_DESIGNS = pytest.mark.parametrize("m", [5, 129], ids=["few_rows", "persistent"])


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (1, 576, 192),
        (1, 1, 1),
        (3, 1100, 64),
        (32, 960, 320),
        (64, 100, 77),
        (127, 72, 192),
        (313, 192, 577),
        full(4096, 4096, 4096),
        full(8192, 4096, 14336),
        full(16384, 768, 3072),
        full(313, 768, 50257),
        full(1, 768, 50257),
        full(1, 14336, 4096),
        full(32, 4096, 14336),
    ],
)
@pytest.mark.parametrize("transpose_b", [False, True])
def test_any_shape(m, k, n, transpose_b):
    a, b = normals((m, k), (n, k) if transpose_b else (k, n))
    assert_parity(functools.partial(pk.matmul, transpose_b=transpose_b), a, b)


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 200), st.booleans(), st.booleans())
def test_random_shapes_with_every_epilogue(m, k, n, transpose_a, transpose_b):
    shapes = (k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n), (n,), (m, n)
    flags = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    assert_parity(
        lambda a, b, bias, residual: pk.matmul(a, b, bias, "gelu", residual, **flags),
        *normals(*shapes),
    )


@pytest.mark.sample(2)
@BOTH_DESIGNS
@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_exact"])
def test_epilogue(m, activation):
    a, b, bias, residual = normals((m, 64), (64, 192), (192,), (m, 192), dtype=jnp.float16)
    assert_parity(
        lambda a, b, bias, residual: pk.matmul(a, b, bias, activation, residual),
        *(a / 4, b, bias, residual),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("m", "k", "n"), [(20, 600, 128), (1000, 128, 500), full(8191, 960, 2560)])
def test_residual_with_clusters(m, k, n):
    operands = normals((m, k), (k, n), (m, n))
    assert_parity(lambda a, b, residual: pk.matmul(a, b, residual=residual), *operands)


@pytest.mark.sample(1)
@hopper_only
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=unpacks_in_registers)])
@pytest.mark.parametrize(("m", "k", "n"), [(70, 6200, 64), full(250, 14336, 4096)])
def test_a_residual_is_added_once_to_the_shares_of_k(m, k, n, fp8):
    a, b, residual = normals((m, k), (k, n), (m, n))
    problem = Problem(a[None], (Output((b[None],), residual=residual[None]),), a.dtype)
    assert next(candidates(problem, TARGET)).splits > 1
    assert_parity(lambda a, b, r: pk.matmul(a, b, residual=r, fp8=fp8), a / 64, b, residual)


@BOTH_DESIGNS
def test_float32_result_is_not_rounded(m):
    a, b = normals((m, 128), (77, 128))
    y = pk.matmul(a, b, transpose_b=True, out_dtype=jnp.float32, implementation=KERNEL)
    np.testing.assert_allclose(y, np.float32(a) @ np.float32(b).T, atol=1e-4)


@pytest.mark.parametrize("b_shape", [(64, 128), (2, 3, 64, 128)], ids=["shared", "batched"])
def test_leading_axes(b_shape):
    assert_parity(pk.matmul, *normals((2, 3, 40, 64), b_shape))


def test_transposed_left_operand():
    operands = normals((2, 200, 192), (2, 200, 128))
    assert_parity(functools.partial(pk.matmul, transpose_a=True), *operands)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (1, 576, 192),
        (33, 128, 200),
        (64, 300, 264),
        (313, 128, 200),
        full(1, 2048, 8192),
        full(64, 4096, 14336),
        full(8192, 4096, 14336),
    ],
)
@pytest.mark.parametrize(("activation", "transpose_w"), [("silu", True), ("gelu", False)])
def test_gated(m, k, n, activation, transpose_w):
    x, gate, up = normals((m, k), *[(n, k) if transpose_w else (k, n)] * 2)
    gated = functools.partial(pk.gated_matmul, activation=activation, transpose_w=transpose_w)
    assert_parity(gated, x * k**-0.5, gate, up)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("batch", "seq"), [(3, 1), (2, 70), full(4, 1023)])
@pytest.mark.parametrize("head_dim", [32, 64, 96, 128])
def test_qkv_projection_with_rope(batch, seq, head_dim):
    widths = [heads * head_dim for heads in (3, 1, 1, 2)]  # A gate's weight follows v's.
    [x] = normals((batch, seq, 128), seed=1)
    weights, biases = normals(*[(n, 128) for n in widths]), normals(*[(n,) for n in widths[:3]])
    rope = pk.rope_tables(np.arange(batch * seq).reshape(batch, seq) + 4000, head_dim)

    def project(x, weights, biases):
        return pk.qkv_projection(x, weights, head_dim, biases, rope, transpose_w=True)

    q, _, _, gate = assert_parity(project, x, weights, biases)
    assert (q.shape, gate.shape) == ((batch, seq, 3, head_dim), (batch, seq, 2, head_dim))


@pytest.mark.slow
@BOTH_DESIGNS
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)])
def test_vmap(m, in_axes):
    shapes = zip([(m, 64), (64, 64)], in_axes, strict=True)
    operands = normals(*[shape if axis is None else (2, *shape) for shape, axis in shapes])
    assert_parity(jax.vmap(pk.matmul, in_axes), *operands)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty(m, k, n):
    y = pk.matmul(*normals((m, k), (k, n)), implementation=KERNEL)
    np.testing.assert_array_equal(y, np.zeros((m, n)))


@full_size
def test_more_than_two_billion_results():
    a, b = normals((48 * 1024, 768), (50257, 768))
    last = jax.jit(lambda a, b: pk.matmul(a, b, transpose_b=True, implementation=KERNEL)[-1])(a, b)
    np.testing.assert_allclose(np.float32(last), np.float32(b) @ np.float32(a[-1]), 1e-2, 1e-2)


@same_on_both_tiers
def test_the_reference_is_the_formula():
    a, b, bias, residual = normals((3, 4), (4, 5), (5,), (3, 5), dtype=jnp.float32)
    with precise_xla():
        y, gated = pk.matmul(a, b, bias, "relu", residual), pk.gated_matmul(a, b, 2 * b)
    product = np.asarray(a) @ np.asarray(b)
    np.testing.assert_allclose(y, np.maximum(product + bias[None], 0) + residual, atol=1e-5)
    np.testing.assert_allclose(gated, 2 * product**2 / (1 + np.exp(-product)), atol=1e-4)


@same_on_both_tiers
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: pk.matmul(a, a), r"b must be \[K, N\] with K = 8"),
        (lambda a: pk.matmul(a, a.T.astype(jnp.float16)), "a is bfloat16, b is float16"),
        (lambda a: pk.matmul(a, a.T, bias=a[0]), r"bias must have shape \(4,\)"),
        (lambda a: pk.matmul(a, a.T, residual=a), r"residual must have shape \(4, 4\)"),
        (lambda a: pk.matmul(a, a.T, activation="swish"), "not 'swish'"),
        (lambda a: pk.gated_matmul(a, a.T, a), r"w_up must have shape \(8, 4\)"),
        (lambda a: pk.qkv_projection(a[None], [a.T] * 3, 3), "not whole heads of 3"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jnp.ones((4, 8), jnp.bfloat16))


@hopper_only
@pytest.mark.parametrize(("m", "k", "n"), [(600, 264, 300), full(5001, 1024, 3000)])
def test_a_short_k_writes_each_tile_during_the_next(m, k, n):
    tiles = Tiles(256, stages=4, cluster=1)

    def multiply(a, b):
        problem = Problem(a[None], (Output((b[None],)),), a.dtype)
        assert short_k.suits(problem, tiles)
        return select.persistent(problem, TARGET, tiles)[0][0]

    a, b = normals((m, k), (k, n))
    expected = np.float32(a) @ np.float32(b)
    np.testing.assert_allclose(np.float32(multiply(a, b)), expected, rtol=2**-8, atol=1e-3)


@hopper_only
def test_the_last_rows_in_a_launch_of_their_own():
    a, b, bias, gate, residual = normals((1, 300, 72), (1, 72, 203), (203,), (203,), (1, 300, 203))
    problem = Problem(a, (Output((b,), bias, residual, activation="silu", gate=gate),), a.dtype)
    [whole], [in_two] = (
        select.persistent(problem, TARGET, Tiles(256, stages=3, cluster=2, tail=tail))
        for tail in (0, 1)
    )
    np.testing.assert_array_equal(in_two, whole)


@pytest.mark.parametrize(("m", "tail"), [(4096, 0), (4224, 0), (4608, 4), (4500, 4), (5632, 0)])
def test_only_a_thin_last_wave_is_a_tail(m, tail):
    a, b = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(1, m, 9216), (1, 9216, 3072)])
    h100 = dataclasses.replace(TARGET, sms=132)
    assert next(candidates(Problem(a, (Output((b,)),), a.dtype), h100)).tail == tail


@full_size
@pytest.mark.parametrize(("m", "k"), [(4608, 3072), (4500, 9216)])
def test_a_thin_last_wave(m, k):
    def branch(a, b, gate, residual):
        return pk.matmul(a, b, residual=residual, gate=gate, transpose_b=True)

    a, b, gate, residual = normals((2, m, k), (3072, k), (3072,), (2, m, 3072))
    assert_parity(branch, a[0] * k**-0.5, b, gate, residual[0])
    assert_parity(jax.vmap(branch, (0, None, None, 0)), a * k**-0.5, b, gate, residual)
