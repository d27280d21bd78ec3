"""`/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Cohere and vLLM have it."""

import base64
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field

from infer.encoder.inputs import Input, InputMaker
from infer.server.bodies import RequestBody
from infer.server.catalog import Catalog, ServedEncoder
from infer.server.errors import bad, blaming
from infer.server.reply import Json

MOST_INPUTS = 2048


def _as_list(given: Any) -> Any:
    """Wraps one text, or the ids of one."""
    is_one = isinstance(given, str) or (given and isinstance(given, list) and type(given[0]) is int)
    return [given] if is_one else given


def _text_of(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and [*document] == ["text"] else document


class EncodingBody(RequestBody):
    model_config = ConfigDict(extra="forbid")

    truncate_prompt_tokens: int | None = None  # As in vLLM, -1 is the model's limit.
    user: str | None = None


class EmbeddingsBody(EncodingBody):
    input: Annotated[list[str] | list[list[int]], BeforeValidator(_as_list)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class RerankBody(EncodingBody):
    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of)]]
    top_n: int = Field(0, ge=0)  # 0 is all of them.
    return_documents: bool = True


class Encoding(NamedTuple):
    """A request that is ready for its encoder."""

    model: ServedEncoder
    inputs: list[Input]
    reply: Callable[[np.ndarray], Json]  # It takes the runner's results.

    @property
    def tokens(self) -> int:
        return sum(len(each.ids) for each in self.inputs)


def embeddings(catalog: Catalog, body: EmbeddingsBody) -> Encoding:
    model = catalog.for_embedding(body.model)
    encoder = model.encoder
    _check_count("input", body.input)
    with blaming("dimensions"):
        encoder.check_dimensions(body.dimensions)
    with blaming("prompt_name"):
        prompt = encoder.prompt(body.prompt_name)
    maker = _maker(model, body)
    given: list[Any] = body.input
    if body.prompt_name and not isinstance(given[0], str):
        raise bad("prompt_name", "token ids are taken as they are, so no prompt can be added")
    with blaming("input"):
        is_text = isinstance(given[0], str)
        inputs = maker.texts(given, prompt) if is_text else list(map(maker.given, given))
    _check_uncut("input", inputs, body, maker)

    def written(vector: np.ndarray) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def reply(results: np.ndarray) -> Json:
        vectors = encoder.shortened(results, body.dimensions)
        data = [
            {"object": "embedding", "index": i, "embedding": written(vector)} | _mark(inputs[i])
            for i, vector in enumerate(vectors)
        ]
        return {"object": "list", "data": data, "model": model.name, "usage": _usage(inputs)}

    return Encoding(model, inputs, reply)


def rerank(catalog: Catalog, body: RerankBody) -> Encoding:
    model = catalog.for_reranking(body.model)
    _check_count("documents", body.documents)
    maker = _maker(model, body)
    with blaming("documents"):
        inputs = maker.pairs(model.encoder.default_prompt + body.query, body.documents)
    _check_uncut("documents", inputs, body, maker)

    def result(index: int, score: float) -> Json:
        document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": score} | document | _mark(inputs[index])

    def reply(scores: np.ndarray) -> Json:
        best = np.argsort(-scores[:, 0], stable=True)[: body.top_n or None]
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": model.name,
            "results": [result(index, scores.item(index)) for index in best.tolist()],
            "usage": _usage(inputs),
        }

    return Encoding(model, inputs, reply)


def _maker(model: ServedEncoder, body: EncodingBody) -> InputMaker:
    if body.truncate_prompt_tokens is None or body.truncate_prompt_tokens == -1:
        return model.encoder.inputs
    with blaming("truncate_prompt_tokens"):
        return model.encoder.inputs.limited(body.truncate_prompt_tokens)


def _check_count(field: str, items: list[Any]) -> None:
    if not 1 <= len(items) <= MOST_INPUTS:
        raise bad(field, f"it must have 1 to {MOST_INPUTS} items, not {len(items)}")


def _check_uncut(field: str, inputs: list[Input], body: EncodingBody, maker: InputMaker) -> None:
    cut = next((i for i, each in enumerate(inputs) if each.is_cut), None)
    if cut is not None and body.truncate_prompt_tokens is None:
        problem = f"item {cut} is past the model's limit of {maker.limit} tokens"
        advice = 'shorten it, or send "truncate_prompt_tokens": -1 to have it cut'
        raise bad(field, f"{problem}; {advice}", "context_length_exceeded")


def _mark(one: Input) -> Json:
    return {"truncated": True} if one.is_cut else {}


def _usage(inputs: list[Input]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(each.ids) for each in inputs))
