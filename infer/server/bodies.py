"""The fields of requests, with their types and limits. The engine checks its own options."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from infer.engine.options import MOST_LOGPROBS
from infer.server.errors import ApiError, bad

_Count = Annotated[int, Field(ge=0)]
_TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
_Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=64),
    pydantic.BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class _Part(BaseModel):
    """An object in a request. A null stands for the default, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(_Part):
    include_usage: bool = False


class NamedSchema(_Part):
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(_Part):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(_Part):
    type: Literal["function"]
    function: Function


class ToolList(_Part):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedTools(_Part):
    type: Literal["allowed_tools"]
    allowed_tools: ToolList


class Message(_Part):
    model_config = ConfigDict(extra="allow")  # The template reads the other keys.

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]


class Sampling(_Part):
    """The fields that have the names and meanings of the engine's options."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(max_length=10)], float] | None = None
    seed: int | None = None
    stop: _Stops = Field([])
    stop_token_ids: list[int] | None = Field(None, max_length=256)
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=128)


class Body(Sampling):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        except pydantic.ValidationError as error:
            raise _described(error) from None

    @property
    def sampling(self) -> dict[str, Any]:
        """The options that were given, with other servers' spellings turned into the engine's."""
        values = self.model_dump(include={*Sampling.model_fields}, exclude_none=True)
        if self.top_k == -1:
            values["top_k"] = 0
        if self.top_p == 0:
            values |= {"top_p": 1e-30}
        if self.seed is not None:
            values["seed"] %= 2**64
        return values | {"stop": tuple(filter(None, self.stop))}

    @property
    def may_need_a_grammar(self) -> bool:
        return self.response_format is not None

    @property
    def token_limit(self) -> int | None:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise bad("max_tokens", "it differs from max_completion_tokens; give one of them")
        return next(iter(limits), None)

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case ResponseFormat(type="json_object"):
                return {"type": "object"}
            case ResponseFormat(type="json_schema", json_schema=named):
                if named is None:
                    raise bad("response_format.json_schema", "it is required with this type")
                return named.definition
        return None


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: _TopCount | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=10_000)
    logprobs: bool = False
    top_logprobs: _TopCount | None = None
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(
        {}, validation_alias=pydantic.AliasChoices("chat_template_kwargs", "template_arguments")
    )
    modalities: list[Literal["text"]] = Field([])
    # Hints to OpenAI's own service, which change nothing here.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None
    verbosity: Any = None

    @property
    def may_need_a_grammar(self) -> bool:
        return super().may_need_a_grammar or bool(self.tools)


def _described(error: pydantic.ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    if not (path := first["loc"]):
        return ApiError(400, f"the body must be a JSON object: {first['msg']}")
    if first["type"] == "extra_forbidden":
        return bad(str(path[0])[:100], "this server does not support it", "unsupported_parameter")
    if path[0] in ("stop", "tool_choice", "logit_bias"):  # The rest names no field.
        path = path[:1]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return bad(field[1:], first["msg"])
