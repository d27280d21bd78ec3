"""Many requests to a tiny model on the CPU, of which some are dropped and some malformed."""

import asyncio
import json
import random
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import random_llama
from benchmarks.harness import loopback
from benchmarks.harness.result import Result
from infer import Engine, Request

NAME = "soak 10,000 requests, the server's memory"
_CLIENTS = 32
_PATH = "/v1/completions"
_MALFORMED = b"{", b"[]", b'{"prompt": [-1]}', b'{"prompt": "a", "n": 0}', b'{"promt": "a"}'


def run(count: int = 10_000) -> Result:
    """Raises if an answer differs from the engine's own, or a page stays in use."""
    with loopback.server(_engine, "xla") as (port, expected):
        early, late = (asyncio.run(_send(port, expected, n)) for n in (count // 5, count * 4 // 5))
    return Result(NAME, "MiB", late, {"after the first fifth": early}, early / late)


def _engine() -> tuple[Engine, list[tuple[dict[str, Any], str]]]:
    jax.config.update("jax_platforms", "cpu")
    sizes = {"width": 32, "mlp_width": 32, "heads": 2, "kv_heads": 1}
    model = random_llama.build(random_llama.resized(2, vocabulary=512, context=512, **sizes))
    model = jax.tree.map(lambda weight: weight.astype(jnp.float32), model)
    # The cache is too small for all clients at once, so requests wait and are evicted too.
    engine = Engine(model, random_llama.random_pieces(512), cache_tokens=2048)
    rng = random.Random(0)
    expected = []
    for seed in range(199):
        prompt = rng.choices(range(512), k=rng.randint(1, 150))
        limit = rng.randint(1, 24)
        options: dict[str, Any] = {"seed": seed, "temperature": rng.choice([0, 1])}
        schema = {"type": "object"} if seed % 4 == 0 else None
        [result] = engine.generate(
            Request(prompt, max_new_tokens=limit, json_schema=schema, **options)
        )
        options |= {"response_format": schema and {"type": "json_object"}}
        expected.append((options | {"prompt": prompt, "max_tokens": limit}, result.text))
    return engine, expected


async def _send(port: int, expected: list[tuple[dict[str, Any], str]], count: int) -> float:
    """Returns the server's resident memory afterwards, in MiB."""
    numbers = iter(range(count))

    async def client() -> None:
        for i in numbers:
            body, text = expected[i % len(expected)]
            if i % 10 == 0:
                assert (await loopback.send(port, _PATH, _MALFORMED[i // 10 % 5])).status == 400
            elif i % 10 == 1:
                long = {"prompt": body["prompt"], "max_tokens": 300, "stream": True}
                await loopback.send(port, _PATH, json.dumps(long).encode(), leaves=True)
            else:
                content = json.dumps(body | {"stream": i % 2 == 0}).encode()
                assert _text(await loopback.send(port, _PATH, content), i % 2 == 0) == text

    await asyncio.gather(*(client() for _ in range(_CLIENTS)))
    await asyncio.sleep(1)
    lines = b"".join(data for _, data in (await loopback.send(port, "/metrics")).body()).decode()
    metrics = dict(line.split() for line in lines.splitlines() if not line.startswith("#"))
    for name in "cache_pages_used", "requests_running", "requests_waiting":
        assert float(metrics[f"pallas_{name}"]) == 0, name
    return float(metrics["process_resident_memory_bytes"]) / 2**20


def _text(exchange: loopback.Exchange, streamed: bool) -> str:
    if streamed:
        return "".join(event["choices"][0]["text"] for _, event in exchange.events())
    return json.loads(b"".join(data for _, data in exchange.body()))["choices"][0]["text"]
