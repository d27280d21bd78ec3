"""Real models' sizes and the named quantization schemes, for the tuner, models and benchmarks."""

import dataclasses
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    tied: bool = True
    family: str = "llama"  # Its `model_type`.


MODELS = {
    "gpt2": Sizes(12, 768, 3072, 12, 12, 64, 50_257, 1024, family="gpt2"),
    "smollm2-135m": Sizes(30, 576, 1536, 9, 3, 64, 49_152, 8192),
    "smollm2-360m": Sizes(32, 960, 2560, 15, 5, 64, 49_152, 8192),
    "llama-3.2-1b": Sizes(16, 2048, 8192, 32, 8, 64, 128_256, 131_072),
    "llama-3.1-8b": Sizes(32, 4096, 14336, 32, 8, 128, 128_256, 131_072, tied=False),
    "qwen3-8b": Sizes(36, 4096, 12288, 32, 8, 128, 151_936, 40_960, tied=False, family="qwen3"),
    "gemma-3-4b": Sizes(34, 2560, 10240, 8, 4, 256, 262_208, 131_072, family="gemma3_text"),
}


class Rounding(NamedTuple):
    """The arguments of `quantize` that a named scheme stands for."""

    bits: Any
    group_size: int | None


SCHEMES = {"int8": Rounding(8, None), "int4": Rounding(4, 128), "fp8": Rounding("fp8", None)}
