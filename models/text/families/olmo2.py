"""OLMo-2: its norms end the branches, and its QK-norm covers all of a token's heads."""

from models.files.json_config import Settings
from models.text.families.family import Family, biases, decoder
from models.text.llama_config import LlamaConfig


def _olmo2(settings: Settings) -> LlamaConfig:
    return decoder(settings, **biases(settings), pre_norms=False, post_norms=True, qk_norm="token")


OLMO2 = Family(
    _olmo2,
    {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    {
        "post_attention_layernorm": "attention_output_norm",
        "post_feedforward_layernorm": "mlp_output_norm",
    },
)
