"""SmolLM3: Llama with no RoPE in some layers."""

from models.files.json_config import Settings
from models.text.families.family import Family, biases, decoder, layers, windows
from models.text.llama_config import LlamaConfig


def _smollm3(settings: Settings) -> LlamaConfig:
    interval, indices = settings.positive("no_rope_layer_interval", int, 4), layers(settings)
    # Despite its name, this holds 1 for each layer that has RoPE.
    rotates = settings.get("no_rope_layers", list, [(i + 1) % interval for i in indices])
    if len(rotates) < len(indices):
        raise settings.error(f"no_rope_layers must have {len(indices)} entries")
    slides = settings.get("use_sliding_window", bool, False)
    return decoder(
        settings,
        **biases(settings, mlp=True),
        no_rope_layers=tuple(i for i in indices if not rotates[i]),
        windows=windows(settings, (slides and not rotates[i] for i in indices)),
    )


SMOLLM3 = Family(
    _smollm3,
    {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
)
