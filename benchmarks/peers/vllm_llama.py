"""vLLM with its defaults, on dummy weights, with no prefix cache and no detokenizing."""

import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks import random_llama
from pallas_kernels.presets import Sizes


def tokens_per_second(
    sizes: Sizes,
    prompts: list[list[int]],
    counts: list[int],
    temperature: float,
    in_fp8: bool,
) -> float:
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    import vllm

    def run(counts: list[int]) -> float:
        options = {"temperature": temperature, "ignore_eos": True, "detokenize": False}
        settings = [vllm.SamplingParams(max_tokens=count, **options) for count in counts]
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        return sum(counts) / (time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        values = {"architectures": ["LlamaForCausalLM"], **random_llama.settings(sizes)}
        (Path(folder) / "config.json").write_text(json.dumps(values))
        llm = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            quantization="fp8" if in_fp8 else None,
            kv_cache_dtype="fp8" if in_fp8 else "auto",
            max_model_len=4096,
            enable_prefix_caching=False,
            # The parent process holds a CUDA context.
            gpu_memory_utilization=0.95 if sizes == random_llama.QWEN3_30B else 0.85,
        )
        run([8] * len(counts))
        return run(counts)
