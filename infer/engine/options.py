"""What a request can ask for, and the checks on it."""

import dataclasses
import difflib
import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

COLDEST = 1e-30  # Up to this temperature, decoding is greedy.
MOST_LOGPROBS = 20
MOST_COPIES = 4096
CHAT_OPTIONS = "tools", "template_arguments"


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
        for name, (allowed, wanted) in _RULES.items():
            if not allowed(value := getattr(self, name)):
                raise ValueError(f"{name} must be {wanted}, not {value!r:.80}")
        if self.json_schema is not None and (self.stops or len(self.stop_token_ids)):
            name = "stop" if self.stops else "stop_token_ids"
            raise ValueError(f"{name} cannot go with a JSON schema, whose text it could cut short")


class Request:
    """A prompt or a chat with options of its own, which win over those of the call."""

    def __init__(self, prompt: Any, **options: Any) -> None:
        self.prompt, self.options = prompt, given(options)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.prompt!r}{options})"


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the options that are None, which stands for the default, and refuses unknown ones."""
    known = [*_RULES, *CHAT_OPTIONS]
    for name in options:
        if name not in known:
            [nearest] = difflib.get_close_matches(name.lower(), known, 1, cutoff=0)
            raise TypeError(f"there is no option {name!r}; the nearest is {nearest!r}")
    return {name: value for name, value in options.items() if value is not None}


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 0


def _within(value: Any, low: float = -1e30, high: float = 1e30) -> bool:
    """Takes NumPy's and JAX's scalars too. The default bounds keep float32 from overflowing."""
    return hasattr(value, "__float__") and not getattr(value, "ndim", 0) and low <= value <= high


def _all(values: Any, allowed: Any) -> bool:
    return hasattr(values, "__len__") and all(map(allowed, values))


def _are_biases(value: Any) -> bool:
    return value is None or (
        isinstance(value, Mapping)
        and _all(value, lambda token: _is_count(token) or str(token).isdecimal())
        and _all(value.values(), lambda bias: _within(bias, -math.inf))
    )


_COUNT = _is_count, "a whole number, 0 or more"
_SWITCH = (lambda value: value in (False, True)), "true or false"
_RULES: dict[str, tuple[Any, str]] = {
    "max_new_tokens": _COUNT,
    "temperature": (lambda x: _within(x, 0, 1.7e308), "0 or more"),
    "top_k": _COUNT,
    "top_p": (lambda x: _within(x, 0, 1) and x > 0, "above 0 and at most 1"),
    "seed": (lambda x: x is None or _is_count(x), _COUNT[1]),
    "stop": (
        lambda x: (
            x != ""
            and not isinstance(x, Mapping)
            and _all(x, lambda stop: isinstance(stop, str) and stop)
        ),
        "strings that are not empty",
    ),
    "min_p": (lambda x: _within(x, 0, 1), "0 to 1"),
    "stop_token_ids": (lambda x: _all(x, _is_count), "a list of token ids"),
    "ignore_eos": _SWITCH,
    "repetition_penalty": (lambda x: _within(x, 1e-30), "above 0"),
    "presence_penalty": (_within, "a finite number"),
    "frequency_penalty": (_within, "a finite number"),
    "logit_bias": (_are_biases, "a dict from token ids to numbers"),
    "n": (lambda x: _is_count(x) and 1 <= x <= MOST_COPIES, f"1 to {MOST_COPIES}"),
    "logprobs": (
        lambda x: x is None or (_is_count(x) and x <= MOST_LOGPROBS),
        f"0 to {MOST_LOGPROBS}",
    ),
    "prompt_logprobs": _SWITCH,
    "slide": _SWITCH,
    "json_schema": (lambda x: x is None or isinstance(x, Mapping | str), "a dict, or its JSON"),
}
