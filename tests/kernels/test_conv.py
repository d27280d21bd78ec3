import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import pallas_kernels as pk
from pallas_kernels.conv.rewrite import Rewrite, transposed
from pallas_kernels.conv.window import checked_window
from tests.support import (
    KERNEL,
    assert_gradient_parity,
    assert_parity,
    full,
    hopper_only,
    normals,
    precise_xla,
)

pytestmark = hopper_only


def conv(**options):
    return functools.partial(pk.conv2d, **options)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 5, 7, 72), (3, 3, 72, 136), {}),
        ((2, 4, 8, 64), (3, 3, 64, 64), {}),
        ((9, 2, 3, 40), (1, 1, 40, 10), {}),
        ((2, 7, 6, 64), (3, 2, 64, 64), {"stride": 2, "padding": ((1, 0), (0, 2))}),
        ((1, 6, 9, 48), (2, 2, 48, 40), {"stride": (1, 2), "dilation": (2, 3)}),
        ((2, 16, 16, 3), (7, 7, 3, 64), {"stride": 2, "padding": 3}),
        ((1, 19, 23, 3), (11, 11, 3, 40), {"stride": 4, "padding": 2}),
        ((1, 1, 1, 64), (3, 3, 64, 64), {}),
        full((256, 56, 56, 64), (3, 3, 64, 64), {}),
        full((48, 14, 14, 256), (3, 3, 256, 256), {}),
        full((33, 28, 28, 256), (1, 1, 256, 512), {"stride": 2}),
        full((3, 57, 56, 128), (3, 3, 128, 128), {"stride": 2, "padding": 1}),
        full((16, 27, 27, 64), (5, 5, 64, 192), {"dilation": 2}),
        full((1, 40, 100, 100), (11, 11, 100, 77), {"padding": "VALID"}),
        full((64, 224, 224, 3), (7, 7, 3, 64), {"stride": 2, "padding": 3}),
    ],
    ids=str,
)
def test_result_and_gradients(x, w, options):
    assert_gradient_parity(conv(**options), *normals(x, w))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "filters", "dtype"), [("relu", 64, jnp.bfloat16), ("gelu", 130, jnp.float16)]
)
def test_epilogue(activation, filters, dtype):
    def layer(x, w, bias, residual):
        return pk.conv2d(x, w, 1, "SAME", 1, bias, activation, residual)

    shapes = (2, 4, 6, 64), (1, 3, 64, filters), (filters,), (2, 4, 6, filters)
    # Whole numbers, so that no implementation rounds a sum to the other side of ReLU's kink.
    assert_gradient_parity(layer, *(each.round() for each in normals(*shapes, dtype=dtype)))


@pytest.mark.slow
def test_vmap():
    x, w = normals((2, 1, 4, 4, 64), (2, 1, 2, 64, 64))
    assert_parity(jax.vmap(conv(stride=2), (0, None)), x, w[0])
    assert_gradient_parity(jax.vmap(conv()), x, w)


def test_empty_batch():
    y = pk.conv2d(*normals((0, 4, 4, 3), (3, 3, 3, 8)), 2, implementation=KERNEL)
    assert y.shape == (0, 2, 2, 8)


def test_the_reference_is_the_formula():
    shapes = (1, 5, 6, 2), (2, 3, 2, 4), (4,), (1, 3, 4, 4)
    x, w, bias, residual = map(np.asarray, normals(*shapes, dtype=jnp.float32))
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    taps = (padded[:, i::2, 2 * j :][:, :3, :4] @ w[i, j] for i in range(2) for j in range(3))
    with precise_xla():
        y = pk.conv2d(x, w, (2, 1), 1, (1, 2), bias, "relu", residual)
    np.testing.assert_allclose(y, np.maximum(sum(taps) + bias + residual, 0), atol=1e-5)


def test_cudnn_gets_even_padding_where_it_was_given():
    x = jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)
    down, across = checked_window("test", x, (7, 1), 2, (3, 0))
    assert (down.padding, across.padding) == ((3, 3), (0, 0))
    assert checked_window("test", x, 3, 2, "SAME")[0].padding == (0, 1)


def by_definition(x, w, window):
    """In NumPy, which is quick for many small shapes."""
    far = 64
    padded = np.pad(np.asarray(x), [(0, 0), (far, far), (far, far), (0, 0)])
    down, across = (
        far - s.before + np.arange(s.outputs)[:, None] * s.stride + np.arange(s.taps) * s.dilation
        for s in window
    )
    return np.einsum("nyixjc,ijck->nyxk", padded[:, down][:, :, :, across], np.asarray(w))


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@pytest.mark.slow
@settings(max_examples=12)
@given(pairs(4, 12), pairs(1, 5), pairs(1, 4), pairs(1, 2), pairs(0, 4), st.sampled_from([3, 40]))
def test_rewriting_changes_no_result(size, taps, stride, dilation, sides, channels):
    assume(all(n + sum(sides) > (t - 1) * d for n, t, d in zip(size, taps, dilation, strict=True)))
    random = np.random.default_rng(0)
    x, w = (
        np.float32(random.integers(-3, 4, s)) for s in [(1, *size, channels), (*taps, channels, 2)]
    )
    window = checked_window("test", x, taps, stride, (sides, sides), dilation)
    y = by_definition(x, w, window)
    same = lax.conv_general_dilated(
        x, w, stride, [sides] * 2, None, dilation, ("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_array_equal(y, same)

    rewrite = Rewrite.choose(window, channels, 2)
    restated = jax.jit(lambda x, w: (rewrite.input(x), rewrite.weights(w[None])[0]))(x, w)
    np.testing.assert_array_equal(by_definition(*restated, rewrite.window).reshape(y.shape), y)

    # The transposed convolution is the adjoint: <conv(x), y> = <x, transposed(y)>.
    sets, back = transposed(w, window)
    d_x = np.stack([by_definition(y, each, back) for each in sets], axis=2)
    d_x = d_x.reshape(1, -1, back[1].outputs * stride[1], channels)[:, : size[0], : size[1]]
    assert np.vdot(np.float64(x), d_x) == np.vdot(np.float64(y), y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "stride must be one or two integers from 1 up"),
        ({"dilation": (1, 2, 3)}, "dilation must be one or two"),
        ({"padding": "FULL"}, "padding must be 'SAME', 'VALID'"),
        ({"padding": -1}, "padding must be one or two integers from 0 up"),
        ({"padding": "valid", "dilation": 2}, "a window of 5 does not fit in a padded side of 4"),
        ({"bias": np.zeros(3)}, r"bias must have shape \(8,\)"),
        ({"activation": "tanh"}, "activation must be one of"),
    ],
)
def test_bad_arguments(options, message):
    x, w = normals((1, 4, 4, 3), (3, 3, 3, 8))
    with pytest.raises(ValueError, match=message):
        pk.conv2d(x, w, **options)
    with pytest.raises(ValueError, match=r"w \[height, width, in, out\]"):
        pk.conv2d(x, w.mT)
