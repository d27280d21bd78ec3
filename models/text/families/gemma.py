"""Gemma 2 and Gemma 3: a norm at both ends of each branch, and a window in most layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pallas_kernels as pk
from models.files.json_config import Settings
from models.nn.layers import ACTIVATIONS
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family
from models.text.mixers.attention import AttentionSpec

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
RENAMES = {
    "post_attention_layernorm": "attention_output_norm",
    "pre_feedforward_layernorm": "post_attention_layernorm",
    "post_feedforward_layernorm": "mlp_output_norm",
}


def _attention(settings: Settings, rope: Settings | None = None, **changes: Any) -> AttentionSpec:
    scale = settings.positive("query_pre_attn_scalar", float, 256) ** -0.5
    return keys.attention(settings, rope, scale=scale, **keys.attention_biases(settings), **changes)


def _windows(settings: Settings, period: int) -> list[int | None]:
    return keys.windows(settings, ((i + 1) % period > 0 for i in keys.layers(settings)))


def activation_of(settings: Settings) -> pk.Activation:
    return settings.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")


def decoder(
    settings: Settings, mixers: list[AttentionSpec], mlps: Any = None, **others: Any
) -> DecoderConfig:
    """Returns the config that all Gemmas share. By default each layer has the same plain MLP."""
    return keys.decoder(
        settings,
        mixers,
        mlps or keys.mlp(settings, activation_of(settings)),
        norms="both",
        embedding_scale=settings.positive("hidden_size", int) ** 0.5,
        logit_softcap=keys.optional(settings, "final_logit_softcapping", float),
        **others,
    )


def _gemma2(settings: Settings) -> DecoderConfig:
    mixer = _attention(settings, softcap=keys.optional(settings, "attn_logit_softcapping", float))
    return decoder(settings, keys.with_windows(mixer, _windows(settings, 2)))


def _gemma3(settings: Settings) -> DecoderConfig:
    """Layers with a window have a RoPE of their own."""

    def attention(kind: str, theta: float, scaling: Mapping[str, Any]) -> AttentionSpec:
        own = settings.section("rope_parameters").section(kind)
        rope = Settings({"rope_theta": theta, **own.values, **scaling}, own.source)
        return _attention(settings, rope, qk_norm="head")

    local = attention("sliding_attention", settings.get("rope_local_base_freq", float, 1e4), {})
    scaling = settings.section("rope_scaling").values
    full = attention("full_attention", settings.get("rope_theta", float, 1e6), scaling)
    windows = _windows(settings, settings.positive("sliding_window_pattern", int, 6))
    return decoder(settings, [dataclasses.replace(local, window=n) if n else full for n in windows])


_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
GEMMA2 = Family(
    _gemma2,
    DEFAULTS | _CAPS | {"vocab_size": 256_000, "max_position_embeddings": 8192},
    RENAMES,
    norm_offset=1,
)
GEMMA3 = Family(
    _gemma3,
    DEFAULTS | {"vocab_size": 262_208, "max_position_embeddings": 131_072},
    RENAMES,
    prefixes=("model.", "model.language_model.", "language_model.", "language_model.model."),
    unused=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
    norm_offset=1,
    text_part=keys.text_part("gemma3", "Gemma3ForCausalLM"),
)
