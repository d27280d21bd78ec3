"""What a request can ask for, and the checks on it."""

import dataclasses
import difflib
import functools
import numbers
import typing
from collections.abc import Mapping, Sequence, Sized
from typing import Annotated, Any, Literal, TypedDict, Unpack

import pydantic
from pydantic import BeforeValidator, Field

from infer.chat.messages import Messages
from infer.text.rules import choices_rule, json_rule, regex_rule

COLDEST = 1e-30  # Up to this temperature, decoding is greedy.
MOST_LOGPROBS = 20
MOST_COPIES = 4096


@dataclasses.dataclass(frozen=True)
class Options:
    """How to generate.

    Args:
      max_new_tokens: The most tokens to generate for each prompt.
      temperature: 0 always takes the likeliest token.
      top_k: Sample among this many of the likeliest tokens; 0 for all.
      top_p: Then among the fewest whose probabilities add up to this.
      seed: Makes sampling repeatable.
      stop: A string that ends the text, and is left out of it. There can be several.
      min_p: Sample only among tokens that are at least this fraction as likely as the likeliest.
      stop_token_ids: Ids that end the text, and are left out of it.
      ignore_eos: Go on after the model's EOS token.
      repetition_penalty: Divides the positive logits of tokens in the prompt or the new text, and
        multiplies the negative ones.
      presence_penalty: Is subtracted from the logit of each token that has been generated.
      frequency_penalty: Is subtracted once for each time that the token has been generated.
      logit_bias: Numbers to add to the logits of some ids.
      n: How many completions to make of each prompt.
      logprobs: Give each new token's log-probability, and those of this many of the likeliest.
      prompt_logprobs: Give the log-probability of each prompt token after the first.
      slide: Go on past the model's context, reading only the last tokens that fit.
      json_schema: Write only JSON that fits this schema. With {} it is any JSON.
      regex: Write only a text that this regular expression matches as a whole.
      choices: Write only one of these texts. Repeat the flag for each.
      min_tokens: No EOS, stop id or stop string ends the text before it has this many tokens.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | tuple[str, ...] = ()
    min_p: float = 0.0
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: bool = False
    slide: bool = False
    json_schema: Any = None
    regex: str = ""
    choices: str | tuple[str, ...] = ()
    min_tokens: int = 0

    @functools.cached_property
    def rule(self) -> str:
        """The body of the Lark rule that the text must fit, if there is one."""
        if self.json_schema is not None:
            return json_rule(self.json_schema)
        if self.regex:
            return regex_rule(self.regex)
        return choices_rule([self.choices] if isinstance(self.choices, str) else self.choices)

    @functools.cached_property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @functools.cached_property
    def biases(self) -> dict[int, float]:
        """`logit_bias`, whose keys are strings in JSON."""
        return {int(token): bias for token, bias in (self.logit_bias or {}).items()}

    @functools.cached_property
    def filters(self) -> bool:
        return self.temperature > COLDEST and (self.top_k, self.top_p, self.min_p) != (0, 1, 0)

    @functools.cached_property
    def penalizes(self) -> bool:
        penalties = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        return penalties != (1, 0, 0) or bool(self.logit_bias)

    def check(self) -> None:
        """Raises a ValueError that names the first bad option, and what it must be."""
        try:
            _VALIDATOR.validate_python(vars(self), strict=True)
        except pydantic.ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            value = getattr(self, name)
            raise ValueError(f"{name} must be {_wanted(name)}, not {value!r:.80}") from None
        if (self.json_schema is not None) + bool(self.regex) + bool(len(self.choices)) > 1:
            raise ValueError("json_schema, regex and choices exclude each other")
        if self.min_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_tokens must not exceed the limit of {self.max_new_tokens} tokens"
            )
        if self.json_schema is not None and (self.stops or len(self.stop_token_ids)):
            name = "stop" if self.stops else "stop_token_ids"
            raise ValueError(f"{name} cannot go with a JSON schema, whose text it could cut short")


def _plain(value: Any) -> Any:
    """Turns the scalars of NumPy and JAX into Python's, and any collection into a list."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        return float(value)
    is_collection = isinstance(value, Sized) and not isinstance(value, str | Mapping)
    return list(value) if is_collection else value


_PLAIN = BeforeValidator(_plain)
_LARGEST = 1e30  # Numbers up to this cannot overflow float32.
_Count = Annotated[int, Field(ge=0), _PLAIN]
_Text = Annotated[str, Field(min_length=1)]
_TokenKey = _Count | Annotated[str, Field(pattern=r"^\d+$")]
_Bias = Annotated[float, Field(le=_LARGEST), _PLAIN]
# In the types below, the last annotation completes the sentence "The option must be ...".
_WHOLE = "a whole number, 0 or more"
_Switch = Annotated[bool | Literal[0, 1], _PLAIN, "true or false"]
_Finite = Annotated[float, Field(ge=-_LARGEST, le=_LARGEST), _PLAIN, "a finite number"]


class ChatOptions(TypedDict, total=False):
    """The keywords that only chats take, which decide the prompt."""

    tools: Sequence[Mapping[str, Any]] | None
    template_arguments: Mapping[str, Any] | None
    continue_final_message: bool


CHAT_OPTIONS = tuple(ChatOptions.__annotations__)


class SingleOptions(ChatOptions, total=False):
    """The keywords of a request that has one completion. `Options` says what they mean."""

    max_new_tokens: Annotated[_Count, _WHOLE]
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False), _PLAIN, "0 or more"]
    top_k: Annotated[_Count, _WHOLE]
    top_p: Annotated[float, Field(gt=0, le=1), _PLAIN, "above 0 and at most 1"]
    seed: Annotated[_Count | None, _WHOLE]
    stop: Annotated[_Text | Sequence[_Text], _PLAIN, "strings that are not empty"]
    min_p: Annotated[float, Field(ge=0, le=1), _PLAIN, "0 to 1"]
    stop_token_ids: Annotated[Sequence[_Count], _PLAIN, "a list of token ids"]
    ignore_eos: _Switch
    repetition_penalty: Annotated[float, Field(ge=1 / _LARGEST, le=_LARGEST), _PLAIN, "above 0"]
    presence_penalty: _Finite
    frequency_penalty: _Finite
    logit_bias: Annotated[Mapping[_TokenKey, _Bias] | None, "a dict from token ids to numbers"]
    logprobs: Annotated[int | None, Field(ge=0, le=MOST_LOGPROBS), _PLAIN, f"0 to {MOST_LOGPROBS}"]
    prompt_logprobs: _Switch
    slide: _Switch
    json_schema: Annotated[Mapping[Any, Any] | str | None, "a dict, or its JSON"]
    regex: Annotated[str, "a string"]
    choices: Annotated[_Text | Sequence[_Text], _PLAIN, "strings that are not empty"]
    min_tokens: Annotated[_Count, _WHOLE]


class RequestOptions(SingleOptions, total=False):
    """The keywords of any request."""

    n: Annotated[int, Field(ge=1, le=MOST_COPIES), _PLAIN, f"1 to {MOST_COPIES}"]


_VALIDATOR = pydantic.TypeAdapter(RequestOptions)


def _wanted(name: str) -> str:
    return typing.get_type_hints(RequestOptions, include_extras=True)[name].__metadata__[-1]


class Request:
    """A prompt or a chat with options of its own, which win over those of the call."""

    def __init__(
        self, prompt: str | Sequence[int] | Messages, **options: Unpack[RequestOptions]
    ) -> None:
        self.prompt = prompt
        self.options = given(options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.prompt!r}{options})"


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the options that are None, which stands for the default, and refuses unknown ones."""
    known = RequestOptions.__annotations__
    for name in options:
        if name not in known:
            [nearest] = difflib.get_close_matches(name.lower(), known, 1, cutoff=0)
            raise TypeError(f"there is no option {name!r}; the nearest is {nearest!r}")
    return {name: value for name, value in options.items() if value is not None}
