"""Tiny engines in float32, and the plain model's answers to compare them with."""

import functools

import jax
import numpy as np
import pytest

import models
from infer import Engine
from infer.engine.device import capacity
from tests.checkpoints import edit_json, with_chat
from tests.support import precise_xla

CONTEXT, LETTERS = 256, 28  # The model has 48 embeddings, but its tokenizer only these.
# Like a GPU's buckets, with bursts, but few and small.
BUCKETS = capacity.Buckets((4,), (32,), (2,), 3)


@pytest.fixture(scope="module", autouse=True)
def exact_arithmetic():
    with precise_xla():
        yield


def long_checkpoint(parent):
    folder = with_chat("llama3", parent)
    changes = {"max_position_embeddings": CONTEXT, "eos_token_id": None}
    edit_json(folder / "config.json", lambda config: config.update(changes))
    return folder


def small_engine(folder, dtype="float32", **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capacity, "buckets", lambda *_: BUCKETS)
        return Engine.load(folder, dtype, **options)


@functools.cache
def _forward(folder):
    model = models.load(folder, "float32")
    return functools.partial(jax.jit(type(model).__call__), model), model.context


def logits_of(folder, tokens):
    """From the model without a cache. Padding on the right changes nothing before it."""
    forward, context = _forward(folder)
    with precise_xla():
        return np.array(forward(np.pad(tokens, (0, context - len(tokens)))[None]))[0, : len(tokens)]


def assert_greedy(folder, prompt, result, margin=1e-4):
    logits = logits_of(folder, [*prompt, *result.token_ids[:-1]])[len(prompt) - 1 :, :LETTERS]
    chosen = logits[np.arange(len(logits)), result.token_ids]
    np.testing.assert_allclose(chosen, logits.max(axis=1), atol=margin)


def assert_same(ours, theirs):
    """Compares lists of completions with their log-probabilities, which `==` leaves out."""
    assert ours == theirs
    for a, b in zip(ours, theirs, strict=True):
        assert a.logprobs == pytest.approx(b.logprobs, abs=1e-4)
        assert a.prompt_logprobs == pytest.approx(b.prompt_logprobs, abs=1e-4)
        tops = b.top_logprobs and [pytest.approx(top, abs=1e-4) for top in b.top_logprobs]
        assert a.top_logprobs == tops


def counts(engine):
    statistics = engine.statistics()
    return np.array([statistics.accepted_tokens, statistics.drafted_tokens])


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(27, size=count).tolist()
