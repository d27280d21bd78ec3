"""The language model of SmolVLM and Idefics3, which is a Llama."""

import dataclasses

from models.files.json_config import Settings
from models.text.families import keys
from models.text.families.llama import LLAMA


def _text_part(settings: Settings) -> Settings:
    settings.section("text_config").require(model_type="llama")
    kind = settings.get("model_type", str).lower()
    # The outer id of padding can lie past the vocabulary, and transformers ignores it.
    outer = Settings({**settings.values, "pad_token_id": None}, settings.source)
    return keys.text_part(kind, "LlamaForCausalLM", "llama")(outer)


SMOLVLM = dataclasses.replace(
    LLAMA,
    prefixes=("model.", "model.text_model."),
    unused=r"model\.(vision_model|connector)\..*",
    text_part=_text_part,
    place_in_whole="model.text_model.",
)
