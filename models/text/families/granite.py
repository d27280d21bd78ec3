"""Granite: Llama with four multipliers, and perhaps experts."""

import dataclasses

from models.files.json_config import Settings
from models.text.families.family import Family, biases, decoder, experts
from models.text.llama_config import LlamaConfig


def _granite(settings: Settings) -> LlamaConfig:
    return decoder(
        settings,
        **biases(settings, mlp=True),
        attention_scale=settings.positive("attention_multiplier", float, 1),
        embedding_scale=settings.positive("embedding_multiplier", float, 1),
        branch_scale=settings.positive("residual_multiplier", float, 1),
        logit_scale=1 / settings.positive("logits_scaling", float, 1),
    )


def _granite_moe(settings: Settings) -> LlamaConfig:
    return dataclasses.replace(_granite(settings), experts=experts(settings))


GRANITE = Family(_granite, {"max_position_embeddings": 2048})
GRANITE_MOE = Family(
    _granite_moe,
    {**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    {"block_sparse_moe": "mlp"},
    experts="granite",
)
