"""Granite: Llama with four multipliers, and perhaps experts."""

import dataclasses

from models.files.json_config import Settings
from models.nn.experts import ExpertsSpec
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family


def _with_multipliers(
    settings: Settings, mlp: MLPSpec | ExpertsSpec, rotates: bool = True
) -> DecoderConfig:
    scale = settings.positive("attention_multiplier", float, 1)
    mixer = keys.attention(settings, scale=scale, **keys.attention_biases(settings))
    return keys.decoder(
        settings,
        mixer if rotates else dataclasses.replace(mixer, rope=None),
        mlp,
        embedding_scale=settings.positive("embedding_multiplier", float, 1),
        branch_scale=settings.positive("residual_multiplier", float, 1),
        logit_scale=1 / settings.positive("logits_scaling", float, 1),
    )


def _granite(settings: Settings) -> DecoderConfig:
    return _with_multipliers(settings, keys.mlp(settings, bias=keys.mlp_bias(settings)))


def _granite_moe(settings: Settings) -> DecoderConfig:
    return _with_multipliers(settings, keys.experts(settings))


def _granite_4(settings: Settings) -> DecoderConfig:
    """Reads a `granitemoehybrid` whose layers are all attention, with one plain MLP each."""
    kinds = settings.get("layer_types", list, settings.get("layers_block_type", list, ["mamba"]))
    if others := [kind for kind in kinds if kind not in ("attention", "full_attention")]:
        raise settings.error(f"Mamba layers are not supported, and layer_types has {others[0]!r}")
    settings.refuse("num_local_experts")
    width = settings.positive("shared_intermediate_size", int, 1024)
    mlp = keys.mlp(
        Settings({**settings.values, "intermediate_size": width}, settings.source), joined=True
    )
    return _with_multipliers(
        settings, mlp, settings.get("position_embedding_type", str, "") == "rope"
    )


GRANITE = Family(_granite, {"max_position_embeddings": 2048})
GRANITE_MOE = Family(
    _granite_moe,
    {**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    {"block_sparse_moe": "mlp"},
    experts="granite",
    opens_compressed=False,
)
GRANITE_4 = Family(
    _granite_4,
    {**GRANITE.defaults, "num_local_experts": 8},
    {"shared_mlp": "mlp", "input_linear": "gate_up_proj", "output_linear": "down_proj"},
)
