"""N-gram speculation on a real model, beside the same engine without it."""

import functools
import statistics
from collections.abc import Callable

from benchmarks.harness.result import Result
from infer import Engine

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEW_TOKENS = 192
_ROUNDS = 3
_CODE = '''\
def running_totals(values: list[float], start: float = 0) -> list[float]:
    """Returns the total of the values so far, after each of them."""
    totals = []
    total = start
    for value in values:
        if value < 0:
            raise ValueError(f"the values must not be negative, but one is {value}")
        total += value
        totals.append(total)
    return totals
'''
_PROSE = (
    "The harbour town wakes before dawn, when the first boats leave the quay and the gulls follow "
    "them out past the lighthouse. By seven the bakery has sold its first hundred loaves, and the "
    "school bus waits at the corner of the market square. Visitors usually arrive on the noon "
    "ferry. They walk along the sea wall, buy smoked fish, and climb the hill to the old "
    "chapel, whose bell was cast from the cannons of a wrecked ship. In winter the ferry runs only "
    "twice a week, and the town belongs to its own people again. They mend nets, paint hulls and "
    "meet in the library on Thursdays to argue about the new bridge, which has been promised for "
    "thirty years and which nobody expects to see."
)
_PROMPTS = {
    "speculate editing": f"Rename `start` to `first` in this function:\n\n```python\n{_CODE}```",
    "speculate editing a longer text": f"Fix any spelling mistakes in this text:\n\n{_PROSE}",
    "speculate free writing": "Write a story about a lighthouse keeper who finds a map.",
}


def cases() -> dict[str, Callable[[], Result]]:
    return {name: functools.partial(_run, name) for name in _PROMPTS}


@functools.cache
def _engines() -> list[Engine]:
    return [Engine.load(_MODEL, cache_tokens=1024, speculate=each) for each in ("ngram", None)]


def _run(name: str) -> Result:
    """Times the two engines in turns. The first round compiles, and is dropped."""
    messages = [{"role": "user", "content": _PROMPTS[name]}]
    rounds = [
        [each.chat(messages, max_new_tokens=_NEW_TOKENS).tokens_per_second for each in _engines()]
        for _ in range(1 + _ROUNDS)
    ]
    ours, peer = map(statistics.median, zip(*rounds[1:], strict=True))
    return Result(name, "tokens/s", ours, {"no speculation": peer}, ours / peer)
