"""`json_schema=` in the engine."""

import json
import math
from unittest.mock import Mock

import jsonschema
import pytest
import tokenizers

import models
import pallas_kernels as pk
from infer import Engine, Request, generate
from infer.engine.grammar import Grammars
from infer.text.tokenizer import Tokenizer
from tests import tokenizer_cases
from tests.infer.engines import ids
from tests.server.servers import HELLO, SCHEMA


def holding(schema):
    properties = {"properties": {"a": schema}, "required": ["a"], "additionalProperties": False}
    return {"type": "object", **properties}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "exclusiveMinimum": 2**60 + 1, "maximum": 2**60 + 5000},
        {"enum": [2**53, 1 / 3, 1.5e-20]},
        holding({"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    ],
    ids=str,
)
def test_large_numbers_and_recursion_that_can_end(schema, engine):
    for result in engine.generate("a", json_schema=schema, temperature=1, seed=0, n=4):
        jsonschema.validate(json.loads(result.text), schema)


def test_a_dead_end_that_no_check_foresees_is_an_error(engine):
    with pytest.raises(ValueError, match="cannot go on under its schema"):
        [states] = engine.prepare(["a"], grammar='start: "a" endless\nendless: endless "b"')
        list(engine.completions(states))


def test_constrained_and_free_requests_share_steps_and_survive_eviction(engine):
    options = {"temperature": 1, "max_new_tokens": 90, "logprobs": 0, "ignore_eos": True}
    schemas = [SCHEMA, None, {"enum": ["é🙂", 7]}, json.dumps(SCHEMA), None, SCHEMA]
    requests = [Request(ids(120, i), json_schema=s, seed=i) for i, s in enumerate(schemas)]
    together = engine.generate(requests, **options)  # They need twice the cache.
    assert together == [engine.generate(request, **options)[0] for request in requests]
    for result, schema in zip(together, schemas, strict=True):
        assert result.finish_reason == ("eos" if schema else "length")
        if schema:
            jsonschema.validate(
                json.loads(result.text), SCHEMA if isinstance(schema, str) else schema
            )
            assert max(result.logprobs) < -3  # They are the model's own, not those after the mask.


def test_a_schema_survives_an_interrupted_step(engine, monkeypatch):
    options = {"json_schema": SCHEMA, "temperature": 1, "seed": 0}
    [expected], stream = engine.generate("a", **options), engine.stream("a", **options)
    for _ in range(3):
        next(stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._loop.runner, "launch", Mock(side_effect=KeyboardInterrupt))
        list(stream)
    assert stream.completion == expected


def test_the_schema_wins_over_a_bias_and_ends_at_the_limit(engine):
    banned = dict.fromkeys(range(engine.tokenizer.size), -math.inf)
    assert engine.chat(HELLO, json_schema={"const": [1]}, logit_bias=banned).text == "[1]"
    stream = engine.stream("a", json_schema=SCHEMA, max_new_tokens=3)
    assert '{"city"'.startswith("".join(stream).replace(" ", ""))
    assert stream.completion.finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "Unimplemented"),
        ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
        ({"json_schema": {"enum": list(range(20_000))}}, "the limit is 65536"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"enum": [1234567890123456789]}}, "cannot be written exactly"),
        ({"json_schema": {"items": {"const": {"a": [1e-30]}}}}, "cannot be written exactly"),
        ({"json_schema": {"exclusiveMinimum": 0, "maximum": 1e-20}}, "cannot be enforced"),
        ({"json_schema": {"properties": {"a": {"$ref": "#/properties/a"}}}}, "no finite JSON"),
        ({"json_schema": holding({"anyOf": [{"$ref": "#"}]})}, "no finite JSON"),
        ({"json_schema": []}, "json_schema must be a dict"),
        ({"json_schema": {}, "stop": "}"}, "stop cannot go with"),
    ],
)
def test_refusals(options, message, engine):
    with pytest.raises(ValueError, match=message):
        engine.generate("a", **options)


def test_a_long_chain_of_references_does_not_overflow_the_stack(engine):
    chain = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1500)} | {"1500": {}}
    schema = {"$defs": chain, "$ref": "#/$defs/0"}
    assert engine.generate("a", json_schema=schema, max_new_tokens=1)[0].token_ids


@pytest.mark.slow
def test_a_dead_end_fails_only_its_own_request(folder):
    model = models.load(folder, "float32")
    letters = Engine(model, Tokenizer.of_characters('"abc'), cache_tokens=256)  # It has no EOS.
    with pk.use_implementation("xla"):
        other = letters.stream("a", json_schema={"const": "cab"})
        with pytest.raises(ValueError, match="cannot go on under its schema"):
            letters.generate("a", json_schema={"const": "az"})
        assert other.completion.text == '"cab"'
        with pytest.raises(ValueError, match="no token of this model fits"):
            letters.generate("a", json_schema={"type": "object"})


@pytest.mark.parametrize("layout", ["byte-level", "metaspace", "prepend"])
def test_the_bytes_of_tokens_spell_their_text(layout):
    path = tokenizer_cases.FOLDER / f"{layout}.json"
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_file(str(path)))
    tokens = tokenizer.backend.encode('"the é 東京 🙂"', add_special_tokens=False).ids
    spelled = b"".join(tokenizer.token_bytes[token] for token in tokens)
    assert spelled.decode().lstrip() == '"the é 東京 🙂"'
    constraint = Grammars(tokenizer, tokenizer.size).start('start: " "? %json {"type": "string"}')
    for token in tokens:
        assert not constraint.is_complete and constraint.error is None
        constraint.take(token)
    assert constraint.is_complete


@pytest.mark.slow
def test_the_command_takes_a_schema(folder, capsys):
    generate.main(["--model", str(folder), "--prompt", "a", "--json_schema", json.dumps(SCHEMA)])
    jsonschema.validate(json.loads(capsys.readouterr().out), SCHEMA)
