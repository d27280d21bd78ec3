"""Llama; Mistral, which has a window; and Mixtral, which has experts."""

from models.files.json_config import Settings
from models.text.families.family import (
    Family,
    biases,
    decoder,
    experts,
    layers,
    optional,
    rope_settings,
    windows,
)
from models.text.llama_config import LlamaConfig


def _llama(settings: Settings) -> LlamaConfig:
    return decoder(settings, **biases(settings, mlp=True))


def _mistral(settings: Settings) -> LlamaConfig:
    return decoder(settings, windows=windows(settings, (True for _ in layers(settings))))


def _mixtral(settings: Settings) -> LlamaConfig:
    window, rope = optional(settings, "sliding_window", int), rope_settings(settings, 1e6)
    every = (window,) * len(layers(settings))
    return decoder(settings, rope, windows=every, experts=experts(settings))


LLAMA = Family(_llama, {"max_position_embeddings": 2048})
MISTRAL = Family(
    _mistral, {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
)
MIXTRAL = Family(
    _mixtral,
    {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    {"block_sparse_moe": "mlp", "gate": "router"},
    experts="numbered",
)
