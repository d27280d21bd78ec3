"""Qwen2, which has biases, and Qwen3, which has QK-norm."""

from models.files.json_config import Settings
from models.text.families.family import Family, biases, decoder, layers, windows
from models.text.llama_config import LlamaConfig

_DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}


def _windows(settings: Settings) -> tuple[int | None, ...]:
    if not settings.get("use_sliding_window", bool, False):
        return (None,) * len(layers(settings))
    first = settings.get("max_window_layers", int, 28)
    return windows(settings, (i >= first for i in layers(settings)))


def _qwen2(settings: Settings) -> LlamaConfig:
    return decoder(settings, windows=_windows(settings), qkv_bias=True)


def _qwen3(settings: Settings) -> LlamaConfig:
    return decoder(settings, windows=_windows(settings), qk_norm="head", **biases(settings))


QWEN2, QWEN3 = Family(_qwen2, _DEFAULTS), Family(_qwen3, _DEFAULTS | {"head_dim": 128})
