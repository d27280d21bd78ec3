"""The kinds of checkpoint that open, by their `model_type`."""

from models.files.json_config import Settings
from models.text.families import (
    gemma,
    gpt2,
    gpt_oss,
    granite,
    llama,
    olmo2,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from models.text.families.family import Family

_FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "ministral": llama.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5": qwen3_5.QWEN3_5,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma3": gemma.GEMMA3,
    "phi3": phi3.PHI3,
    "smollm3": smollm3.SMOLLM3,
    "olmo2": olmo2.OLMO2,
    "granite": granite.GRANITE,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "mixtral": llama.MIXTRAL,
    "granitemoe": granite.GRANITE_MOE,
    "granitemoehybrid": granite.GRANITE_4,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gpt2": gpt2.GPT2,
}
MODEL_TYPES = tuple(_FAMILIES)


def family_of(settings: Settings) -> Family:
    return settings.choice("model_type", _FAMILIES)
