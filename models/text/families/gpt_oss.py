"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in turns."""

from models.files.json_config import Settings
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family
from models.text.rope import ORIGINAL

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}


def _gpt_oss(settings: Settings) -> DecoderConfig:
    if (alpha := settings.get("swiglu_alpha", float, 1.702)) != 1.702:
        raise settings.error(f"swiglu_alpha {alpha} is not supported; it must be 1.702")
    limit = settings.positive("swiglu_limit", float, 7.0)
    rope = keys.rope_settings(settings, 150_000.0)
    mixer = keys.attention(settings, rope, sinks=True, **keys.attention_biases(settings))
    windows = keys.windows(settings, (i % 2 == 0 for i in keys.layers(settings)))
    experts = keys.experts(settings, activation="silu", bias=True, swiglu_limit=limit)
    return keys.decoder(settings, keys.with_windows(mixer, windows), experts)


GPT_OSS = Family(
    _gpt_oss,
    {"max_position_embeddings": 131_072, "head_dim": 64, "num_key_value_heads": 8}
    | {"sliding_window": 128, "rms_norm_eps": 1e-5, "attention_bias": True}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "rope_parameters": _YARN},
    experts="interleaved",
    opens_compressed=False,
)
