import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_kernels as pk
from tests.support import KERNEL, assert_gradient_parity, full, full_size, normals

SHAPES = pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((37, 10), jnp.float32),
        ((2, 3, 1000), jnp.bfloat16),
        ((2, 1), jnp.bfloat16),
        ((4096,), jnp.float16),
        ((2, 50_257), jnp.bfloat16),
        ((8, 8_201), jnp.bfloat16),
        ((4, 8_203), jnp.float32),
        ((13, 20_000), jnp.bfloat16),
        full((1024, 50_257), jnp.bfloat16),
        full((4099, 128_256), jnp.bfloat16),
    ],
    ids=str,
)


@pytest.mark.sample(2)
@SHAPES
@pytest.mark.parametrize("op", [pk.softmax, pk.log_softmax])
def test_softmaxes(op, shape, dtype):
    assert_gradient_parity(op, 3 * normals(shape, dtype=dtype)[0])


@pytest.mark.sample(1)
@SHAPES
def test_cross_entropy(shape, dtype):
    labels = np.random.default_rng(0).integers(shape[-1], size=shape[:-1])
    labels.flat[1::3] = -100
    [logits] = normals(shape, dtype=dtype)
    assert_gradient_parity(lambda logits: pk.cross_entropy(logits, labels), 3 * logits)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [KERNEL, "xla"])
def test_masked_and_huge_values(implementation):
    [x] = normals((2, 20_000), dtype=jnp.float32)
    x, labels = x.at[0, :9000].set(-jnp.inf).at[1].add(30_000), jnp.array([9000, 5])
    with pk.use_implementation(implementation):
        p, loss = pk.softmax(x), jax.value_and_grad(pk.cross_entropy)(x, labels)
    np.testing.assert_allclose(p, jax.nn.softmax(x), 1e-4)
    expected = jax.value_and_grad(lambda x: -jax.nn.log_softmax(x)[jnp.arange(2), labels].mean())(x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4), loss, expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize("implementation", [KERNEL, "xla"])
def test_labels(implementation):
    [x] = normals((3, 10), dtype=jnp.float32)
    with pk.use_implementation(implementation):
        some, none, wrong = (pk.cross_entropy(x, y) for y in ([1, -100, 9], [-100] * 3, [1, 2, 10]))
    each = optax.softmax_cross_entropy_with_integer_labels(x[::2], jnp.array([1, 9]))
    np.testing.assert_allclose([some, none, wrong], [each.mean(), 0, np.nan], 1e-5)


def test_vmap_and_empty():
    assert_gradient_parity(jax.vmap(pk.softmax), *normals((2, 3, 77)))
    assert pk.softmax(jnp.zeros((0, 5)), implementation=KERNEL).shape == (0, 5)
    assert pk.cross_entropy(jnp.zeros((0, 5)), jnp.zeros(0, int), implementation=KERNEL) == 0


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 8])
def test_vmap_of_long_rows_that_start_anywhere(rows):
    assert_gradient_parity(jax.vmap(pk.softmax), *normals((2, rows, 8_201)))


@full_size
def test_more_than_two_to_the_31_values():
    [row] = normals((50_257,))
    last = jax.jit(lambda row: pk.log_softmax(jnp.tile(row, (48 * 1024, 1)))[-1])(row)
    np.testing.assert_allclose(np.float32(last), jax.nn.log_softmax(np.float32(row)), 1e-2)
