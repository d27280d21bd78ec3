import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.support import KERNEL, assert_gradient_parity, full, normals


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("op", "shapes", "dtype"),
    [
        (pk.silu, [(3, 7, 5)], jnp.bfloat16),
        (pk.silu, [()], jnp.float32),
        (pk.gelu, [(5, 1000)], jnp.float16),
        (functools.partial(pk.gelu, approximate=False), [(2, 576)], jnp.float32),
        (pk.swiglu, [(7, 576)] * 2, jnp.bfloat16),
        (pk.swiglu, [(2, 7, 2 * 96)], jnp.bfloat16),
        (pk.geglu, [(2 * 77,)], jnp.float32),
        (jax.vmap(pk.geglu, (0, None)), [(2, 3, 50), (3, 50)], jnp.bfloat16),
        full(pk.swiglu, [(4099, 2 * 9216)], jnp.bfloat16),
    ],
)
def test_result_and_gradients(op, shapes, dtype):
    assert_gradient_parity(op, *(3 * x for x in normals(*shapes, dtype=dtype)))


@pytest.mark.parametrize("implementation", [KERNEL, "xla"])
def test_against_jax(implementation):
    gate, up = jnp.array([-30_000, -100, -1.5, 0, 0.5, 100]), jnp.arange(6.0)
    with pk.use_implementation(implementation):
        results = pk.swiglu(jnp.concatenate([gate, up])), pk.geglu(gate, up, approximate=False)
    expected = jax.nn.silu(gate) * up, jax.nn.gelu(gate, approximate=False) * up
    np.testing.assert_allclose(results, expected, 1e-5, 1e-6)


def test_empty_and_bad_arguments():
    assert pk.swiglu(jnp.zeros((0, 8)), implementation=KERNEL).shape == (0, 4)
    with pytest.raises(ValueError, match="the last axis must be two halves"):
        pk.swiglu(jnp.zeros((2, 7)))
    with pytest.raises(ValueError, match=r"up must have shape \(2, 7\)"):
        pk.geglu(jnp.zeros((2, 7)), jnp.zeros(7))
