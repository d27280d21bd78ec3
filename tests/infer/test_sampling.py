import jax
import numpy as np
import pytest

from infer.engine.sampling import Options, Sampler

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
DRAWS = 4000


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        (Options(temperature=0), [0, 1, 0, 0, 0]),
        (Options(temperature=1e-20), [0, 1, 0, 0, 0]),
        (Options(temperature=1), PROBABILITIES),
        (Options(temperature=0.5, top_k=10**12), PROBABILITIES**2),
        (Options(temperature=1, top_k=3), [0, 0.4, 0, 0.3, 0.15]),
        (Options(temperature=1e9, top_k=2), [0, 1, 0, 1, 0]),
        (Options(temperature=1, top_p=0.69), [0, 0.4, 0, 0.3, 0]),
        (Options(temperature=1, top_p=0.71), [0, 0.4, 0, 0.3, 0.15]),
        (Options(temperature=1, top_p=1e-60), [0, 1, 0, 0, 0]),
        (Options(temperature=1, top_k=3, top_p=0.8), [0, 0.4, 0, 0.3, 0]),
    ],
)
def test_distribution(options, weights):
    sampler = Sampler.of(options, np.zeros((DRAWS, 2), np.uint32))
    logits = np.tile(np.log(PROBABILITIES) - 100, (DRAWS, 1))
    tokens = jax.jit(Sampler.__call__)(sampler, logits, np.arange(DRAWS))
    shares = np.bincount(tokens, minlength=5) / DRAWS
    np.testing.assert_array_equal(shares > 0, np.array(weights) > 0)
    np.testing.assert_allclose(shares, weights / np.sum(weights), atol=0.03)
