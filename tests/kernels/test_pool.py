import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.support import KERNEL, assert_gradient_parity, assert_parity, full, normals

CASES = pytest.mark.parametrize(
    ("shape", "arguments", "dtype"),
    [
        ((2, 7, 8, 16), (2,), jnp.bfloat16),
        ((2, 9, 8, 24), (3, 2, 1), jnp.bfloat16),
        ((1, 5, 7, 3), ((2, 3), 1, "SAME"), jnp.float32),
        ((1, 8, 8, 6), (2, 3), jnp.float16),
        ((1, 8, 8, 8), (8,), jnp.bfloat16),
        full((64, 112, 112, 64), (3, 2, 1), jnp.bfloat16),
    ],
    ids=str,
)


@pytest.mark.sample(1)
@CASES
def test_max_pool(shape, arguments, dtype):
    [x] = normals(shape, dtype=dtype)
    y = assert_parity(lambda x: pk.max_pool(x, *arguments), x - 10)
    assert (y < 0).all()  # Padding never wins.
    assert_gradient_parity(lambda x: pk.max_pool(x, *arguments), x)


@pytest.mark.sample(1)
@CASES
def test_avg_pool(shape, arguments, dtype):
    pool = functools.partial(pk.avg_pool, count_include_pad=shape[0] == 2)
    assert_gradient_parity(lambda x: pool(x, *arguments), *normals(shape, dtype=dtype))


@pytest.mark.parametrize("implementation", [KERNEL, "xla"])
def test_known_values(implementation):
    x = jnp.array([[1.0, 5.0], [5.0, 2.0]])[None, ..., None]
    with pk.use_implementation(implementation):
        d_x = jax.grad(lambda x: pk.max_pool(x, 2).sum())(x)
        counted, uncounted = (pk.avg_pool(x, 2, 2, 1, count_include_pad=c) for c in (True, False))
        assert jnp.isnan(pk.max_pool(x.at[0, 0, 0].set(jnp.nan), 2)).all()
    assert d_x.ravel().tolist() == [0, 1, 0, 0]  # The first of equals.
    np.testing.assert_allclose(counted, x / 4, 1e-6)
    np.testing.assert_allclose(uncounted, x, 1e-6)


def test_vmap_and_empty():
    assert_gradient_parity(jax.vmap(lambda x: pk.max_pool(x, 2)), *normals((2, 1, 4, 4, 8)))
    assert pk.avg_pool(*normals((0, 4, 4, 8)), 2, implementation=KERNEL).shape == (0, 2, 2, 8)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"x must be \[batch, height, width, channels\]"):
        pk.max_pool(jnp.zeros((4, 4, 3)), 2)
    with pytest.raises(ValueError, match="a window of 5 does not fit"):
        pk.avg_pool(jnp.zeros((1, 4, 4, 3)), 5)
    with pytest.raises(TypeError, match="floating-point"):
        pk.max_pool(jnp.zeros((1, 4, 4, 3), jnp.uint8), 2)
