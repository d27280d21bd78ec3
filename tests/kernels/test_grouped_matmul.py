import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.grouped import sm90
from tests.support import (
    KERNEL,
    assert_gradient_parity,
    assert_parity,
    full,
    hopper_only,
    normals,
    same_on_both_tiers,
)


def uneven(groups, rows):
    random = np.random.default_rng(0)
    return random.multinomial(rows, random.dirichlet([0.7] * groups)).tolist()


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("m", "k", "n", "sizes", "transposed"),
    [
        (1, 8, 8, [0, 1], False),
        (130, 50, 77, [0, 130, 0], True),
        (150, 72, 136, [3, 0, 75, 1], False),
        (70, 72, 136, [3, 1], True),
        (70, 64, 64, [0, 0], True),
        (9, 64, 64, [-3, 5, 2**31 - 1, 1], False),
        full(5000, 576, 960, uneven(40, 4900), False),
        full(9001, 768, 2048, uneven(3, 9001), True),
        full(9001, 1024, 512, [4000, 0, 3001, 7], False),
        full(64, 2048, 768, uneven(128, 64), True),
    ],
)
def test_result_and_gradients(m, k, n, sizes, transposed):
    x, w = normals((m, k), (len(sizes), *((n, k) if transposed else (k, n))))
    multiply = functools.partial(pk.grouped_matmul, group_sizes=sizes, transpose_w=transposed)
    d_x, d_w = assert_gradient_parity(multiply, x, w)
    ends = np.minimum(np.cumsum(np.maximum(sizes, 0)), m)
    assert not np.asarray(d_w)[np.diff(ends, prepend=0) == 0].any()
    assert not np.asarray(d_x)[ends[-1] :].any()


@pytest.mark.slow
@hopper_only
@pytest.mark.parametrize("sizes", [[267, 70, 9], [129, 0, 100]])
def test_pairs_of_thread_blocks(sizes, monkeypatch):
    """Only some pairs share their weights. The last tile is halved, or has no partner."""
    monkeypatch.setattr(sm90, "_PAIRED_FROM", 1)
    x, w = normals((400, 128), (3, 128, 64))
    assert_gradient_parity(functools.partial(pk.grouped_matmul, group_sizes=sizes), x, w)


@pytest.mark.slow
def test_nan_stays_in_its_group():
    x, w, cotangent = normals((90, 64), (3, 64, 64), (90, 64))
    rows = np.r_[:5, 76:90]
    x, cotangent = (each.at[rows].set(jnp.nan) for each in (x, cotangent))
    multiply = functools.partial(pk.grouped_matmul, group_sizes=[5, 71, 4], implementation=KERNEL)
    y, pull_back = jax.vjp(multiply, x, w)
    y, d_x, d_w = (np.asarray(each, np.float32) for each in (y, *pull_back(cotangent)))
    assert all(np.isfinite(each).all() for each in (y[5:76], d_x[5:76], d_w[1]))
    assert not y[80:].any() and not d_x[80:].any()


@pytest.mark.sample(1)
@pytest.mark.parametrize("rows", [20, 150, full(3000)])
@pytest.mark.parametrize(
    ("bits", "group_size", "dtype"),
    [(4, 64, "bfloat16"), ("fp4", 32, "bfloat16"), ("fp4", 32, "float16"), (8, None, "float16")],
)
def test_packed_weights(bits, group_size, dtype, rows):
    x, w = normals((rows, 96), (3, 96, 72), dtype=jnp.dtype(dtype))
    w = pk.quantize(w, bits, group_size, symmetric=bits != 4)
    assert_parity(functools.partial(pk.grouped_matmul, group_sizes=uneven(3, rows - 2)), x, w)


@pytest.mark.slow
def test_float32_results_and_vmap_over_sizes():
    def multiply(x, w):
        one = functools.partial(pk.grouped_matmul, preferred_element_type=jnp.float32)
        return jax.vmap(one)(x, w, jnp.array([[70, 3], [1, 9]]))

    assert assert_parity(multiply, *normals((2, 80, 64), (2, 2, 64, 64))).dtype == jnp.float32


@same_on_both_tiers
def test_it_is_ragged_dot_and_says_what_is_wrong():
    (x, w), sizes = normals((9, 4), (3, 4, 5), dtype=jnp.float32), jnp.array([2, 0, 6])
    ours = pk.grouped_matmul(x, w, sizes, "highest", implementation="xla")
    np.testing.assert_allclose(ours, jax.lax.ragged_dot(x, w, sizes, "highest"), atol=1e-6)
    assert pk.grouped_matmul(x[:0], w, sizes).shape == (0, 5)
    with pytest.raises(ValueError, match=r"group_sizes must have shape \(3,\)"):
        pk.grouped_matmul(x, w, sizes[1:])
    with pytest.raises(ValueError, match=r"w \[groups, N, K\]"):
        pk.grouped_matmul(x, w, sizes, transpose_w=True)
