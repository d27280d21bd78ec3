import jax
import numpy as np
import pytest

import pallas_kernels as pk
from benchmarks import random_llama
from infer.engine.device.programs import score
from infer.engine.device.sampling import Sampler, logprobs_of, sequence_key
from infer.engine.options import Options

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
DRAWS = 4000


@jax.jit
def draw_both_ways(words, logits):
    sampler, positions = Sampler.unpack(words), np.arange(DRAWS)
    return sampler.draw(logits, positions), sampler.draw_filtered(logits, positions)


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
        (Options(temperature=1, min_p=0.3), [0, 0.4, 0, 0.3, 0.15]),
        (Options(temperature=0.5, min_p=0.3), [0, 0.16, 0, 0.09, 0]),
    ],
)
def test_distribution(options, weights):
    words = np.tile(Sampler.pack(options, np.zeros(2, np.uint32)), (DRAWS, 1))
    plain, tokens = draw_both_ways(words, np.tile(np.log(PROBABILITIES) - 100, (DRAWS, 1)))
    assert options.filters or (plain == tokens).all()
    shares = np.bincount(tokens, minlength=5) / DRAWS
    np.testing.assert_array_equal(shares > 0, np.array(weights) > 0)
    np.testing.assert_allclose(shares, weights / np.sum(weights), atol=0.03)


@pytest.mark.parametrize("seed", [0, 7, 2**40, 2**200])
def test_keys_are_those_of_numpys_spawned_sequences(seed):
    expected = np.random.SeedSequence(seed, spawn_key=(2, 5, 0, 70_000)).generate_state(2)
    np.testing.assert_array_equal(sequence_key(seed, [5, 0, 70_000], 2), expected)


def test_the_likeliest_tokens_of_a_large_vocabulary():
    logits = np.random.default_rng(0).standard_normal((2, 5001), np.float32)
    logits[0, 130:160] += 9  # All in one block.
    found = jax.jit(logprobs_of, static_argnums=2)(logits, np.array([0, 5000]), 20)
    np.testing.assert_array_equal(found.top_ids, np.argsort(-logits)[:, :20])


def test_the_fused_loss_scores_a_prompt_as_its_logits_do():
    sizes = {"width": 64, "mlp_width": 8, "heads": 1, "kv_heads": 1, "vocabulary": 50}
    model = random_llama.build(random_llama.resized(1, family="gemma2", **sizes))
    model = jax.tree.map(lambda w: 8 * w, model)  # The logits then reach their soft cap.
    hidden = jax.random.normal(jax.random.key(0), (12, 64), "bfloat16")
    scored = jax.jit(score, static_argnums=(0, 1))
    with pk.use_implementation("xla"), pk.explain() as choices:
        fused, stored = (scored(4, likeliest, model, hidden, np.arange(12)) for likeliest in (0, 1))
    assert [each.op for each in choices].count("linear_cross_entropy") == 1
    np.testing.assert_allclose(fused.chosen, stored.chosen, atol=1e-3)
