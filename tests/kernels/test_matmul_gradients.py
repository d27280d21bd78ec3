import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.testing import with_gradients
from tests.support import (
    KERNEL,
    assert_gradient_parity,
    assert_parity,
    full,
    hopper_only,
    normals,
    precise_xla,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("m", "k", "n", "transpose_a", "transpose_b"),
    [
        (1, 576, 192, False, True),
        (129, 72, 77, False, False),
        (70, 130, 64, True, False),
        (127, 64, 100, True, True),
        full(313, 960, 50257, False, True),
        full(32768, 768, 3072, False, False),
        full(8191, 960, 2560, False, True),
    ],
)
def test_any_shape(m, k, n, transpose_a, transpose_b):
    shapes = (k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n), (n,)
    multiply = functools.partial(pk.matmul, transpose_a=transpose_a, transpose_b=transpose_b)
    assert_gradient_parity(multiply, *normals(*shapes))


@pytest.mark.sample(1)
@pytest.mark.parametrize(("m", "k", "n"), [(70, 64, 130), full(4099, 768, 3072)])
@pytest.mark.parametrize(
    ("activation", "dtype", "out_dtype"),
    [
        ("relu", jnp.bfloat16, jnp.float32),
        ("silu", jnp.float16, jnp.float16),
        ("gelu", jnp.bfloat16, jnp.bfloat16),
        ("gelu_exact", jnp.float16, jnp.float16),
    ],
)
def test_epilogue(m, k, n, activation, dtype, out_dtype):
    a, b = normals((m, k), (k, n), dtype=dtype)
    bias, residual = normals((n,), (m, n), dtype=out_dtype, seed=1)
    assert_gradient_parity(
        lambda a, b, bias, residual: pk.matmul(
            a, b, bias, activation, residual, out_dtype=residual.dtype
        ),
        *(a * k**-0.5, b, bias, residual),
    )


@pytest.mark.slow
def test_batched_weights():
    multiply = functools.partial(pk.matmul, activation="silu")
    assert_gradient_parity(multiply, *normals((2, 40, 64), (2, 64, 64), (64,)))


def test_a_long_k_is_shared_between_cores():
    assert_parity(functools.partial(pk.matmul, transpose_a=True), *normals((4100, 64), (4100, 64)))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("m", "k", "n", "activation", "transpose_w"),
    [
        (5, 64, 72, "gelu", False),
        (129, 64, 200, "silu", True),
        full(8192, 2048, 8192, "silu", True),
    ],
)
def test_gated(m, k, n, activation, transpose_w):
    x, gate, up = normals((m, k), *[(n, k) if transpose_w else (k, n)] * 2)
    gated = functools.partial(pk.gated_matmul, activation=activation, transpose_w=transpose_w)
    assert_gradient_parity(gated, x * k**-0.5, gate, up)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_gates_of_zero_and_far_from_it(activation):
    """The backward pass divides by the gate."""
    x, gate, up = normals((70, 64), (64, 128), (64, 128))
    gated = functools.partial(pk.gated_matmul, activation=activation)
    for factor in 0, 30:
        assert_gradient_parity(gated, x / 8, gate.at[:, :64].multiply(factor), up)


@pytest.mark.slow
@pytest.mark.parametrize(("seq", "width"), [(35, 64), full(1023, 960)])
def test_qkv_projection_with_its_tables(seq, width):
    [x] = normals((2, seq, width), seed=1)
    weights, biases = normals(*[(n, width) for n in (128, 64, 64)]), normals((128,), (64,), (64,))

    def project(x, weights, biases, rope):
        return pk.qkv_projection(x, weights, 64, biases, rope, transpose_w=True)

    assert_gradient_parity(project, x, weights, biases, pk.rope_tables(np.arange(seq), 64))


def test_empty():
    _, d_b = assert_gradient_parity(pk.matmul, *normals((0, 8), (8, 8)))
    np.testing.assert_array_equal(d_b, np.zeros((8, 8)))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("m", "k", "n", "transposed"),
    [
        (130, 100, 77, False),
        (5, 576, 192, True),
        full(4096, 4096, 1024, True),
        full(3, 960, 64, False),
    ],
)
@hopper_only
def test_float32_as_tf32(m, k, n, transposed):
    """The bound is TF32's own, since XLA may choose to multiply in full float32."""
    shapes = (m, k), (n, k) if transposed else (k, n), (n,), (m, n)
    operands = normals(*shapes, dtype=jnp.float32)

    def layer(a, b, bias, residual):
        return pk.matmul(a, b / k**0.5, bias, "silu", residual, transpose_b=transposed)

    with pk.use_implementation(KERNEL):
        results = jax.jit(with_gradients(layer))(operands[-1], *operands)
    with precise_xla():
        expected = jax.jit(with_gradients(layer))(operands[-1], *operands)
    for result, exact in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        np.testing.assert_allclose(result, exact, atol=2**-9 * np.abs(exact).max())
