"""SmolLM3: Llama with no RoPE in some layers."""

import dataclasses

from models.files.json_config import Settings
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family


def _smollm3(settings: Settings) -> DecoderConfig:
    indices = keys.layers(settings)
    interval = settings.positive("no_rope_layer_interval", int, 4)
    # Despite its name, this holds 1 for each layer that has RoPE.
    rotates = settings.get("no_rope_layers", list, [(i + 1) % interval for i in indices])
    if len(rotates) < len(indices):
        raise settings.error(f"no_rope_layers must have {len(indices)} entries")
    slides = settings.get("use_sliding_window", bool, False)
    windows = keys.windows(settings, (slides and not rotates[i] for i in indices))
    usual = keys.attention(settings, **keys.attention_biases(settings))
    mixers = [
        dataclasses.replace(usual, window=windows[i], rope=usual.rope if rotates[i] else None)
        for i in indices
    ]
    return keys.decoder(settings, mixers, keys.mlp(settings, bias=keys.mlp_bias(settings)))


SMOLLM3 = Family(
    _smollm3,
    {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
)
