"""The functions that score answers: built-in ones, and those in a user's file.

All have TRL's signature. They get `prompts`, `completions`, `completion_ids` and each further
column of the data as lists, with an item for each answer, and return a list of numbers.
"""

import asyncio
import dataclasses
import decimal
import inspect
import math
import numbers
import re
import runpy
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from infer.data import tables
from infer.engine.request_state import Completion
from train.language.grpo.prompts import Prompt
from train.trainer.task import BatchError

type Function = Callable[..., Any]

_PATTERN = "pattern:"
# A minus sign counts unless it joins two words or numbers, as in 3-4.
_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)")


def names_a_file(name: str) -> bool:
    return not name.lower().startswith(_PATTERN) and name.rpartition(":")[0].lower().endswith(".py")


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


def _last_number(text: str) -> decimal.Decimal | None:
    found = _NUMBER.findall(text)
    return decimal.Decimal(found[-1].replace(",", "")) if found else None


def _expected(columns: dict[str, Any]) -> str:
    """Returns a row's `answer`, in any letter case."""
    answer = next((value for key, value in columns.items() if key.lower() == "answer"), None)
    if not isinstance(answer, str | int | float):
        raise ValueError(f"this reward needs a text or a number in `answer`, not {answer!r:.80}")
    return np.format_float_positional(answer, trim="-") if type(answer) is float else str(answer)


def _expected_number(columns: dict[str, Any]) -> decimal.Decimal:
    if (number := _last_number(_expected(columns))) is None:
        raise ValueError("the reward `number` needs a number in `answer`")
    return number


# What each takes from a row, and what from an answer. The reward is whether the two are equal.
_COMPARISONS: dict[str, tuple[Callable[[dict[str, Any]], Any], Callable[[str], Any]]] = {
    "exact": (lambda columns: _expected(columns).strip(), str.strip),
    "number": (_expected_number, _last_number),
}


@dataclasses.dataclass(frozen=True)
class Rewards:
    """Several rewards, whose scores are added."""

    functions: dict[str, Function]
    columns: tuple[str, ...]  # Those of any row. A row that lacks one has None there.

    @classmethod
    def open(cls, names: Sequence[str], prompts: Sequence[Prompt]) -> "Rewards":
        """Checks the rows that built-in rewards will read, and runs any user's file."""
        columns = tuple(dict.fromkeys(key for each in prompts for key in each.columns))
        return cls({name: _function(name, prompts, columns) for name in names}, columns)

    def __call__(
        self, prompts: Sequence[Prompt], answers: Sequence[Completion], step: int
    ) -> np.ndarray:
        """Scores each answer, whose prompt is at the same index."""
        pairs = list(zip(prompts, answers, strict=True))
        arguments: dict[str, Any] = {k: [x.columns.get(k) for x in prompts] for k in self.columns}
        arguments |= {
            "prompts": [each.given for each in prompts],
            "completions": [
                a.text if isinstance(p.given, str) else [{"role": "assistant", "content": a.text}]
                for p, a in pairs
            ],
            "completion_ids": list(map(drawn_ids, answers)),
            "trainer_state": types.SimpleNamespace(global_step=step),
        }
        scores = [_scores(name, each, arguments, prompts) for name, each in self.functions.items()]
        totals = []
        for prompt, own in zip(prompts, zip(*scores, strict=True), strict=True):
            if not (given := [score for score in own if score is not None]):
                raise BatchError(f"every reward gave None for an answer to {prompt.place}")
            totals.append(sum(map(float, given)))
        return np.array(totals)


def drawn_ids(answer: Completion) -> list[int]:
    """Returns an answer's tokens, with the one that ended it."""
    return answer.token_ids + ([] if answer.end_token_id is None else [answer.end_token_id])


def _function(name: str, prompts: Sequence[Prompt], columns: tuple[str, ...]) -> Function:
    if names_a_file(name):
        file, _, key = name.rpartition(":")
        if not callable(function := _definitions(Path(file).expanduser().absolute()).get(key)):
            raise ValueError(f"{file} defines no function {key!r}")
        return function
    if name.lower().startswith(_PATTERN):
        try:
            pattern = re.compile(name[len(_PATTERN) :], re.DOTALL)
        except re.error as error:
            raise ValueError(f"the reward {name} is no regular expression: {error}") from None
        return lambda completions: [bool(pattern.search(_text(each))) for each in completions]
    if name.lower() not in _COMPARISONS:
        raise ValueError(
            f"a reward must be exact, number, pattern:REGEX or FILE.py:FUNCTION, not {name!r}"
        )
    of_row, of_answer = _COMPARISONS[name.lower()]
    for prompt in prompts:
        with tables.blaming(prompt.place):
            of_row(prompt.columns)

    def compare(completions: list[Any], **given: Any) -> list[bool]:
        def row(i: int) -> dict[str, Any]:
            return {key: given[key][i] for key in columns if given[key][i] is not None}

        return [of_answer(_text(each)) == of_row(row(i)) for i, each in enumerate(completions)]

    return compare


def _definitions(path: Path) -> dict[str, Any]:
    try:
        return runpy.run_path(str(path))
    except Exception as error:  # A user's program can fail in any way.
        raise ValueError(f"cannot load {path}: {_described(error)}") from None


def _scores(
    name: str, function: Function, arguments: dict[str, Any], prompts: Sequence[Prompt]
) -> list[Any]:
    """Calls a reward with the arguments that it takes. A None leaves an answer to the others."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    try:
        result = function(**{k: v for k, v in arguments.items() if takes_all or k in parameters})
        scores = list(asyncio.run(result) if inspect.iscoroutine(result) else result)
    except Exception as error:
        raise BatchError(f"the reward {name} failed: {_described(error)}") from None
    if len(scores) != len(prompts):
        raise BatchError(f"the reward {name} gave {len(scores)} scores for {len(prompts)} answers")
    for score, prompt in zip(scores, prompts, strict=True):
        is_number = isinstance(score, numbers.Real | np.bool_) and math.isfinite(score)
        if score is not None and not is_number:
            raise BatchError(
                f"the reward {name} gave {score!r:.80} for an answer to {prompt.place}"
            )
    return scores


def _described(error: Exception) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_theirs = last.filename != __file__ and "runpy" not in last.filename
    return (
        f"{type(error).__name__}: {error}" + f" ({last.filename}, line {last.lineno})" * is_theirs
    )
