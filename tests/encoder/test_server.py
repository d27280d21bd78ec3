"""`/v1/embeddings` and `/v1/rerank`, through the clients that people use."""

import asyncio
import contextlib
import json
import signal
import threading
import types

import jax
import numpy as np
import openai
import pytest
import safetensors.numpy
from starlette.testclient import TestClient

from infer import Encoder, serve
from infer.encoder.inputs import Input
from infer.server.access import Access
from infer.server.app import make_app
from infer.server.batcher import Batcher
from infer.server.catalog import Catalog, ServedEncoder
from infer.server.service import Service
from tests.encoder.conftest import single_shape
from tests.encoder.texts import FOLDER, PAIRS, TEXTS
from tests.server import servers

EXPECTED = safetensors.numpy.load_file(FOLDER / "expected.safetensors")
SHORT = [0, 1, 3, 4, 5, 6]  # The texts that are within the limit.
RERANKER = str(FOLDER / "bert-reranker")


def assert_close(a, b):
    np.testing.assert_allclose(a, b, atol=1e-4)


@contextlib.contextmanager
def through_xla():
    """Runs the batcher's thread through XLA in true float32, for which a GPU would use TF32."""
    with serve.implementation("xla"), jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="module")
def http(shared_encoder):
    """A client of the app in this process, which has an embedding model and a reranker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("infer.encoder.packing.shapes_for", single_shape)
        encoders = {"vectors": shared_encoder, "scores": Encoder.load(RERANKER, "float32")}
    catalog = Catalog(None, tuple(ServedEncoder(*each, through_xla) for each in encoders.items()))
    service = Service(16)
    ready = threading.Event()
    threading.Thread(target=service.drive, args=(catalog, ready.set)).start()
    ready.wait()
    with TestClient(with_lifespan(make_app(service, Access(), 1)), "http://127.0.0.1") as client:
        yield client
    service.close()


def with_lifespan(app):
    """The test client keeps one event loop only for an app that answers these events."""

    async def wrapped(scope, receive, send):
        if scope["type"] != "lifespan":
            return await app(scope, receive, send)
        for _ in "startup", "shutdown":
            await send({"type": (await receive())["type"] + ".complete"})

    return wrapped


def embedded(http, **body):
    reply = http.post("/v1/embeddings", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def vectors(reply):
    return [each["embedding"] for each in reply["data"]]


def test_texts_ids_prompts_and_dimensions(http, shared_encoder):
    texts = [TEXTS[i] for i in SHORT]
    ids = [shared_encoder.inputs.tokenizer.backend.encode(text).ids for text in texts]
    expected = EXPECTED["xlm-roberta"][SHORT]
    for given in texts, ids:
        reply = embedded(http, input=given)
        assert_close(vectors(reply), expected)
        assert reply["usage"]["total_tokens"] == sum(map(len, ids))
        assert_close(vectors(embedded(http, input=given[0], model="vectors")), expected[:1])
    short = EXPECTED["xlm-roberta, query"][:1, :4]
    reply = embedded(http, input=texts[0], prompt_name="query", dimensions=4)
    assert_close(vectors(reply), short / np.linalg.norm(short))


def test_a_long_text_is_cut_only_on_request_and_is_marked(http):
    error = http.post("/v1/embeddings", json={"input": TEXTS}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("input: item 2 is past the model's limit of 48 tokens")
    reply = embedded(http, input=TEXTS, truncate_prompt_tokens=-1)
    assert_close(vectors(reply), EXPECTED["xlm-roberta"])
    assert [each["index"] for each in reply["data"] if each.get("truncated")] == [2, 7]
    assert embedded(http, input=TEXTS[0], truncate_prompt_tokens=5)["usage"]["total_tokens"] == 5


def test_rerank_sorts_and_keeps_the_best(http):
    query = PAIRS[0][0]
    expected = EXPECTED["bert-reranker"][: len(TEXTS)]
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    body = {"query": query, "documents": documents, "truncate_prompt_tokens": -1}
    results = http.post("/v1/rerank", json=body).json()["results"]
    scores = [each["relevance_score"] for each in results]
    assert scores == sorted(scores, reverse=True)
    assert_close(scores, expected[[each["index"] for each in results]])
    assert all(each["document"]["text"] == TEXTS[each["index"]] for each in results)
    assert {each["index"] for each in results if each.get("truncated")} == {2, 7}
    best = http.post("/v2/rerank", json=body | {"top_n": 2, "return_documents": False}).json()
    assert best["results"] == [{k: x[k] for k in x.keys() - {"document"}} for x in results[:2]]


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("embeddings", {"input": []}, 400, "input: it must have 1 to 2048 items, not 0"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "not 2049"),
        ("embeddings", {"input": ["a", 1]}, 400, "input: "),
        ("embeddings", {"input": [[]]}, 400, "token ids must be one or more of 0 to"),
        ("embeddings", {"input": [0, 10**30, 2]}, 400, "token ids must be one or more of 0 to"),
        ("embeddings", {"input": [7, 8]}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [0, 2], "prompt_name": "query"}, 400, "prompt_name: token ids"),
        ("embeddings", {"input": "\ud800"}, 400, "must be a JSON object"),
        ("embeddings", {"input": "a", "dimensions": 0}, 400, "dimensions must be 1 to 32"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, 400, "must be 3 to 48"),
        ("embeddings", {"input": "a", "task": "b"}, 400, "task: this server does not support it"),
        ("embeddings", {"input": "a", "model": "scores"}, 400, "'vectors' does"),
        ("embeddings", {"input": "a", "model": "other"}, 404, "has 'vectors', 'scores'"),
        ("rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "documents[0]: "),
        ("rerank", {"query": "a", "documents": ["a", TEXTS[2]]}, 400, "item 1 is past"),
        ("completions", {"prompt": "a"}, 400, "has no model that can generate text"),
    ],
)
def test_bad_requests(route, body, status, words, http):
    reply = http.post(f"/v1/{route}", content=json.dumps(body))
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)


def batched(scenario):
    """Runs it with a batcher whose model repeats an input's id, and returns the rounds' ids."""
    rounds = []

    def launch(inputs):
        rounds.append(ids := [each.ids[0] for each in inputs])
        if -1 in ids:
            raise FloatingPointError
        return lambda: np.array(ids)[:, None]

    async def run():
        batcher = Batcher(types.SimpleNamespace(launch=launch, batch_tokens=2), through_xla)
        await scenario(lambda *ids: batcher.submit([Input([each]) for each in ids]))

    asyncio.run(run())
    return rounds


def test_requests_share_each_round():
    async def scenario(submit):
        large, small = await asyncio.gather(submit(*range(7)), submit(9))
        assert (large.ravel().tolist(), small.ravel().tolist()) == ([*range(7)], [9])

    assert batched(scenario) == [[0, 1, 9], [2, 3, 4, 5], [6]]


def test_a_request_fails_alone_and_a_cancelled_one_stops():
    async def scenario(submit):
        left = submit(1, 2, 3, 4, 5, 6)
        failed, good = await asyncio.gather(submit(-1), submit(7), return_exceptions=True)
        left.cancel()
        assert (type(failed), good.item()) == (FloatingPointError, 7)
        assert (await submit(8)).item() == 8

    assert not [ids for ids in batched(scenario) if 6 in ids]


@pytest.mark.slow
@pytest.mark.rotated
def test_an_encoder_alone_with_the_openai_sdk_and_langchain(tmp_path):
    from langchain_openai import OpenAIEmbeddings

    texts = [TEXTS[i] for i in SHORT]
    with servers.serving(FOLDER / "xlm-roberta", cache=tmp_path) as server:
        server.wait_for("Ready")
        reply = server.client.embeddings.create(model="tiny", input=texts)  # It asks for base64.
        assert_close([each.embedding for each in reply.data], EXPECTED["xlm-roberta"][SHORT])
        assert server.metric("encoder_tokens_total") == reply.usage.prompt_tokens
        options = {"base_url": f"{server.url}/v1", "api_key": servers.KEY}
        chain = OpenAIEmbeddings(model="tiny", check_embedding_ctx_length=False, **options)
        assert_close(chain.embed_documents(texts), EXPECTED["xlm-roberta"][SHORT])
        assert server.send("/v1/embeddings", {"input": "a"}, key="")[0] == 401
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0


@pytest.mark.slow
@pytest.mark.rotated
def test_encoders_beside_a_chat_model(tmp_path):
    embedder = str(FOLDER / "qwen3")
    flags = "--embedding_model", embedder, "--embedding_model", RERANKER
    with servers.serving(servers.checkpoint(tmp_path), *flags) as server:
        server.wait_for("Ready")
        client = server.client
        assert [each.id for each in client.models.list()] == ["tiny", embedder, RERANKER]
        endless = {"max_tokens": 4000, "stream": True, "extra_body": {"ignore_eos": True}}
        with client.completions.create(model="tiny", prompt="a", **endless) as stream:
            next(stream)
            [only] = client.embeddings.create(model=embedder, input=TEXTS[0]).data
            _, text = server.send("/v1/rerank", {"query": PAIRS[0][0], "documents": TEXTS[:1]})
        assert_close(only.embedding, EXPECTED["qwen3"][0])
        [result] = json.loads(text)["results"]
        assert_close(result["relevance_score"], EXPECTED["bert-reranker"][0])
        with pytest.raises(openai.BadRequestError, match="does not generate text; 'tiny' does"):
            client.chat.completions.create(model=embedder, messages=servers.HELLO)


def test_an_encoder_takes_no_flag_of_the_engine():
    command = serve.Command(model=RERANKER, quantize="int8")
    with pytest.raises(ValueError, match="is an encoder, which takes no --quantize"):
        serve._load(command)
