"""GPT-2, whose model is its own."""

from models.files.json_config import Settings
from models.nn.layers import ACTIVATIONS, MAX_LAYERS
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig, LayerSpec
from models.text.families.family import Family
from models.text.gpt2 import GPT
from models.text.mixers.attention import AttentionSpec

_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def _gpt2(settings: Settings) -> DecoderConfig:
    given = {
        key: settings.values[name] for key, name in _SYNONYMS.items() if name in settings.values
    }
    settings = Settings({**settings.values, **given}, settings.source)
    width = settings.positive("n_embd", int)
    heads = settings.positive("n_head", int)
    if width % heads:
        raise settings.error(f"n_embd {width} is no multiple of n_head {heads}")
    head_dim = width // heads
    scale = head_dim**-0.5 if settings.get("scale_attn_weights", bool, True) else 1.0
    by_depth = settings.get("scale_attn_by_inverse_layer_idx", bool, False)
    mixers = [
        AttentionSpec(heads, heads, head_dim, scale=scale / (i + 1 if by_depth else 1))
        for i in range(settings.positive("n_layer", int, most=MAX_LAYERS))
    ]
    activation = settings.choice("activation_function", ACTIVATIONS, "gelu_new")
    mlp = MLPSpec(settings.positive("n_inner", int, 4 * width), activation)
    return DecoderConfig(
        vocabulary=settings.positive("vocab_size", int),
        context=settings.positive("n_positions", int, 1024),
        width=width,
        layers=tuple(LayerSpec(mixer, mlp) for mixer in mixers),
        tied=settings.get("tie_word_embeddings", bool, True),
        eps=settings.positive("layer_norm_epsilon", float, 1e-5),
    )


GPT2 = Family(
    _gpt2,
    prefixes=("transformer.", "model."),
    unused=r".*\.attn\.(masked_)?bias",
    model=GPT,
    opens_compressed=False,
)
