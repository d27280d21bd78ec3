"""A Qwen3.5 that drafts with its own head is served with its family's chat format."""

import json
import shutil

import jsonschema
import numpy as np
import pytest

from tests.chat.templates import TEMPLATES
from tests.checkpoints import edit_json, with_drafting_head
from tests.infer.engines import exact_arithmetic, small_engine  # noqa: F401
from tests.models.test_checkpoints import edit_tensors
from tests.server import servers

pytestmark = [pytest.mark.slow, pytest.mark.rotated]


def checkpoint(parent):
    folder = servers.checkpoint(parent, TEMPLATES["xml"])
    hybrid = with_drafting_head("qwen3.5", parent)
    for name in "config.json", "model.safetensors":
        shutil.copy(hybrid / name, folder)

    def widened(tensors):
        tables = "model.embed_tokens.weight", "lm_head.weight"
        return tensors | {name: np.tile(tensors[name], (8, 1)) for name in tables}

    edit_tensors(folder, widened)
    changes = {"vocab_size": 384, "max_position_embeddings": servers.CONTEXT}
    edit_json(folder / "config.json", lambda config: config.update(changes))
    return folder


def test_it_thinks_calls_a_tool_and_reuses_the_turn_before(tmp_path):
    folder = checkpoint(tmp_path)
    plain = small_engine(folder)
    extra = servers.thinking_briefly(plain)
    extra["logit_bias"] = servers.favouring(plain, end_think=4, eos=3)
    with servers.serving(folder, "--speculate", "mtp", "--cache_tokens", "4096") as server:
        server.wait_for("Ready")
        create = server.client.chat.completions.create
        options = {"model": "tiny", "tools": servers.TOOLS[:1], "max_tokens": 400}
        [choice] = create(
            messages=servers.HELLO, tool_choice="required", extra_body=extra, **options
        ).choices
        call = choice.message.tool_calls[0]
        assert choice.message.reasoning_content and call.function.name == "weather"
        jsonschema.validate(json.loads(call.function.arguments), servers.SCHEMA)

        result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
        messages = [*servers.HELLO, choice.message.to_dict(), result]
        after = create(messages=messages, seed=0, **options | {"max_tokens": 40})
        assert after.usage.prompt_tokens_details.cached_tokens > 0
        assert server.metric("accepted_tokens") > 0
    alone = plain.chat(
        messages, tools=servers.TOOLS[:1], seed=0, temperature=0.5, top_k=3, max_new_tokens=40
    )
    assert after.choices[0].message.reasoning_content == alone.message["reasoning_content"]
