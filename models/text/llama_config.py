"""The shape of a Llama, Mistral, Qwen2 or Qwen3 model, from its config.json."""

import dataclasses
from collections.abc import Callable

import numpy as np

import pallas_kernels as pk
from models.files.json_config import Settings
from models.nn.layers import ACTIVATIONS, MAX_LAYERS


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    vocabulary: int
    context: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # One for each layer.
    tied: bool
    eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: tuple[float, ...] = (1.0,)  # One for all frequencies, or one for each.
    activation: pk.Activation = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @classmethod
    def parse(cls, settings: Settings) -> "LlamaConfig":
        """An absent key has the default that `transformers` gives it."""
        family = settings.get("model_type", str).lower()
        width = settings.positive("hidden_size", int)
        heads = settings.positive("num_attention_heads", int)
        kv_heads = settings.positive("num_key_value_heads", int, heads)
        if heads % kv_heads:
            raise settings.error(f"{heads} attention heads are no multiple of {kv_heads} K/V heads")
        head_dim = settings.positive(
            "head_dim", int, 128 if family == "qwen3" else width // heads, 4096
        )
        rope_theta, rope_scaling = _rope(settings, head_dim)
        bias = family in ("llama", "qwen3") and settings.get("attention_bias", bool, False)
        context = {"llama": 2048, "mistral": 131_072}.get(family, 32_768)
        return cls(
            vocabulary=settings.positive("vocab_size", int),
            context=settings.positive("max_position_embeddings", int, context),
            width=width,
            mlp_width=settings.positive("intermediate_size", int),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            windows=_windows(settings, family),
            tied=settings.get("tie_word_embeddings", bool, False),
            eps=settings.positive("rms_norm_eps", float, 1e-6),
            rope_theta=rope_theta,
            rope_scaling=rope_scaling,
            activation=settings.choice("hidden_act", ACTIVATIONS, "silu"),
            qkv_bias=bias or family == "qwen2",
            output_bias=bias,
            mlp_bias=family == "llama" and settings.get("mlp_bias", bool, False),
            qk_norm=family == "qwen3",
        )


def _windows(settings: Settings, family: str) -> tuple[int | None, ...]:
    layers = settings.positive("num_hidden_layers", int, most=MAX_LAYERS)
    enabled = family == "mistral" or settings.get("use_sliding_window", bool, False)
    if family == "llama" or not enabled or settings.values.get("sliding_window", 4096) is None:
        return (None,) * layers
    window = settings.positive("sliding_window", int, 4096)
    if family == "mistral":
        return (window,) * layers
    by_kind = {"full_attention": None, "sliding_attention": window}
    first = settings.get("max_window_layers", int, 28)
    kinds = settings.get("layer_types", list, [list(by_kind)[i >= first] for i in range(layers)])
    if len(kinds) != layers or any(kind not in list(by_kind) for kind in kinds):
        raise settings.error(f"layer_types must be {layers} times {' or '.join(by_kind)}")
    return tuple(by_kind[kind] for kind in kinds)


def _rope(settings: Settings, head_dim: int) -> tuple[float, tuple[float, ...]]:
    # transformers 5 saves rope_parameters; 4 saves rope_theta and rope_scaling.
    rope = settings.section(
        "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    )
    theta = rope.positive("rope_theta", float, settings.positive("rope_theta", float, 10_000.0))
    if any(s.get("partial_rotary_factor", float, 1.0) != 1 for s in (settings, rope)):
        raise settings.error("partial_rotary_factor is not supported")

    def llama3() -> np.ndarray:
        """Slows the slow pairs by the factor, keeps the fast ones, and blends between."""
        wavelengths = 2 * np.pi * theta ** (np.arange(0, head_dim, 2) / head_dim)
        turns = rope.positive("original_max_position_embeddings", int) / wavelengths
        bounds = [rope.positive(f"{end}_freq_factor", float) for end in ("low", "high")]
        return np.interp(turns, bounds, [1 / rope.positive("factor", float), 1])

    scalings: dict[str, Callable[[], np.ndarray]] = {
        "default": lambda: np.ones(1),
        "linear": lambda: np.ones(1) / rope.positive("factor", float),
        "llama3": llama3,
    }
    scaling = rope.choice("rope_type", scalings, rope.get("type", str, "default"))
    return theta, tuple(scaling().tolist())
