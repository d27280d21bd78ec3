"""The fields of requests, with their types and limits. The engine checks its own options."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from infer.engine.options import MOST_LOGPROBS
from infer.server.errors import ApiError, bad, blaming
from infer.text.rules import choices_rule, json_rule, regex_rule

Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=64),
    pydantic.BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class Object(BaseModel):
    """An object in a request. A null stands for the default, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(Object):
    include_usage: bool = False


class NamedSchema(Object):
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Function(Object):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Object):
    type: Literal["function"]
    function: Function


class ToolList(Object):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedTools(Object):
    type: Literal["allowed_tools"]
    allowed_tools: ToolList


class Message(Object):
    model_config = ConfigDict(extra="allow")  # The template reads the other keys.

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]


class Sampling(Object):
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
    stop: Stops = Field([])
    stop_token_ids: list[int] | None = Field(None, max_length=256)
    ignore_eos: bool = False
    min_tokens: Count = 0
    regex: str | None = None
    choices: Choices | None = None


class RequestBody(Object):
    model: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        except pydantic.ValidationError as error:
            raise _described(error) from None

    @property
    def may_need_a_grammar(self) -> bool:
        return False


class StructuredOutputs(Object):
    """vLLM's way to ask for a constrained text."""

    model_config = ConfigDict(extra="forbid")

    definition: dict[str, Any] | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Choices | None = None


class Body(RequestBody, Sampling):
    model_config = ConfigDict(extra="forbid")

    n: int = Field(1, ge=1, le=128)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    @property
    def sampling(self) -> dict[str, Any]:
        """The options that were given, with other servers' spellings turned into the engine's."""
        names = {*Sampling.model_fields, "n"} - {"regex", "choices"}
        values = self.model_dump(include=names, exclude_none=True)
        if self.top_k == -1:
            values["top_k"] = 0
        if self.top_p == 0:
            values |= {"top_p": 1e-30}
        if self.seed is not None:
            values["seed"] %= 2**64
        return values | {"stop": tuple(filter(None, self.stop))}

    @property
    def may_need_a_grammar(self) -> bool:
        return bool(self._constraints())

    @property
    def token_limit(self) -> int | None:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise bad("max_tokens", "it differs from max_completion_tokens; give one of them")
        return next(iter(limits), None)

    @property
    def chose_its_limit(self) -> bool:
        return self.token_limit is not None

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case ResponseFormat(type="json_object"):
                return {"type": "object"}
            case ResponseFormat(type="json_schema", json_schema=named):
                if named is None:
                    raise bad("response_format.json_schema", "it is required with this type")
                return named.definition
        return self.structured_outputs.definition

    @property
    def content_field(self) -> str:
        """The field that constrains the text, to name in an error."""
        return next(iter(self._constraints()), "response_format")

    def content_rule(self) -> str:
        """Returns the body of the Lark rule that the text must fit, if there is one."""
        if len(fields := self._constraints()) > 1:
            raise bad(fields[1], f"it cannot go with {fields[0]}")
        with blaming(self.content_field):
            if (schema := self.answer_schema) is not None:
                named = self.response_format and self.response_format.json_schema
                return json_rule(schema, strict=not named or named.strict)
            if (pattern := self.regex or self.structured_outputs.regex) is not None:
                return regex_rule(pattern)
            return choices_rule(self.choices or self.structured_outputs.choice or ())

    def _constraints(self) -> list[str]:
        has_format = self.response_format and self.response_format.type != "text"
        others = self.structured_outputs.model_dump(exclude_none=True)
        given = {"response_format": has_format, "regex": self.regex, "choices": self.choices}
        named = [name for name, value in given.items() if value]
        return named + ["structured_outputs"] * len(others)


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=10_000)
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(
        {}, validation_alias=pydantic.AliasChoices("chat_template_kwargs", "template_arguments")
    )
    continue_final_message: bool = False
    add_generation_prompt: bool = True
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

    @classmethod
    def of(cls, other: Any, **fields: Any) -> Self:
        """Returns the translation of another API's body, whose model and sampling it keeps."""
        try:
            return cls.model_validate(
                other.model_dump(include={"model", *Sampling.model_fields}) | fields
            )
        except pydantic.ValidationError as error:
            raise _described(error) from None

    @property
    def may_need_a_grammar(self) -> bool:
        return super().may_need_a_grammar or bool(self.tools)


def _described(error: pydantic.ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    if not (path := first["loc"]):
        return ApiError(400, f"the body must be a JSON object: {first['msg']}")
    if first["type"] == "extra_forbidden":
        return bad(str(path[0])[:100], "this server does not support it", "unsupported_parameter")
    if path[0] in ("stop", "tool_choice", "logit_bias", "input", "system"):
        path = path[:1]  # The rest of the path names no field.
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return bad(field[1:], first["msg"])
