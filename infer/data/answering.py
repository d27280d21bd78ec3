"""Runs a file of requests, and hands on each line's results as soon as it has them all."""

import collections
import time
from collections.abc import Iterator, Mapping, Sequence

from configs.command import note, track
from infer.data import tables
from infer.data.prompts import Line
from infer.data.results import Expected, Record, Results
from infer.engine.api import Engine
from infer.engine.request_state import RequestState


def answer(
    engine: Engine,
    lines: Sequence[Line],
    prepared: Iterator[list[RequestState]],
    expected: Mapping[int, Expected],
    out: Results,
) -> list[str]:
    """Checks every line, runs those that `out` lacks, and returns a message for each that fails."""
    states = {}
    for line in lines:
        with tables.blaming(line.place):
            states[line.number] = next(prepared)
    if kept := len(lines) - len(out.missing):
        note(f"{kept:,} lines have their results already")
    by_number = {line.number: line for line in lines}
    start = time.perf_counter()
    failures = {}
    done = []
    finishing = _as_they_finish(engine, {number: states[number] for number in out.missing})
    for number in track(finishing, "Generating", len(out.missing)):
        labels = by_number[number].labels | {"request": expected[number].request}
        out.add(number, [labels | _record(state) for state in states[number]])
        if error := next((state.error for state in states[number] if state.error), None):
            failures[number] = f"{by_number[number].place}: {error}"
        done += [state for state in states[number] if not state.error]
    tokens = sum(len(state.token_ids) for state in done)
    note(f"{len(done)} completions, {tokens} tokens, in {time.perf_counter() - start:.1f} s")
    return [failures[number] for number in sorted(failures)]


def _as_they_finish(engine: Engine, states: Mapping[int, list[RequestState]]) -> Iterator[int]:
    """Yields the number of each line once all its requests have ended."""
    unfinished = {state: number for number, own in states.items() for state in own}
    counts = collections.Counter(unfinished.values())
    ended = collections.deque[RequestState]()
    engine.on_progress(lambda state: ended.append(state) if state.completion else None)
    engine.submit(unfinished)
    ended.extend(state for state in unfinished if state.completion)  # They want no tokens.
    while unfinished:
        engine.run_until(lambda: ended)
        if (number := unfinished.pop(ended.popleft(), None)) is not None:
            counts[number] -= 1
            if not counts[number]:
                yield number


def _record(state: RequestState) -> Record:
    if state.error:
        return {"error": str(state.error)}
    return {name: value for name, value in vars(state.result()).items() if value is not None}
