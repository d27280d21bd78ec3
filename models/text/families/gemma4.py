"""Gemma 4. Its global layers have wider heads, and its last layers may share earlier caches."""

import dataclasses
from typing import Any

from models.files.json_config import Settings
from models.nn.mlp_with_experts import MLPWithExpertsSpec
from models.text.config import DecoderConfig, LayerInputs
from models.text.families import gemma, keys
from models.text.families.family import Family
from models.text.mixers.attention import AttentionSpec

_GLOBAL_HEADS = "num_global_key_value_heads"
_KINDS = "full_attention", "sliding_attention"
_DEFAULTS = {
    **gemma.DEFAULTS,
    **{"vocab_size": 262_144, "max_position_embeddings": 131_072, "num_hidden_layers": 30},
    **{"sliding_window": 512, "hidden_size_per_layer_input": 256},
    "rope_parameters": {
        _KINDS[0]: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        _KINDS[1]: {"rope_theta": 1e4},
    },
}
_RENAMES = {
    **gemma.RENAMES,
    "embed_tokens_per_layer": "layer_inputs.table",
    "per_layer_projection_norm": "layer_inputs.norm",
    "per_layer_model_projection": "layer_inputs.per_layer_model_projection",
    "per_layer_input_gate": "input_branch.per_layer_input_gate",
    "per_layer_projection": "input_branch.per_layer_projection",
    "post_per_layer_input_norm": "input_branch.norm",
    "experts": "mlp.mixture.experts",
    "router.proj": "mlp.mixture.router",
    "router.scale": "mlp.router_scale",
    "router.per_expert_scale": "mlp.expert_scales",
    "post_feedforward_layernorm_1": "mlp.dense_output_norm",
    "pre_feedforward_layernorm_2": "mlp.mixture_input_norm",
    "post_feedforward_layernorm_2": "mlp.mixture_output_norm",
}


def _sizes(settings: Settings, layer: int, is_global: bool) -> dict[str, Any]:
    """Returns the keys that differ in one layer, from either of the two ways to store them."""
    if "per_layer_config" in settings.values:
        section = settings.section("per_layer_config")
        [key] = [key for key in section.values if key.isdigit() and int(key) == layer] or [""]
        own = dict(section.section(key).values)
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise section.error(f"{min(others)} cannot differ between layers")
        return own
    own = {"head_dim": settings.get("global_head_dim", int, 512)}
    if settings.values.get("attention_k_eq_v") and settings.values.get(_GLOBAL_HEADS):
        own["num_key_value_heads"] = settings.values[_GLOBAL_HEADS]
    return own if is_global else {}


def _attention(settings: Settings, layer: int, kind: str) -> AttentionSpec:
    is_global = kind == _KINDS[0]
    rope = settings.section("rope_parameters").section(kind)
    return keys.attention(
        Settings({**settings.values, **_sizes(settings, layer, is_global)}, settings.source),
        rope,
        window=None if is_global else settings.positive("sliding_window", int),
        scale=1.0,
        qk_norm="head",
        value_norm=True,
        values_from_keys=is_global and settings.get("attention_k_eq_v", bool, False),
        **keys.attention_biases(settings),
    )


def _mixers(settings: Settings, with_caches: int) -> list[AttentionSpec]:
    """Returns each layer's attention. Those after the first `with_caches` share a cache."""
    slides = ((i + 1) % 6 > 0 for i in keys.layers(settings))
    kinds = [*keys.by_layer_type(settings, {x: x for x in _KINDS}, slides)[:-1], _KINDS[0]]
    mixers = [_attention(settings, i, kind) for i, kind in enumerate(kinds)]
    sources = {kind: i for i, kind in enumerate(kinds[:with_caches])}
    for i in range(with_caches, len(kinds)):
        if (source := sources.get(kinds[i])) is None or mixers[i] != mixers[source]:
            raise settings.error(f"num_kv_shared_layers leaves layer {i} no cache of its kind")
        mixers[i] = dataclasses.replace(mixers[i], shared_with=source)
    return mixers


def _with_caches(settings: Settings) -> int:
    return max(len(keys.layers(settings)) - settings.get("num_kv_shared_layers", int, 0), 0)


def _gemma4(settings: Settings) -> DecoderConfig:
    settings.choice("use_bidirectional_attention", {"vision": None}, "vision")
    activation = gemma.activation_of(settings)
    mixers = _mixers(settings, _with_caches(settings))
    mlp = keys.mlp(settings, activation)
    doubles = settings.get("use_double_wide_mlp", bool, False)
    wide = dataclasses.replace(mlp, width=mlp.width * (1 + doubles))
    mlps: list[Any] = [mlp if each.shared_with is None else wide for each in mixers]
    if settings.get("enable_moe_block", bool, False):
        experts = keys.experts(settings, "moe_intermediate_size", activation, "top_k_experts")
        mlps = [MLPWithExpertsSpec(each, experts, keys.eps_of(settings)) for each in mlps]
    inputs = None
    if settings.get("hidden_size_per_layer_input", int, 0):
        width = settings.positive("hidden_size_per_layer_input", int)
        vocabulary = settings.positive("vocab_size_per_layer_input", int, 262_144)
        inputs = LayerInputs(vocabulary, width, activation)
    return gemma.decoder(settings, mixers, mlps, layer_inputs=inputs, scales_layers=True)


def _tailored(family: Family, settings: Settings) -> Family:
    # A layer that shares a cache may still have stored weights for keys and values.
    sharing = "|".join(map(str, keys.layers(settings)[_with_caches(settings) :]))
    unused = rf"{family.unused}|.*layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\..*"
    is_dense = not settings.get("enable_moe_block", bool, False)
    return dataclasses.replace(family, unused=unused, opens_compressed=is_dense)


GEMMA4 = Family(
    _gemma4,
    _DEFAULTS,
    _RENAMES,
    prefixes=("model.", "model.language_model."),
    unused=r"(model\.)?((vision|audio)_tower|embed_(vision|audio))\..*",
    text_part=keys.text_part("gemma4", "Gemma4ForCausalLM"),
    experts="stacked",
    reads=("use_bidirectional_attention", "per_layer_config"),
    tailor=_tailored,
)
