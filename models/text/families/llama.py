"""Llama; Mistral, which has a window; and Mixtral, which has experts."""

from models.files.json_config import Settings
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family


def _llama(settings: Settings) -> DecoderConfig:
    mixer = keys.attention(settings, **keys.attention_biases(settings))
    return keys.decoder(settings, mixer, keys.mlp(settings, bias=keys.mlp_bias(settings)))


def _mistral(settings: Settings) -> DecoderConfig:
    windows = keys.windows(settings, (True for _ in keys.layers(settings)))
    mixers = keys.with_windows(keys.attention(settings), windows)
    return keys.decoder(settings, mixers, keys.mlp(settings))


def _mixtral(settings: Settings) -> DecoderConfig:
    window = keys.optional(settings, "sliding_window", int)
    mixer = keys.attention(settings, keys.rope_settings(settings, 1e6), window=window)
    return keys.decoder(settings, mixer, keys.experts(settings))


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
