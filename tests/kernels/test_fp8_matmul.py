import functools

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.testing import with_gradients
from tests.support import KERNEL, full, hopper_only, normals


def error(result, exact):
    return np.linalg.norm(np.float32(result) - exact) / np.linalg.norm(exact)


def results(implementation, d_y, x, w, **options):
    multiply = functools.partial(pk.fp8_matmul, implementation=implementation, **options)
    y, gradients = with_gradients(multiply)(d_y, x, w)
    return y, *gradients


@hopper_only
@pytest.mark.slow
@pytest.mark.parametrize(("m", "k", "n"), [(35, 72, 40), full(4099, 576, 1536)])
def test_the_kernel_multiplies_the_references_codes(m, k, n):
    operands = normals((2, m, n), (2, m, k), (n, k))
    ours, peers = (results(each, *operands, transpose_w=True) for each in (KERNEL, "xla"))
    for result, peer in zip(ours, peers, strict=True):
        assert result.shape == peer.shape and error(result, np.float32(peer)) < 2**-7


def test_all_three_matmuls_are_rounded_at_any_scale():
    """Three bits of mantissa leave an error of about 4%, where bfloat16's is 0.2%."""
    d_y, x, w = normals((64, 48), (64, 96), (96, 48))
    operands = d_y * 1e-9, x.at[3].multiply(3e4), w
    d_y, x, w = map(np.float32, operands)
    exact = x @ w, d_y @ w.T * 1e9, x.T @ d_y
    y, d_x, d_w = results("xla", *operands)
    for result, expected in zip((y, d_x * 1e9, d_w), exact, strict=True):
        assert 0.005 < error(result, expected) < 0.05
    assert error(y[4:], exact[0][4:]) < 0.05


def test_no_rows_and_zeros():
    for rows in 0, 2:
        for result in results("xla", *(jnp.zeros(s) for s in ((rows, 3), (rows, 8), (8, 3)))):
            assert not result.any()


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"w \[K, N\]"):
        pk.fp8_matmul(*normals((2, 8), (3, 8)))
    with pytest.raises(TypeError, match="use bfloat16"):
        pk.fp8_matmul(*normals((2, 8), (8, 3), dtype=jnp.float16))
