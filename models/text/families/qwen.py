"""Qwen2, which has biases; Qwen3, which has QK-norm; and Qwen3 with experts."""

from models.files.json_config import Settings
from models.text.families.family import Family, biases, decoder, experts, layers, optional, windows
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


def _qwen3_moe(settings: Settings) -> LlamaConfig:
    plain, step = (
        settings.get("mlp_only_layers", list, []),
        settings.positive("decoder_sparse_step", int, 1),
    )
    dense = tuple(i for i in layers(settings) if i in plain or (i + 1) % step)
    normalize = settings.get("norm_topk_prob", bool, False)
    slides = settings.get("use_sliding_window", bool, False)
    return decoder(
        settings,
        windows=(optional(settings, "sliding_window", int) if slides else None,)
        * len(layers(settings)),
        qk_norm="head",
        experts=experts(settings, "moe_intermediate_size", normalize=normalize, dense_layers=dense),
        **biases(settings),
    )


QWEN2, QWEN3 = Family(_qwen2, _DEFAULTS), Family(_qwen3, _DEFAULTS | {"head_dim": 128})
QWEN3_MOE = Family(
    _qwen3_moe,
    _DEFAULTS
    | {"num_key_value_heads": 4, "intermediate_size": 6144, "moe_intermediate_size": 768}
    | {"num_local_experts": 128, "num_experts_per_tok": 8},
    {"gate": "router"},
)
