import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.sampling import kernel, reference
from tests.support import KERNEL, TARGET, full, normals


def keys(count):
    return jax.random.split(jax.random.key(1), count)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 4500), (5, 1100), full((1, 128256)), full((64, 50257))], ids=str
)
def test_the_cutoff_is_that_of_a_sort(shape):
    """Whole weights add up exactly, in any order."""
    random = np.random.default_rng(0)
    order = random.integers(2**30, size=shape, dtype=np.int32)
    weights = random.integers(1, 9, shape).astype(np.float32)
    needed = np.float32(np.ceil(weights.sum(axis=1) * random.random(shape[0])))
    ranks = order.argsort(axis=1)
    short = (np.take_along_axis(weights, ranks, 1).cumsum(axis=1) < needed[:, None]).sum(axis=1)
    expected = np.sort(order)[np.arange(shape[0]), short]
    np.testing.assert_array_equal(kernel.cutoff(order, weights, needed, TARGET), expected)
    np.testing.assert_array_equal(reference.cutoff(order, weights, needed), expected)


@pytest.mark.slow
def test_the_kernel_draws_the_same_tokens():
    [logits] = normals((2, 300))
    logits = logits.at[:, ::2].set(-jnp.inf)
    ours, plain = (
        pk.sample(logits, keys(2), 0.8, 40, 0.7, implementation=each) for each in (KERNEL, "xla")
    )
    np.testing.assert_array_equal(ours, plain)
    assert (ours % 2 == 1).all()


@pytest.mark.slow
def test_each_row_has_its_own_settings():
    [logits], draws = normals((3, 300)), keys(3)
    rows = [(0.5, 300, 1.0, 0.0), (2.0, 5, 1.0, 0.0), (9.0, 300, 0.1, 0.9)]
    *settings, min_p = np.float32(rows).T
    together = pk.sample(logits, draws, *settings, min_p=min_p, implementation=KERNEL)
    for i, (*own, min_p) in enumerate(rows):
        alone = pk.sample(logits[i, None], draws[i, None], *own, min_p=min_p, implementation="xla")
        assert together[i] == alone


@pytest.mark.parametrize("top_p", [None, 0.6])
def test_tokens_in_different_blocks_get_their_probabilities(top_p):
    tokens, shares = [3, 5, 100, 128, 300, 699], np.array([0.1, 0.2, 0.15, 0.3, 0.05, 0.2])
    logits = np.full((6000, 700), -np.inf, np.float32)
    logits[:, tokens] = 2 * np.log(shares) + 50
    drawn = jax.jit(pk.sample)(logits, keys(6000), 2.0, None, top_p)
    shares *= shares >= (0.2 if top_p else 0)
    counts = np.bincount(drawn, minlength=700)[tokens]
    assert counts[shares > 0].sum() == 6000
    np.testing.assert_allclose(counts / 6000, shares / shares.sum(), atol=0.02)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 0}, {"top_p": 0}], ids=str)
def test_the_likeliest_token_is_always_kept(options):
    [logits] = normals((50, 20), dtype=jnp.float32)
    tokens = pk.sample(logits, keys(50), **options, implementation="xla")
    np.testing.assert_array_equal(tokens, logits.argmax(axis=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (jnp.ones(4), keys(4)), r"logits must be \[batch"),
        (lambda: (jnp.ones((2, 4)), keys(1)), r"keys must have shape \(2,\)"),
        (lambda: (jnp.ones((2, 4)), jax.random.PRNGKey(0)), "keys must come from"),
        (lambda: (jnp.ones((2, 4)), keys(2), [1, 1, 1]), r"temperature must have shape \(\)"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.sample(*arguments())
