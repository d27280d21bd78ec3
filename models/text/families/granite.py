"""Granite: Llama with four multipliers."""

from models.files.json_config import Settings
from models.text.families.family import Family, biases, decoder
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


GRANITE = Family(_granite, {"max_position_embeddings": 2048})
