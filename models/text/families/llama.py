"""Llama; Mistral, which has a window; Ministral 3; and Mixtral, which has experts."""

import dataclasses

from models.files.json_config import Settings
from models.text.config import DecoderConfig
from models.text.families import keys
from models.text.families.family import Family
from models.text.rope import ORIGINAL

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16_384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


def _llama(settings: Settings) -> DecoderConfig:
    mixer = keys.attention(settings, **keys.attention_biases(settings))
    return keys.decoder(settings, mixer, keys.mlp(settings, bias=keys.mlp_bias(settings)))


def _mistral(settings: Settings) -> DecoderConfig:
    windows = keys.windows(settings, (True for _ in keys.layers(settings)))
    mixers = keys.with_windows(keys.attention(settings), windows)
    return keys.decoder(settings, mixers, keys.mlp(settings))


def _ministral3(settings: Settings) -> DecoderConfig:
    rope = keys.rope_settings(settings)
    growth = None
    if beta := rope.get("llama_4_scaling_beta", float, 0):
        growth = beta, rope.positive(ORIGINAL, int)
    window = keys.optional(settings, "sliding_window", int)
    mixer = keys.attention(settings, window=window, query_growth=growth)
    return keys.decoder(settings, mixer, keys.mlp(settings))


def _text_of_mistral3(settings: Settings) -> Settings:
    """Finds the language model, which is a Ministral 3 or a Mistral."""
    kinds = {kind: kind for kind in ("ministral3", "mistral")}
    kind = settings.section("text_config").choice("model_type", kinds, "mistral")
    return keys.text_part("mistral3", f"{kind.capitalize()}ForCausalLM", kind)(settings)


def _as_its_text(family: Family, settings: Settings) -> Family:
    own = MINISTRAL3 if settings.values["model_type"] == "ministral3" else MISTRAL
    return dataclasses.replace(family, parse=own.parse, defaults=own.defaults)


def _mixtral(settings: Settings) -> DecoderConfig:
    window = keys.optional(settings, "sliding_window", int)
    mixer = keys.attention(settings, keys.rope_settings(settings, 1e6), window=window)
    return keys.decoder(settings, mixer, keys.experts(settings))


LLAMA = Family(_llama, {"max_position_embeddings": 2048})
MISTRAL = Family(
    _mistral, {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
)
MINISTRAL3 = Family(
    _ministral3,
    {"max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128}
    | {"rms_norm_eps": 1e-5, "rope_parameters": _YARN},
)
MISTRAL3 = Family(
    _mistral,
    prefixes=("model.", "model.language_model.", "language_model.", "language_model.model."),
    unused=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
    text_part=_text_of_mistral3,
    tailor=_as_its_text,
)
MIXTRAL = Family(
    _mixtral,
    {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    {"block_sparse_moe": "mlp", "gate": "router"},
    experts="numbered",
)
