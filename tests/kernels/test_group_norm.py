import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_kernels as pk
from tests.support import KERNEL, assert_gradient_parity, assert_parity, full, normals


def norm(groups, activation="silu"):
    return lambda x, scale, bias: pk.group_norm(x, groups, scale, bias, 1e-6, activation)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("shape", "groups", "activation", "dtype"),
    [
        ((2, 7, 9, 24), 3, "silu", jnp.bfloat16),
        ((1, 301, 320), 32, None, jnp.bfloat16),
        ((3, 15), 5, "gelu", jnp.float32),
        ((2, 130, 6), 2, "silu", jnp.float16),
        ((1, 5, 5, 5, 4), 1, "relu", jnp.float32),
        full((1, 1024, 1024, 128), 32, "silu", jnp.bfloat16),
        full((5, 127, 129, 512), 32, "silu", jnp.bfloat16),
    ],
    ids=str,
)
def test_parity(shape, groups, activation, dtype):
    x, *affine = normals(shape, shape[-1:], shape[-1:], dtype=dtype)
    assert_gradient_parity(norm(groups, activation), x + 1, *affine)


def test_the_reference_is_flaxs_group_norm():
    x, scale, bias = normals((2, 3, 5, 12), (12,), (12,), dtype=jnp.float32)
    layer = nnx.GroupNorm(12, 4, rngs=nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = scale, bias
    with pk.use_implementation("xla"):
        np.testing.assert_allclose(norm(4)(x, scale, bias), jax.nn.silu(layer(x)), atol=1e-5)


@pytest.mark.slow
def test_a_large_mean_and_a_constant_group():
    [x] = normals((1, 999, 8), dtype=jnp.float32)
    x = (x + 30_000).at[..., :4].set(7)
    y = pk.group_norm(x, 2, jnp.ones(8), implementation=KERNEL)
    wide = np.float64(x[..., 4:])
    np.testing.assert_allclose(y[..., 4:], (wide - wide.mean()) / wide.std(), atol=5e-3)
    assert not y[..., :4].any()


@pytest.mark.slow
def test_vmap_and_empty():
    assert_parity(jax.vmap(norm(2), (0, 0, None)), *normals((2, 1, 9, 8), (2, 8), (8,)))
    for shape in (0, 3, 4), (2, 0, 4):
        assert pk.group_norm(jnp.ones(shape), 2, jnp.ones(4), implementation=KERNEL).shape == shape


@pytest.mark.parametrize(
    ("groups", "width", "message"),
    [(3, 8, "divide the 8 channels, but is 3"), (0, 8, "divide"), (2, 4, r"scale must have shape")],
)
def test_bad_arguments(groups, width, message):
    with pytest.raises(ValueError, match=message):
        pk.group_norm(jnp.ones((1, 2, 8)), groups, jnp.ones(width))
