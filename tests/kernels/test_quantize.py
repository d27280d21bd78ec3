"""Rounding, packing and calibration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from tests.support import normals


def by_hand(q):
    """What a `Quantized` stands for, from its public parts."""

    def spread(x):
        size = q.group_size or q.shape[q.axis]
        return np.take(np.float32(x), np.arange(q.shape[q.axis]) // size, q.axis)

    zero_points = 0 if q.zero_points is None else spread(q.zero_points)
    return (np.float32(q.codes) - zero_points) * spread(q.scales), np.abs(spread(q.scales))


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.sampled_from([4, 8]),
    st.sampled_from([32, 64, 128, None]),
    st.booleans(),
    st.sampled_from([-1, -2]),
    st.tuples(st.integers(1, 150), st.integers(1, 150)),
)
def test_every_value_is_within_half_a_step(bits, group_size, symmetric, axis, shape):
    [w] = normals(shape, dtype=jnp.float32)
    q = pk.quantize(w + 0.5, bits, group_size, symmetric=symmetric, axis=axis)
    values, steps = by_hand(q)
    assert (q.shape, q.dtype) == (w.shape, w.dtype)
    np.testing.assert_array_equal(pk.dequantize(q), values)
    assert (np.abs(values - (w + 0.5)) <= 0.5001 * steps).all()
    assert steps.max() <= 2.01 * np.abs(w + 0.5).max() / (2**bits - 1)


def test_fp4_holds_every_mxfp4_value():
    codes = np.tile(np.arange(16, dtype=np.uint8), 2).view(jnp.float4_e2m1fn)[:, None]
    w = codes.astype(np.float32) * np.float32([[2.0**-9, 4]])
    q = pk.quantize(w, "fp4", 32)
    assert q.scales.tolist() == [[2.0**-9, 4]]
    assert np.asarray(q.codes)[:, :1].tobytes() == codes.tobytes()
    np.testing.assert_array_equal(pk.dequantize(q), w)


def test_fp8_keeps_three_bits_of_each_value():
    [w] = normals((200, 9), dtype=jnp.float32)
    np.testing.assert_allclose(pk.dequantize(pk.quantize(w, "fp8", None)), w, 2**-4, 1e-5)


@pytest.mark.parametrize(("bits", "each"), [(4, 4.125), (8, 8.125), ("fp8", 8.125)])
def test_codes_are_packed(bits, each):
    assert 8 * pk.quantize(jnp.ones((256, 8), jnp.bfloat16), bits).nbytes == each * 256 * 8


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, True), ("fp8", True)])
def test_groups_of_zeros_of_tiny_and_of_huge_values(bits, symmetric, dtype):
    w = jnp.repeat(jnp.array([0, 1e-7, -1e-7, 3, 3e4], dtype), 32)[:, None]
    back = np.float32(pk.dequantize(pk.quantize(w, bits, 32, symmetric=symmetric)))
    np.testing.assert_allclose(back, np.float32(w), rtol=0.08)


def test_a_value_that_is_not_finite_spoils_its_own_group_only():
    w = jnp.ones((96, 1)).at[0].set(jnp.nan).at[95].set(jnp.inf)
    spoiled = np.isnan(pk.dequantize(pk.quantize(w, 4, 32))).reshape(3, 32)
    assert spoiled.sum(axis=1).tolist() == [32, 0, 32]


def test_from_codes_keeps_every_code():
    codes = np.random.default_rng(0).integers(-8, 8, (100, 5), np.int8)
    q = pk.Quantized.from_codes(codes, np.ones((2, 5), np.float32), bits=4, group_size=64)
    np.testing.assert_array_equal(jax.jit(lambda q: q)(q).codes, codes)


@pytest.mark.parametrize("symmetric", [True, False])
def test_calibration_shrinks_the_error_on_other_inputs_of_the_same_kind(symmetric):
    w, sources, mixing, noise = normals(
        (200, 24), (2000, 30), (30, 200), (2000, 200), dtype=jnp.float32
    )
    seen, unseen = jnp.split((sources @ mixing + noise).at[:, 7].set(0), 2)

    def error(moments):
        q = pk.quantize(w, 4, 64, symmetric=symmetric, input_moments=moments)
        return jnp.linalg.norm(unseen @ (pk.dequantize(q) - w))

    assert error(seen.T @ seen) < 0.6 * error(None)
    assert error(jnp.zeros((200, 200))) < 1.05 * error(None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "bits must be"),
        ({"group_size": 100}, "group_size must be"),
        ({"bits": "fp8", "symmetric": False}, "no zero points"),
        ({"axis": 2}, "last two axes"),
        ({"input_moments": jnp.eye(3)}, r"shape \(64, 64\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        pk.quantize(jnp.ones((64, 8)), **options)
