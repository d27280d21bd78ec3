"""Prefill and decoding through `Engine`, beside the XLA path and PyTorch, with random weights."""

import dataclasses
import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from benchmarks.peers import xla_llama
from benchmarks.random_llama import LLAMA_1B, LLAMA_8B
from infer import Engine
from models.text.base import LanguageModel
from models.text.layouts import PagedLayout
from models.text.state import pages_for
from pallas_kernels.presets import MODELS, Sizes
from pallas_kernels.testing import check_parity

_RUNS = 3
_RANDOM = np.random.default_rng(0)


@dataclasses.dataclass(frozen=True)
class Job:
    """A batch in which each row starts with a prompt, and then fills its cache."""

    sizes: Sizes
    batch: int = 1
    prompt: int = 64
    cache: int = 1024

    @property
    def only_prompt(self) -> bool:
        return self.cache == self.prompt + 1

    def tokens_per_second(self, engine: Engine, **options: Any) -> float:
        """Times one run. The prompts are new each time, so that none is found in the cache."""
        prompts = _RANDOM.integers(self.sizes.vocabulary, size=(self.batch, self.prompt)).tolist()
        if self.only_prompt:
            return (
                self.prompt / engine.generate(prompts, max_new_tokens=1)[0].seconds_to_first_token
            )
        options["max_new_tokens"] = self.cache - self.prompt
        if self.batch == 1:
            return engine.stream(*prompts, **options).completion.tokens_per_second
        # Only decoding counts. With their prompts in the cache, the rows start together.
        engine.generate(prompts, max_new_tokens=1)
        results = engine.generate([[*prompt, 0] for prompt in prompts], **options)
        return sum(row.tokens_per_second for row in results)


_SMALL = Job(LLAMA_1B)
_LARGE = Job(LLAMA_8B)
_BATCHED = Job(LLAMA_8B, 32, 1920, 2048)
_PREFILL = Job(LLAMA_8B, 1, 4096, 4097)


def cases() -> dict[str, Callable[[], Result]]:
    runs: dict[str, Callable[[str], Result]] = {
        "generate Llama-3.2-1B": functools.partial(_decoding, _SMALL),
        "generate Llama-3.2-1B, top-p": _sampling,
        "generate Llama-3.1-8B": functools.partial(_decoding, _LARGE),
        "generate Qwen3-8B": functools.partial(_beside_llama, "qwen3-8b"),
        "generate Gemma-3-4B": functools.partial(_beside_llama, "gemma-3-4b"),
        "generate Llama-3.1-8B, batch 32": functools.partial(_decoding, _BATCHED),
        "prefill Llama-3.1-8B, 4096 tokens": _prefill,
    }
    return {name: functools.partial(run, name) for name, run in runs.items()}


def check(model: LanguageModel, job: Job = _SMALL) -> None:
    """Checks the parity of a prompt and a step, for up to two of the rows."""

    def prefill_and_step(model: LanguageModel, tokens: jax.Array) -> jax.Array:
        batch, length = tokens.shape
        layout = functools.partial(PagedLayout.of_batch, model.config.paged_specs, batch, job.cache)
        cache = model.new_states(batch * pages_for(job.cache), batch)
        _, cache = model.extend(tokens, jnp.arange(length), cache, layout(length, length))
        hidden, _ = model.extend(tokens[:, :1], jnp.full(1, length), cache, layout(length + 1))
        return model.logits(hidden)

    tokens = jnp.arange(min(job.batch, 2) * job.prompt).reshape(-1, job.prompt)
    check_parity(prefill_and_step, model, tokens)


def medians(contenders: dict[str, Callable[[], float]]) -> dict[str, float]:
    """Returns each contender's median. They take turns, and the first round only compiles."""
    _, *rounds = [{name: run() for name, run in contenders.items()} for _ in range(1 + _RUNS)]
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def torch_peer(job: Job, int4: bool = False) -> dict[str, float]:
    if not importlib.util.find_spec("torch"):
        return {}
    return {"PyTorch": in_fresh_process(_torch, job, int4)}


def _decoding(job: Job, name: str) -> Result:
    rates = _rates(job)
    ours = rates["ours"]
    peers = {n: rate for n, rate in rates.items() if n.startswith("XLA")}
    moved = _bytes_per_token(job) * ours
    ratio = ours / next(iter(peers.values()))
    flops = _sizes(job.sizes)[0] * ours  # Two for each weight of two bytes.
    rate = f"{moved / 1e12:.2f} TB/s"
    return Result(name, "tokens/s", ours, peers | torch_peer(job), ratio, rate, flops, moved)


def _beside_llama(preset: str, name: str) -> Result:
    """Compares the memory bandwidth of another family's decoding with our Llama's."""
    job = Job(MODELS[preset])
    ours, llama = (_bytes_per_token(each) * _rates(each)["ours"] / 1e9 for each in (job, _LARGE))
    rate = f"{_rates(job)['ours']:.0f} tokens/s"
    return Result(name, "GB/s", ours, {"our Llama-3.1-8B": llama}, ours / llama, rate)


def _bytes_per_token(job: Job) -> float:
    weights, cached = _sizes(job.sizes)
    return weights / job.batch + cached * (job.prompt + job.cache) / 2


def _sampling(name: str) -> Result:
    ours = _rates(_SMALL)["top-p"]
    greedy = _rates(_SMALL)["ours"]
    return Result(name, "tokens/s", ours, {"greedy": greedy}, ours / greedy)


def _prefill(name: str) -> Result:
    (_, ours), (peer, rate) = _rates(_PREFILL).items()
    time = f"{_PREFILL.prompt / ours * 1000:.1f} ms"
    return Result(name, "tokens/s", ours, {peer: rate}, ours / rate, time)


def _sizes(sizes: Sizes) -> tuple[int, int]:
    """Returns the bytes of the weights that a step reads, and of a token in the cache."""
    layers = sizes.layers
    kv_width = sizes.kv_heads * sizes.head_dim
    widths = 2 * sizes.heads * sizes.head_dim + 2 * kv_width + 3 * sizes.mlp_width
    return 2 * sizes.width * (layers * widths + sizes.vocabulary), 4 * layers * kv_width


@functools.cache
def _rates(job: Job) -> dict[str, float]:
    return in_fresh_process(_measure, job)


def _measure(job: Job) -> dict[str, float]:
    jax.config.update("jax_enable_compilation_cache", False)  # cuDNN's calls cannot be stored.
    check(random_llama.build(dataclasses.replace(job.sizes, layers=2)), job)
    model = random_llama.build(job.sizes)
    tokenizer = random_llama.numbered_words(job.sizes.vocabulary)
    engine = Engine(model, tokenizer, cache_tokens=2 * job.batch * job.cache)

    def on_kernels(**options: Any) -> float:
        with pk.use_implementation("pallas"):
            return job.tokens_per_second(engine, **options)

    def through_xla() -> float:
        prefill, step = timer()
        return job.prompt / prefill if job.only_prompt else job.batch / step

    if job.sizes.family != "llama":  # Its peer is our own Llama.
        return medians({"ours": on_kernels})
    long = job.prompt > _SMALL.prompt
    timer = xla_llama.timer(model, job.batch, job.prompt, job.cache, cudnn=long)
    contenders: dict[str, Callable[[], float]] = {
        "ours": on_kernels,
        "XLA with cuDNN" if long else "XLA": through_xla,
    }
    if job == _SMALL:
        contenders["top-p"] = functools.partial(on_kernels, temperature=0.8, top_p=0.9, seed=0)
    return medians(contenders)


def _torch(job: Job, int4: bool) -> float:
    from benchmarks.peers import torch_llama  # It needs an extra.

    lengths = job.batch, job.prompt, job.cache
    _, *seconds = torch_llama.decoding_seconds(job.sizes, *lengths, int4, runs=1 + _RUNS)
    return job.batch * (job.cache - job.prompt) / statistics.median(seconds)
