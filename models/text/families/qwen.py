"""Qwen2, which has biases; and Qwen3, which has QK-norm and may have experts, also in Qwen3-VL."""

import dataclasses

from models.files.json_config import Settings
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family
from models.text.mixers.attention import AttentionSpec

_DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}
_VL_DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 5e5}


def _dense(settings: Settings, mixer: AttentionSpec) -> DecoderConfig:
    if not settings.get("use_sliding_window", bool, False):
        return keys.decoder(settings, mixer, keys.mlp(settings))
    first = settings.get("max_window_layers", int, 28)
    windows = keys.windows(settings, (i >= first for i in keys.layers(settings)))
    return keys.decoder(settings, keys.with_windows(mixer, windows), keys.mlp(settings))


def _qwen2(settings: Settings) -> DecoderConfig:
    return _dense(settings, keys.attention(settings, qkv_bias=True))


def _qwen3(settings: Settings) -> DecoderConfig:
    mixer = keys.attention(settings, qk_norm="head", **keys.attention_biases(settings))
    return _dense(settings, mixer)


def _qwen3_moe(settings: Settings) -> DecoderConfig:
    slides = settings.get("use_sliding_window", bool, False)
    window = keys.optional(settings, "sliding_window", int) if slides else None
    biases = keys.attention_biases(settings)
    mixer = keys.attention(settings, window=window, qk_norm="head", **biases)

    normalize = settings.get("norm_topk_prob", bool, False)
    experts = keys.experts(settings, "moe_intermediate_size", normalize=normalize)
    dense_layers = settings.get("mlp_only_layers", list, [])
    period = settings.positive("decoder_sparse_step", int, 1)
    mlps = [
        keys.mlp(settings) if i in dense_layers or (i + 1) % period else experts
        for i in keys.layers(settings)
    ]
    return keys.decoder(settings, mixer, mlps)


def _text_of_qwen3_vl(settings: Settings) -> Settings:
    """Finds a Qwen3, and writes out the defaults that differ from that family's."""
    text = keys.text_part("qwen3_vl", "Qwen3ForCausalLM", "qwen3")(settings)
    return Settings({**_VL_DEFAULTS, **text.values}, text.source)


def _text_of_qwen3_vl_moe(settings: Settings) -> Settings:
    """Does the same for Qwen3 with experts, whose weights here always sum to 1."""
    text = keys.text_part("qwen3_vl_moe", "Qwen3MoeForCausalLM", "qwen3_moe")(settings)
    usual = _VL_DEFAULTS | {"moe_intermediate_size": 1408, "num_experts_per_tok": 4}
    fixed = {"norm_topk_prob": True, "use_sliding_window": False}
    return Settings({**usual, **text.values, **fixed}, text.source)


QWEN2 = Family(_qwen2, _DEFAULTS)
QWEN3 = Family(_qwen3, _DEFAULTS | {"head_dim": 128})
QWEN3_VL = dataclasses.replace(
    QWEN3,
    prefixes=("model.", "model.language_model."),
    unused=r"(model\.)?visual\..*",
    text_part=_text_of_qwen3_vl,
)
QWEN3_MOE = Family(
    _qwen3_moe,
    _DEFAULTS
    | {"num_key_value_heads": 4, "intermediate_size": 6144, "moe_intermediate_size": 768}
    | {"num_local_experts": 128, "num_experts_per_tok": 8},
    {"gate": "router"},
)
QWEN3_VL_MOE = dataclasses.replace(
    QWEN3_MOE,
    prefixes=QWEN3_VL.prefixes,
    unused=QWEN3_VL.unused,
    text_part=_text_of_qwen3_vl_moe,
    experts="turned",
    opens_compressed=False,
)
