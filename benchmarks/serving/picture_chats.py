"""Chats with one picture each, through `Engine` and through vLLM if it is installed.

Both get the same JPEG files as `data:` URLs, so decoding and resizing are timed too.
"""

import base64
import functools
import importlib.util
import io
import json
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL import Image

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from infer import Engine
from infer.text.tokenizer import Tokenizer
from models.files import hub
from models.nn.layers import Init
from models.towers.read import Vision, read_design
from pallas_kernels.presets import Sizes

type Chat = list[dict[str, Any]]
type Answer = Callable[[list[Chat], int], list[int]]  # It returns each answer's length.

_SIZE = 1024, 768
_REQUESTS = 128
_PROMPT_TOKENS = 50
_NEW_TOKENS = 128
_SINGLES = 9  # The time to the first token is the median of this many.
# It writes a picture, and then the text.
_TEMPLATE = (
    "{%% for m in messages %%}{%% for part in m['content'] %%}"
    "{{ part['text'] if part['type'] == 'text' else '%s' }}{%% endfor %%}{%% endfor %%}"
)
_NEWLINES = ["\n" * count for count in range(1, 5)]  # vLLM looks these tokens up for Gemma 3.
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class Shapes(NamedTuple):
    """A multimodal checkpoint, as transformers describes one."""

    text: Sizes
    config: dict[str, Any]  # config.json, without the language model's part and the tokens' ids.
    processing: dict[str, Any]
    # Special tokens, by the key for their id in config.json.
    tokens: dict[str, str]
    picture: str  # What the template writes for one.


SHAPES = {
    "Gemma-3-4B": Shapes(
        random_llama.GEMMA_4B,
        {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 14}
            | {"num_hidden_layers": 27, "num_attention_heads": 16, "image_size": 896}
            | {"vision_use_head": False},
        },
        {"processor_class": "Gemma3Processor", "image_processor_type": "Gemma3ImageProcessor"}
        | {"size": {"height": 896, "width": 896}, **_HALVES},
        {"boi_token_index": "<start_of_image>", "image_token_index": "<image_soft_token>"}
        | {"eoi_token_index": "<end_of_image>"},
        "<start_of_image>",
    ),
    "Qwen3.5-9B": Shapes(
        random_llama.QWEN35_9B,
        {
            "model_type": "qwen3_5",
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27}
            | {"num_heads": 16, "out_hidden_size": 4096, "deepstack_visual_indexes": []},
        },
        {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
        | {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}, **_HALVES}
        | {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2},
        {"vision_start_token_id": "<|vision_start|>", "image_token_id": "<|image_pad|>"}
        | {"vision_end_token_id": "<|vision_end|>", "video_token_id": "<|video_pad|>"},
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
}


class Timings(NamedTuple):
    all_at_once: float  # In seconds.
    first_token: float  # Of one request alone, in ms.


def cases() -> dict[str, Callable[[], Result]]:
    timed = functools.cache(_beside_vllm)

    def result(label: str, model: str, field: int, unit: str) -> Result:
        ours, peer = timed(model)
        peers = {"vLLM": peer[field]} if peer else {}
        return Result(label, unit, ours[field], peers, peer[field] / ours[field] if peer else None)

    kinds = {f"{_REQUESTS} requests": (0, "s"), "first token": (1, "ms")}
    return {
        (label := f"pictures {model}, {kind}"): functools.partial(result, label, model, *details)
        for model in SHAPES
        for kind, details in kinds.items()
    }


def measure(answer: Answer) -> Timings:
    """Times an engine. No two requests share a picture or the start of a text."""
    chats = map(_chat, range(2 * _REQUESTS + _SINGLES))

    def seconds(requests: int, new_tokens: int) -> float:
        own = [next(chats) for _ in range(requests)]
        start = time.perf_counter()
        assert answer(own, new_tokens) == [new_tokens] * requests
        return time.perf_counter() - start

    seconds(_REQUESTS, 9)  # A warm-up.
    first = statistics.median(seconds(1, 1) for _ in range(_SINGLES))
    return Timings(seconds(_REQUESTS, _NEW_TOKENS), 1000 * first)


def write(shapes: Shapes, folder: Path) -> Path:
    """Writes all of a checkpoint but its weights."""
    pieces = shapes.text.vocabulary - len(shapes.tokens) - len(_NEWLINES)
    backend = random_llama.random_pieces(pieces).backend
    backend.add_tokens(_NEWLINES)
    backend.add_special_tokens(list(shapes.tokens.values()))
    named = {key.removesuffix("_index"): text for key, text in shapes.tokens.items()}
    named = {key: text for key, text in named.items() if key.endswith("_token")}
    Tokenizer(backend, template=_TEMPLATE % shapes.picture, template_tokens=named).write(folder)
    config = shapes.config | {"text_config": random_llama.published_settings(shapes.text)}
    config |= {key: backend.token_to_id(text) for key, text in shapes.tokens.items()}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / hub.PREPROCESSOR).write_text(json.dumps(shapes.processing))
    return folder


def our_answers(sizes: Sizes, folder: Path) -> Answer:
    design = read_design(folder)
    tower = design.build(Init(jnp.bfloat16, nnx.Rngs(jax.random.key(1, impl="rbg"))))
    engine = Engine(random_llama.build(sizes), Tokenizer.read(folder), vision=Vision(design, tower))
    if jax.default_backend() != "cpu":
        engine.warm_up(pictures=True)

    def answer(chats: list[Chat], count: int) -> list[int]:
        results: Any = engine.chat(chats, max_new_tokens=count, temperature=0, ignore_eos=True)
        return [len(each.token_ids) for each in results]

    return answer


def _beside_vllm(model: str) -> tuple[Timings, Timings | None]:
    with tempfile.TemporaryDirectory() as name:
        operands = SHAPES[model].text, write(SHAPES[model], Path(name))
        peer = in_fresh_process(_vllm, *operands) if importlib.util.find_spec("vllm") else None
        return in_fresh_process(_ours, *operands), peer


def _ours(sizes: Sizes, folder: Path) -> Timings:
    with pk.use_implementation("pallas"):
        return measure(our_answers(sizes, folder))


def _vllm(sizes: Sizes, folder: Path) -> Timings:
    from benchmarks.peers.vllm_engine import picture_answers  # It is not among the extras.

    return measure(picture_answers(sizes, folder))


def _chat(seed: int) -> Chat:
    """Returns a request of smooth noise and random letters, each of which is a token."""
    coarse = np.random.default_rng(seed).integers(256, size=(96, 128, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize(_SIZE, Image.Resampling.BICUBIC)
    image.save(file := io.BytesIO(), "jpeg", quality=85)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    text = "".join(random.Random(seed).choices(string.ascii_lowercase, k=_PROMPT_TOKENS))
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]
