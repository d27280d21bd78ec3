import pytest

from infer import Request
from tests.infer.engines import small_engine
from tests.server import servers

pytestmark = pytest.mark.slow
OPTIONS = {"temperature": 1, "seed": 5}


def test_a_server_whose_model_drafts_for_itself(folder, engine):
    with servers.serving(folder, "--speculate", str(folder), "--cache_tokens", "1024") as server:
        server.wait_for("Ready")
        reply = server.client.completions.create(
            model="tiny", prompt="hello", max_tokens=60, **OPTIONS
        )
        assert server.metric("accepted_tokens") == server.metric("drafted_tokens") > 0
    [alone] = engine.generate("hello", max_new_tokens=60, top_k=3, **OPTIONS)
    assert reply.choices[0].text == alone.text


def test_a_request_under_a_schema_joins_one_that_is_drafted_for(folder, engine):
    drafting = small_engine(folder, cache_tokens=512, speculate=folder)
    options = OPTIONS | {"max_new_tokens": 60, "ignore_eos": True}
    stream = drafting.stream("hello", **options)
    while not drafting.statistics().accepted_tokens:
        next(stream)
    request = Request("a", json_schema=servers.SCHEMA, **options)
    assert drafting.generate(request)[0].token_ids == engine.generate(request)[0].token_ids
    assert stream.completion.token_ids == engine.generate("hello", **options)[0].token_ids
