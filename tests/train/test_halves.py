import jax.numpy as jnp
import numpy as np

from train.trainer.split_weights import joined, split

EDGES = [0, 0x7FFF, 0x8000, 0x3F80_8000, 0x7F7F_FFFF, 0x7F80_0000, 0x7FFF_FFFF, 0xFFFF_FFFF]


def test_every_bit_comes_back():
    bits = np.append(np.random.default_rng(0).integers(2**32, size=10_000), EDGES).astype(np.uint32)
    halves = split(jnp.asarray(bits.view(np.float32)))
    np.testing.assert_array_equal(np.asarray(joined(halves)).view(np.uint32), bits)


def test_the_first_half_is_the_nearest_bfloat16():
    weights = jnp.asarray(np.random.default_rng(0).standard_normal(10_000, np.float32))
    errors = (
        abs(x.astype(jnp.float32) - weights)
        for x in (split(weights).rounded, weights.astype(jnp.bfloat16))
    )
    np.testing.assert_array_equal(*errors)
