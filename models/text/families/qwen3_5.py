"""Qwen3.5, dense and with experts. Most layers are Gated DeltaNet, and the rest gated attention."""

import dataclasses

from models.files.json_config import Settings
from models.nn.experts import ExpertsSpec
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig, LayerSpec
from models.text.families import keys
from models.text.families.family import Family
from models.text.mixers import MixerSpec
from models.text.mixers.delta import DeltaSpec

_DEFAULTS = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
}
_EXPERTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
}
_RENAMES = {"pre_fc_norm_embedding": "embedding_norm", "pre_fc_norm_hidden": "hidden_norm"}


def _delta_net(settings: Settings) -> DeltaSpec:
    heads = settings.positive("linear_num_value_heads", int, 32)
    key_heads = settings.positive("linear_num_key_heads", int, 16)
    if heads % key_heads:
        raise settings.error(f"{heads} linear value heads are no multiple of {key_heads} key heads")
    return DeltaSpec(
        heads,
        key_heads,
        settings.positive("linear_key_head_dim", int, 128, 4096),
        settings.positive("linear_value_head_dim", int, 128, 4096),
        settings.positive("linear_conv_kernel_dim", int, 4, 64),
        keys.activation_of(settings),
        keys.eps_of(settings),
    )


def _hybrid(settings: Settings, mlp: MLPSpec | ExpertsSpec) -> DecoderConfig:
    """For text, the three axes of RoPE's positions are equal, so it is the usual one."""
    biases = keys.attention_biases(settings)
    by_kind: dict[str, MixerSpec] = {
        "full_attention": keys.attention(
            settings, rotates_a_part=True, qk_norm="head", gated=True, **biases
        ),
        "linear_attention": _delta_net(settings),
    }
    period = settings.positive("full_attention_interval", int, 4)
    is_linear = ((i + 1) % period > 0 for i in keys.layers(settings))
    return keys.decoder(settings, keys.by_layer_type(settings, by_kind, is_linear), mlp)


def _dense(settings: Settings) -> DecoderConfig:
    return _hybrid(settings, keys.mlp(settings))


def _with_experts(settings: Settings) -> DecoderConfig:
    width = settings.positive("shared_expert_intermediate_size", int, 512)
    shared = MLPSpec(width, keys.activation_of(settings))
    return _hybrid(settings, keys.experts(settings, "moe_intermediate_size", shared=shared))


def _attention_layer(config: DecoderConfig) -> LayerSpec | None:
    return next((each for each in config.layers if not isinstance(each.mixer, DeltaSpec)), None)


QWEN3_5 = Family(
    _dense,
    _DEFAULTS,
    renames=_RENAMES,
    prefixes=("model.", "model.language_model."),
    unused=r"(model\.)?visual\..*",
    norm_offset=1,
    plain_norms=("linear_attn.norm.weight",),
    text_part=keys.text_part("qwen3_5", "Qwen3_5ForCausalLM"),
    drafting_head=_attention_layer,
)
QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    parse=_with_experts,
    defaults=_DEFAULTS | _EXPERTS,
    renames=_RENAMES | {"gate": "router"},
    text_part=keys.text_part("qwen3_5_moe", "Qwen3_5MoeForCausalLM"),
)
