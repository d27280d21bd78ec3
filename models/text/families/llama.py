"""Llama, and Mistral, which has a window."""

from models.files.json_config import Settings
from models.text.families.family import Family, biases, decoder, layers, windows
from models.text.llama_config import LlamaConfig


def _llama(settings: Settings) -> LlamaConfig:
    return decoder(settings, **biases(settings, mlp=True))


def _mistral(settings: Settings) -> LlamaConfig:
    return decoder(settings, windows=windows(settings, (True for _ in layers(settings))))


LLAMA = Family(_llama, {"max_position_embeddings": 2048})
MISTRAL = Family(
    _mistral, {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
)
