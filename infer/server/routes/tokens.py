"""`/tokenize` and `/detokenize`, as vLLM has them."""

from pydantic import ConfigDict, Field

from infer.server.bodies import ChatBody, Message, RequestBody
from infer.server.errors import bad, blaming
from infer.server.reply import Json
from infer.server.routes.answers import chat_of, toolbox_of
from infer.server.served import Served


class TokenizeBody(ChatBody):
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=10_000)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(RequestBody):
    model_config = ConfigDict(extra="forbid")

    tokens: list[int]


def tokenize(served: Served, body: TokenizeBody) -> Json:
    engine = served.engine
    if (body.prompt is None) == (not body.messages):
        raise bad("prompt", "give either a prompt or messages")
    if body.prompt is not None:
        with blaming("prompt"):
            ids = engine.tokenize(body.prompt, body.add_special_tokens is not False)
    else:
        ids = engine.tokenizer.opening * bool(body.add_special_tokens) + chat_ids(served, body)
    names = list(map(engine.tokenizer.backend.id_to_token, ids)) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": engine.context, "tokens": ids, "token_strs": names}


def chat_ids(served: Served, body: ChatBody) -> list[int]:
    """Returns the ids of the prompt that this request would have."""
    messages, options = chat_of(body, toolbox_of(body))
    with blaming("messages"):
        return served.engine.tokenize(messages, **options)


def detokenize(served: Served, body: DetokenizeBody) -> Json:
    with blaming("tokens"):
        return {"prompt": served.engine.detokenize(body.tokens)}
