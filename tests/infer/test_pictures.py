"""Pictures in chats, on tiny checkpoints of each family with a vision tower."""

import functools

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.infer.engines import exact_arithmetic, small_engine  # noqa: F401
from tests.picture_chats import TOWERS, chat

FAMILIES = sorted(folder.name for folder in TOWERS.iterdir())
LETTERS = 29


@functools.cache
def engine_of(name):
    return small_engine(TOWERS / name, cache_tokens=1024)


def only_letters(engine):
    return {"logit_bias": dict.fromkeys(range(LETTERS, engine.tokenizer.size), -100)}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_and_log_probabilities_are_transformers(name):
    expected = load_file(TOWERS / name / "expected.safetensors")
    engine = engine_of(name)
    assert engine.tokenize(chat()) == expected["prompt"].tolist()
    options = {"max_new_tokens": 12, "logprobs": 0, **only_letters(engine)}
    scored = engine.chat(chat(), prompt_logprobs=True, **options)
    np.testing.assert_allclose(scored.prompt_logprobs, expected["prompt_logprobs"], atol=2e-4)
    for result in scored, engine.chat(chat(), **options):  # The second reuses the prefix.
        assert result.token_ids == expected["tokens"].tolist()
        np.testing.assert_allclose(result.logprobs, expected["logprobs"], atol=2e-4)
