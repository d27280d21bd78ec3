"""Phi-3 and Phi-4: joined projections, and RoPE on part of a head."""

from models.files.json_config import Settings
from models.text.families.family import Family, decoder, layers, optional, rope_settings
from models.text.llama_config import LlamaConfig
from models.text.rope import ORIGINAL


def _phi3(settings: Settings) -> LlamaConfig:
    rope = rope_settings(settings)
    if rope.get("rope_type", str, rope.get("type", str, "")) in ("su", "yarn"):  # Its older names.
        rope = Settings({**rope.values, "rope_type": "longrope"}, rope.source)
    windows = (optional(settings, "sliding_window", int),) * len(layers(settings))
    return decoder(settings, rope, rotates_a_part=True, windows=windows, joins_projections=True)


PHI3 = Family(_phi3, {"max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5})
