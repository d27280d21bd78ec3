"""FLUX.2-klein-4B's shapes with random weights, beside diffusers if that is installed."""

import dataclasses
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from infer import ImageEngine
from infer.images import programs
from infer.images.job import Job
from models.checkpoint.read import fresh
from models.diffusion.autoencoder import Autoencoder, AutoencoderConfig
from models.diffusion.denoiser import Denoiser, DenoiserConfig
from models.diffusion.pipeline import Pipeline
from models.diffusion.schedule import Schedule
from models.diffusion.text_encoder import TOKENS, TextEncoder
from models.files.json_config import Settings
from models.nn.layers import Init

SIDE = 1024
STEPS = 4
PROMPT = "1 2 3 4 5 6 7 8"
_ROUNDS = 5
# As in the checkpoint's configs. The autoencoder has diffusers' defaults.
DENOISER: dict[str, Any] = {
    **{"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24},
    **{"joint_attention_dim": 7680, "guidance_embeds": False},
}
TEXT_ENCODER: dict[str, Any] = {
    **{"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936},
    "tie_word_embeddings": True,
}


def cases() -> dict[str, Callable[[], Result]]:
    names = "imagine prompt to pixels", "imagine the denoiser alone"
    return {name: functools.partial(_result, name, i) for i, name in enumerate(names)}


def _result(name: str, index: int) -> Result:
    ours = _measured(_ours)[index]
    if not importlib.util.find_spec("diffusers"):
        return Result(name, "ms", ours, {}, None)
    peer = _measured(_diffusers)[index]
    return Result(name, "ms", ours, {"diffusers, compiled": peer}, peer / ours)


_measured = functools.cache(in_fresh_process)


def milliseconds(*calls: Callable[[], Any]) -> list[float]:
    """Times calls that each wait for their result, by the wall clock.

    The first round is dropped.
    """

    def timed(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - start)

    return [statistics.median([timed(call) for _ in range(1 + _ROUNDS)][1:]) for call in calls]


def random_pipeline() -> Pipeline:
    init = Init(jnp.bfloat16, nnx.Rngs(jax.random.key(0, impl="rbg")))
    text: Any = fresh(Settings(TEXT_ENCODER | {"model_type": "qwen3"}, "text encoder"), init)
    denoiser = Denoiser(DenoiserConfig.parse(Settings(DENOISER, "denoiser")), init)
    autoencoder = Autoencoder(AutoencoderConfig.parse(Settings({}, "autoencoder")), init)
    return Pipeline(TextEncoder(text), denoiser, autoencoder, Schedule(), is_distilled=True)


def calls(pipeline: Pipeline) -> list[Callable[[], Any]]:
    """Returns calls that make the whole picture, and that take only its four steps."""
    chat: Any = {"template": "{{ messages[0].content }}", "template_tokens": {"pad_token": "0"}}
    engine = ImageEngine(pipeline, dataclasses.replace(random_llama.numbered_words(9), **chat))
    own = programs.Programs(pipeline)
    texts = [own.describe(jnp.arange(TOKENS) % 9, len(PROMPT.split()))]
    noise = programs.noise(0, (SIDE // 16, SIDE // 16, 128))
    job = Job(SIDE, SIDE, STEPS, 0, 1)
    return [
        lambda: engine.generate(PROMPT, height=SIDE, width=SIDE, steps=STEPS),
        lambda: own.denoised(noise, [], texts, job, iter).block_until_ready(),
    ]


def _ours() -> list[float]:
    with pk.use_implementation("pallas"):
        return milliseconds(*calls(random_pipeline()))


def _diffusers() -> list[float]:
    from benchmarks.peers import diffusers_flux  # It is not among the extras.

    return milliseconds(*diffusers_flux.calls(DENOISER, TEXT_ENCODER, PROMPT, SIDE, STEPS))
