"""Real checkpoints against `transformers`' greedy tokens in float32. These download 3.5 GB."""

import json

import jax
import numpy as np
import pytest

import models
from infer import Engine
from tests.checkpoints import FIXTURES
from tests.hub import SMOLLM2, first_served
from tests.support import precise_xla

NOISE = 0.001  # Where the best two logits are closer than this, either token may come first.

pytestmark = pytest.mark.hub


@pytest.fixture(params=["gpt2", "smollm2-135m-instruct"])
def golden(request):
    values = json.loads((FIXTURES / "golden" / f"{request.param}.json").read_text("utf-8"))
    if values["model"] in SMOLLM2:
        first_served(values["model"])
    with precise_xla():
        yield values


def assert_golden(result, case):
    close_calls = [i for i, margin in enumerate(case["margins"]) if margin < NOISE]
    certain = min([*close_calls, case["first_eos_index"] or len(case["new_ids"])])
    assert result.token_ids[:certain] == case["new_ids"][:certain], case["name"]
    if certain == len(case["new_ids"]):
        assert (result.text, result.finish_reason) == (case["new_text"], "length")


@pytest.mark.rotated
def test_generation(golden):
    engine, cases = Engine.load(golden["model"], "float32"), golden["cases"]
    results = engine.generate([case["prompt"] for case in cases], max_new_tokens=24)
    for result, case in zip(results, cases, strict=True):
        assert_golden(result, case)
        if "messages" in case:
            assert_golden(engine.chat(case["messages"], max_new_tokens=24), case)
        if case["name"] in ("emoji", "non_latin"):
            stream = engine.stream(case["prompt"], max_new_tokens=24)
            pieces = list(stream)
            assert "".join(pieces) == stream.completion.text
            assert "\ufffd" not in "".join(pieces[:-1])
            assert_golden(stream.completion, case)


def test_logits(golden):
    case = golden["cases"][0]
    logits = models.load(golden["model"], "float32")([case["prompt_ids"]])[0, -1]
    np.testing.assert_allclose(np.array(logits)[case["top5_ids"]], case["top5_logits"], atol=2e-3)


@pytest.mark.rotated
def test_a_model_with_experts():
    golden = json.loads((FIXTURES / "golden" / "granite-3.1-1b-a400m-instruct.json").read_bytes())
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)  # Without them it takes minutes.
    try:
        with precise_xla():
            engine, cases = Engine.load(golden["model"], "float32"), golden["cases"]
            results = engine.generate([case["prompt"] for case in cases], max_new_tokens=24)
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
    for result, case in zip(results, cases, strict=True):
        assert_golden(result, case)
