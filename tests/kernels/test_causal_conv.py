import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.kernels.test_delta_rule import ROWS, documents
from tests.support import KERNEL, assert_gradient_parity, assert_parity, full, normals


def convolved(x, w):
    """Convolves one sequence with NumPy."""
    columns = [np.convolve(a, b[::-1])[: len(x)] for a, b in zip(x.T, w.T, strict=True)]
    return np.stack(columns, axis=1)


def test_each_document_is_convolved_alone():
    x, w, bias = normals((2, 70, 5), (4, 5), (5,), dtype=jnp.float32)
    ids = documents(2, 70)
    out = pk.causal_conv1d(x, w, bias, "silu", segment_ids=ids, implementation="xla")
    for row in range(2):
        parts = np.split(np.asarray(x[row]), np.flatnonzero(np.diff(ids[row])) + 1)
        wanted = np.concatenate([convolved(part, np.asarray(w)) for part in parts])
        np.testing.assert_allclose(out[row], jax.nn.silu(wanted + np.asarray(bias)), atol=1e-5)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("shape", "taps", "activation", "dtype"),
    [
        ((2, 9, 24), 4, "silu", "bfloat16"),
        ((1, 1, 7), 2, None, "float16"),
        ((1, 21, 520), 1, "gelu", "float32"),
        ((3, 101, 6), 3, "silu", "bfloat16"),
        full((2, 4099, 8192), 4, "silu", "bfloat16"),
    ],
    ids=str,
)
def test_parity(shape, taps, activation, dtype):
    operands = normals(shape, (taps, shape[2]), shape[2:], dtype=jnp.dtype(dtype))
    options = {"activation": activation, "segment_ids": documents(*shape[:2])}
    function = functools.partial(pk.causal_conv1d, **options)
    assert_gradient_parity(function, *operands[: 2 + bool(activation)])


@pytest.mark.parametrize("implementation", ["xla", KERNEL])
def test_cached_rows_go_on_from_their_slots(implementation):
    x, w, states = normals((150, 6), (4, 6), (13, 3, 6), dtype=jnp.float32)
    states = states.at[6:].set(jnp.nan)
    options = {"splits": [4], "implementation": implementation}
    runs, new = pk.cached_causal_conv1d(x, w, states, ROWS, **options)
    assert [each.shape for each in runs] == [(150, 4), (150, 2)]
    out = np.concatenate(runs, axis=1)
    wanted, first = np.array(states), 0
    for source, target, length, snapshot, cut in zip(*ROWS, strict=True):
        before = states[source] if source >= 0 else np.zeros((3, 6))
        inputs = np.concatenate([before, x[first : first + length]])
        own = convolved(inputs, np.asarray(w))[3:]
        np.testing.assert_allclose(out[first : first + length], own, atol=1e-5)
        for slot, count in (snapshot, cut), (target, length):
            if slot >= 0 and length:
                wanted[slot] = inputs[count : count + 3]
        first += length
    assert np.isfinite(out).all()
    np.testing.assert_array_equal(new, wanted)


@pytest.mark.parametrize("taps", [4, 1])
def test_decoding(taps):
    rows = pk.StateRows(np.array([2, -1, 1]), np.array([2, 0, -1]))
    step = functools.partial(pk.cached_causal_conv1d, rows=rows, activation="silu", splits=[2, 8])
    operands = normals((3, 16), (taps, 16), (3, taps - 1, 16))
    assert_parity(lambda *operands: step(*operands)[: 1 + (taps > 1)], *operands)


@pytest.mark.parametrize("splits", [[0], [4, 4], [8]])
def test_bad_splits(splits):
    x, w, states = normals((1, 8), (4, 8), (1, 3, 8))
    with pytest.raises(ValueError, match="splits must increase from 1 to 7"):
        pk.cached_causal_conv1d(x, w, states, pk.StateRows([0], [0]), splits=splits)


def test_no_tokens():
    x, w = normals((2, 0, 8), (4, 8))
    assert pk.causal_conv1d(x, w, segment_ids=np.zeros((2, 0), int)).shape == x.shape


@pytest.mark.parametrize("shape", [(8, 4), (0, 8), (8,)])
def test_bad_filters(shape):
    with pytest.raises(ValueError, match=r"w \[taps, channels\]"):
        pk.causal_conv1d(*normals((1, 5, 8), shape))
