"""The kinds of checkpoint that open, by their `model_type`."""

from models.files.json_config import Settings
from models.text.families import (
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    olmo2,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
    smolvlm,
)
from models.text.families.family import Family

_FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "ministral": llama.MISTRAL,
    "ministral3": llama.MINISTRAL3,
    "mistral3": llama.MISTRAL3,
    "idefics3": smolvlm.SMOLVLM,
    "smolvlm": smolvlm.SMOLVLM,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_vl": qwen.QWEN3_VL,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5": qwen3_5.QWEN3_5,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma3": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4": gemma4.GEMMA4,
    "phi3": phi3.PHI3,
    "smollm3": smollm3.SMOLLM3,
    "olmo2": olmo2.OLMO2,
    "granite": granite.GRANITE,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_vl_moe": qwen.QWEN3_VL_MOE,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "mixtral": llama.MIXTRAL,
    "granitemoe": granite.GRANITE_MOE,
    "granitemoehybrid": granite.GRANITE_4,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gpt2": gpt2.GPT2,
}
MODEL_TYPES = tuple(_FAMILIES)


def family_of(settings: Settings) -> Family:
    family = settings.choice("model_type", _FAMILIES)
    return family.tailor(family, family.completed(family.text_part(settings)))
