"""Phi-3 and Phi-4: joined projections, and RoPE on part of a head."""

from models.files.json_config import Settings
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family
from models.text.rope import ORIGINAL


def _phi3(settings: Settings) -> DecoderConfig:
    rope = keys.rope_settings(settings)
    if rope.get("rope_type", str, rope.get("type", str, "")) in ("su", "yarn"):  # Its older names.
        rope = Settings({**rope.values, "rope_type": "longrope"}, rope.source)
    window = keys.optional(settings, "sliding_window", int)
    mixer = keys.attention(settings, rope, rotates_a_part=True, window=window, joined=True)
    return keys.decoder(settings, mixer, keys.mlp(settings, joined=True))


PHI3 = Family(_phi3, {"max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5})
