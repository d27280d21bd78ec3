"""OLMo-2: its norms end the branches, and its QK-norm covers all of a token's heads."""

from models.files.json_config import Settings
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family


def _olmo2(settings: Settings) -> DecoderConfig:
    mixer = keys.attention(settings, qk_norm="token", **keys.attention_biases(settings))
    return keys.decoder(settings, mixer, keys.mlp(settings), norms="after")


OLMO2 = Family(
    _olmo2,
    {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    {
        "post_attention_layernorm": "attention_output_norm",
        "post_feedforward_layernorm": "mlp_output_norm",
    },
)
