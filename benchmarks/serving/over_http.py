"""The mixed workload through the server: on each route, under a schema, and at a Poisson rate."""

import asyncio
import dataclasses
import functools
import gc
import itertools
import json
import random
import statistics
import string
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import random_llama
from benchmarks.harness import loopback
from benchmarks.harness.result import Result
from benchmarks.serving.offline import Ours
from benchmarks.serving.workloads import WORKLOADS, Workload, seconds
from infer import Engine

RUNS = 2
LOADS = 30, 50, 70, 90  # Percentages of the streamed rate.
SECONDS = 30  # How long requests arrive at each load.
SETTLING = 10  # How many of those seconds do not count.
_MIXED = WORKLOADS["mixed"]
_BRIEF = dataclasses.replace(_MIXED, requests=64, new=(4, 4))  # It warms a route up.
_RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "count": {"type": "integer", "minimum": 0, "maximum": 9999},
    "kind": {"enum": ["animal", "plant", "mineral"]},
    "is_rare": {"type": "boolean"},
}
# No answer can finish it, so each has as many tokens as without it.
_SCHEMA = {
    "type": "array",
    "minItems": 1024,
    "items": {
        "type": "object",
        "properties": _RECORD,
        "required": list(_RECORD),
        "additionalProperties": False,
    },
}
_COMPLETIONS = "/v1/completions"
CHAT_ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_STREAMED = "http Llama-3.1-8B, 256 streams"
_CONSTRAINED = "http Llama-3.1-8B, under a schema"


def cases() -> dict[str, Callable[[], Result]]:
    measured = functools.cache(lambda: {result.name: result for result in measure()})
    names = _STREAMED, *map(_on_route, CHAT_ROUTES), _CONSTRAINED, *map(_at_load, LOADS)
    return {name: functools.partial(lambda name: measured()[name], name) for name in names}


def measure() -> Iterator[Result]:
    shifts = itertools.count(RUNS)  # No prompt is ever found in the cache.
    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}}
    with loopback.server(_engine, "pallas") as (port, offline):

        def rate(route: str, extra: dict[str, Any]) -> float:
            _token_times(port, route, _requests(route, next(shifts), extra, _BRIEF), [0] * 64)
            return statistics.median(_rate(port, route, next(shifts), extra) for _ in range(RUNS))

        free = rate(_COMPLETIONS, {})
        yield Result(_STREAMED, "tokens/s", free, {"offline": offline}, free / offline)
        for route in CHAT_ROUTES:
            ours = rate(route, {})
            yield Result(_on_route(route), "tokens/s", ours, {"offline": offline}, ours / offline)
        held = rate(_COMPLETIONS, schema)
        yield Result(_CONSTRAINED, "tokens/s", held, {"unconstrained": free}, held / free)
        for load in LOADS:
            yield _latency(port, shifts, load, free)


def _on_route(route: str) -> str:
    return f"{_STREAMED} on {route}"


def _at_load(load: int) -> str:
    return f"http Llama-3.1-8B at {load}% load, p99 between tokens"


def _engine() -> tuple[Engine, float]:
    model = random_llama.build(random_llama.LLAMA_8B)
    tokenizer = random_llama.random_pieces(model.vocabulary)
    engine = Engine(model, dataclasses.replace(tokenizer, template=_TEMPLATE))
    engine.warm_up()
    times = [seconds(_MIXED, Ours(engine), shift) for shift in range(RUNS)]
    return engine, sum(_MIXED.drawn(0)[1]) / statistics.median(times)


def _requests(
    route: str, shift: int, extra: dict[str, Any], workload: Workload = _MIXED
) -> list[tuple[bytes, int]]:
    common: dict[str, Any] = {**workload.options, "ignore_eos": True, "stream": True}
    return [
        (json.dumps(common | extra | _own_fields(route, prompt, count)).encode(), count)
        for prompt, count in zip(*workload.drawn(shift), strict=True)
    ]


def _own_fields(route: str, prompt: list[int], count: int) -> dict[str, Any]:
    """Returns a request's own fields. A chat has a letter, and so a token, for each id."""
    text = "".join(string.ascii_letters[token % 52] for token in prompt)
    if route == "/v1/responses":
        return {"input": text, "max_output_tokens": count}
    fields: dict[str, Any] = {"messages": [{"role": "user", "content": text}]}
    if route == "/v1/messages":
        return fields | {"max_tokens": count}
    fields = {"prompt": prompt} if route == _COMPLETIONS else fields
    return fields | {"max_tokens": count, "stream_options": {"include_usage": True}}


def _token_times(
    port: int, route: str, requests: list[tuple[bytes, int]], delays: list[float]
) -> list[np.ndarray]:
    """Returns for each request when it was sent, and then when each piece of its text came."""

    async def client(body: bytes, delay: float) -> loopback.Exchange:
        await asyncio.sleep(delay)
        return await loopback.send(port, route, body)

    async def clients() -> list[loopback.Exchange]:
        return await asyncio.gather(*map(client, (body for body, _ in requests), delays))

    gc.disable()
    try:
        exchanges = asyncio.run(clients())
        times = []
    finally:
        gc.enable()
    for exchange, (_, count) in zip(exchanges, requests, strict=False):
        *pieces, last = exchange.events()
        usage = next(
            filter(None, (e.get("response", e).get("usage") for _, e in (last, pieces[-1])))
        )
        assert usage.get("completion_tokens", usage.get("output_tokens")) == count, last
        times.append(np.array([exchange.start, *(arrival for arrival, _ in pieces)]))
    return times


def _rate(port: int, route: str, shift: int, extra: dict[str, Any]) -> float:
    requests = _requests(route, shift, extra)
    times = np.concatenate(_token_times(port, route, requests, [0] * len(requests)))
    return sum(count for _, count in requests) / np.ptp(times)


def _latency(port: int, shifts: Iterator[int], load: int, full_rate: float) -> Result:
    per_second = full_rate * load / 100 / statistics.mean(_MIXED.drawn(0)[1])
    rng = random.Random(0)
    arrivals = itertools.accumulate(iter(lambda: rng.expovariate(per_second), None))
    delays = list(itertools.takewhile(lambda t: t < SECONDS, arrivals))
    requests = _requests(_COMPLETIONS, next(shifts), {})
    while len(requests) < len(delays):
        requests += _requests(_COMPLETIONS, next(shifts), {})
    times = _token_times(port, _COMPLETIONS, requests, delays)
    # Only the steady part counts: neither the filling of the batch nor its emptying.
    start, end = (times[0][0] - delays[0] + offset for offset in (SETTLING, SECONDS))
    first = [each[1] - each[0] for each in times if each[0] > start]
    gaps = np.concatenate([np.diff(t[1:])[(t[2:] > start) & (t[2:] < end)] for t in times])
    first_ms, gap_ms = ((1000 * np.percentile(x, [50, 99])).tolist() for x in (first, gaps))
    rate = "median {:.1f}; first token {:.0f}, p99 {:.0f}".format(gap_ms[0], *first_ms)
    latency = {"load": load, "first_token_ms": first_ms, "between_tokens_ms": gap_ms}
    return Result(_at_load(load), "ms", gap_ms[1], {}, None, rate, latency=latency)
