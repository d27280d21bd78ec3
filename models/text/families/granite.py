"""Granite: Llama with four multipliers, and perhaps experts."""

from models.files.json_config import Settings
from models.nn.experts import ExpertsSpec
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family


def _with_multipliers(settings: Settings, mlp: MLPSpec | ExpertsSpec) -> DecoderConfig:
    scale = settings.positive("attention_multiplier", float, 1)
    return keys.decoder(
        settings,
        keys.attention(settings, scale=scale, **keys.attention_biases(settings)),
        mlp,
        embedding_scale=settings.positive("embedding_multiplier", float, 1),
        branch_scale=settings.positive("residual_multiplier", float, 1),
        logit_scale=1 / settings.positive("logits_scaling", float, 1),
    )


def _granite(settings: Settings) -> DecoderConfig:
    return _with_multipliers(settings, keys.mlp(settings, bias=keys.mlp_bias(settings)))


def _granite_moe(settings: Settings) -> DecoderConfig:
    return _with_multipliers(settings, keys.experts(settings))


GRANITE = Family(_granite, {"max_position_embeddings": 2048})
GRANITE_MOE = Family(
    _granite_moe,
    {**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    {"block_sparse_moe": "mlp"},
    experts="granite",
    opens_compressed=False,
)
