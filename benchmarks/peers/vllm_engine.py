"""vLLM with its defaults and a prefix cache. It generates on random weights, and makes no text."""

import importlib.util
import itertools
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import random_llama
from models.files.json_config import Settings
from models.text.families import family_of
from pallas_kernels.presets import Sizes

type Options = Mapping[str, Any]  # As `Engine.generate` takes them.

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForConditionalGeneration",
}


def _prepared(sizes: Sizes, folder: Path) -> dict[str, Any]:
    """Writes the model's config.json, and returns the arguments with which vLLM takes ids alone."""
    values = random_llama.published_settings(sizes)
    arguments = {"skip_tokenizer_init": True}
    if sizes.family.startswith("qwen3_5"):  # vLLM knows it only as a part of a multimodal model.
        values = {"model_type": sizes.family.removesuffix("_text"), "text_config": values}
        arguments["language_model_only"] = True
    values["architectures"] = [_ARCHITECTURES[sizes.family]]
    (folder / "config.json").write_text(json.dumps(values))
    return arguments


def _started(sizes: Sizes, folder: Path, in_fp8: bool, **arguments: Any) -> Any:
    """Returns vLLM's engine for the folder's config, with random weights."""
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    import vllm

    if sizes.family.startswith("qwen3_5"):
        arguments["enable_prefix_caching"] = True
        if not importlib.util.find_spec("flashinfer"):
            arguments["gdn_prefill_backend"] = "triton"
    llm = vllm.LLM(
        str(folder),
        load_format="dummy",
        dtype="bfloat16",
        quantization="fp8" if in_fp8 else None,
        kv_cache_dtype="fp8" if in_fp8 else "auto",
        worker_extension_cls="benchmarks.peers.vllm_weights.RandomWeights",
        **arguments,
    )
    if not in_fp8:
        offset = family_of(Settings(random_llama.settings(sizes), "a random model")).norm_offset
        llm.collective_rpc("randomize_weights", args=(1 - offset,))
    return llm


def _sampling(count: int, options: Options) -> Any:
    import vllm

    own = {"temperature": 0.0, **options, "ignore_eos": True, "detokenize": False}
    own["prompt_logprobs"] = 0 if options.get("prompt_logprobs") else None
    return vllm.SamplingParams(max_tokens=count, **own)


def picture_answers(sizes: Sizes, folder: Path) -> Callable[[list[Any], int], list[int]]:
    """Returns a `picture_chats.Answer`, for a folder with a config, a tokenizer and a processor."""
    limits = {"image": 1, "video": 0}
    llm = _started(sizes, folder, False, gpu_memory_utilization=0.85, limit_mm_per_prompt=limits)

    def answer(chats: list[Any], count: int) -> list[int]:
        options = {"use_tqdm": False, "chat_template_content_format": "openai"}
        results = llm.chat(chats, _sampling(count, {}), **options)
        return [len(each.outputs[0].token_ids) for each in results]

    return answer


def embedder(folder: str) -> Callable[[list[str]], np.ndarray]:
    """Returns a function from texts to their vectors."""
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    import vllm.config

    mean = vllm.config.PoolerConfig(pooling_type="MEAN")  # It misses that in the folder.
    llm = vllm.LLM(folder, runner="pooling", dtype="float16", pooler_config=mean)
    return lambda texts: np.array([x.outputs.embedding for x in llm.embed(texts, use_tqdm=False)])


class Vllm:
    """A `workloads.Contender`."""

    def __init__(self, sizes: Sizes, in_fp8: bool, folder: Path, **arguments: Any) -> None:
        self._llm = _started(sizes, folder, in_fp8, **_prepared(sizes, folder), **arguments)
        self._names = map("started {}".format, itertools.count())
        self._listeners: dict[str, Callable[[int], None]] = {}

    def generate(
        self, prompts: Sequence[list[int]], counts: Sequence[int], options: Options
    ) -> list[list[int]]:
        requests = [{"prompt_token_ids": ids} for ids in prompts]
        settings = [_sampling(count, options) for count in counts]
        results = self._llm.generate(requests, settings, use_tqdm=False)
        return [list(output.token_ids) for result in results for output in result.outputs]

    def start(
        self, prompt: list[int], count: int, options: Options, on_tokens: Callable[[int], None]
    ) -> None:
        self._listeners[name := next(self._names)] = on_tokens
        request = {"prompt_token_ids": prompt}
        self._llm.llm_engine.add_request(name, request, _sampling(count, options))

    def advance(self) -> None:
        if not self._llm.llm_engine.has_unfinished_requests():
            return time.sleep(0.001)
        for result in self._llm.llm_engine.step():
            self._listeners[result.request_id](len(result.outputs[0].token_ids))
