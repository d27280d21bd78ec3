"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in turns."""

from models.files.json_config import Settings
from models.text.families.family import (
    Family,
    biases,
    decoder,
    experts,
    layers,
    rope_settings,
    windows,
)
from models.text.llama_config import LlamaConfig
from models.text.rope import ORIGINAL

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}


def _gpt_oss(settings: Settings) -> LlamaConfig:
    if (alpha := settings.get("swiglu_alpha", float, 1.702)) != 1.702:
        raise settings.error(f"swiglu_alpha {alpha} is not supported; it must be 1.702")
    limit = settings.positive("swiglu_limit", float, 7.0)
    return decoder(
        settings,
        rope_settings(settings, 150_000.0),
        windows=windows(settings, (i % 2 == 0 for i in layers(settings))),
        experts=experts(settings, bias=True, swiglu_limit=limit),
        activation="silu",
        attention_sinks=True,
        **biases(settings),
    )


GPT_OSS = Family(
    _gpt_oss,
    {"max_position_embeddings": 131_072, "head_dim": 64, "num_key_value_heads": 8}
    | {"sliding_window": 128, "rms_norm_eps": 1e-5, "attention_bias": True}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "rope_parameters": _YARN},
    experts="interleaved",
)
