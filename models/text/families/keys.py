"""Reads the keys of config.json that most families share, into the specs of their layers."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pallas_kernels as pk
from models.files.json_config import Settings
from models.nn.experts import ExpertsSpec
from models.nn.layers import ACTIVATIONS, MAX_LAYERS
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig, FeedForwardSpec, LayerSpec, Norms
from models.text.mixers import MixerSpec
from models.text.mixers.attention import AttentionSpec
from models.text.rope import ORIGINAL, RopeConfig

_MOST_EXPERTS = 1024
_MOST_CHOSEN = 64
# Keys of a multimodal config that apply to its language model.
_SHARED = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "quantization_config",
    "tie_word_embeddings",
)


def decoder(
    settings: Settings,
    mixers: MixerSpec | Sequence[MixerSpec],
    mlps: FeedForwardSpec | Sequence[FeedForwardSpec],
    norms: Norms = "before",
    **others: Any,
) -> DecoderConfig:
    """Returns a model's config. Mixers and MLPs are one spec for all layers, or one for each."""
    count = len(layers(settings))
    mixers = mixers if isinstance(mixers, Sequence) else [mixers] * count
    mlps = mlps if isinstance(mlps, Sequence) else [mlps] * count
    stretched = [mixer.rope.context for mixer in mixers if mixer.rope]
    return DecoderConfig(
        vocabulary=settings.positive("vocab_size", int),
        context=max([settings.positive("max_position_embeddings", int), *stretched]),
        width=settings.positive("hidden_size", int),
        layers=tuple(LayerSpec(*pair, norms) for pair in zip(mixers, mlps, strict=True)),
        tied=settings.get("tie_word_embeddings", bool, False),
        eps=eps_of(settings),
        **others,
    )


def text_part(
    model_type: str, architecture: str, text_type: str = ""
) -> Callable[[Settings], Settings]:
    """Returns a `Family.text_part` for a `model_type` whose checkpoints also read images."""

    def find(settings: Settings) -> Settings:
        if settings.get("model_type", str).lower() != model_type:
            return settings
        outer = {key: value for key in _SHARED if (value := settings.values.get(key)) is not None}
        kind = {"model_type": text_type or f"{model_type}_text", "architectures": [architecture]}
        return Settings(
            {**settings.section("text_config").values, **outer, **kind}, settings.source
        )

    return find


def layers(settings: Settings) -> range:
    return range(settings.positive("num_hidden_layers", int, most=MAX_LAYERS))


def attention(
    settings: Settings, rope: Settings | None = None, rotates_a_part: bool = False, **others: Any
) -> AttentionSpec:
    """Reads the sizes and the RoPE. `rope` replaces `rope_settings(settings)`."""
    width = settings.positive("hidden_size", int)
    heads = settings.positive("num_attention_heads", int)
    kv_heads = settings.positive("num_key_value_heads", int, heads)
    if heads % kv_heads:
        raise settings.error(f"{heads} attention heads are no multiple of {kv_heads} K/V heads")
    head_dim = settings.positive("head_dim", int, width // heads, 4096)
    context = settings.positive("max_position_embeddings", int)
    rope = rope or rope_settings(settings)
    share = rope.positive("partial_rotary_factor", float, 1, most=1)
    if rope.get("rope_type", str, "") == "proportional":  # Its other pairs have a frequency of 0.
        share = 1
    if share != 1 and not rotates_a_part:
        raise settings.error("partial_rotary_factor is not supported for this model_type")
    parsed = RopeConfig.parse(rope, int(head_dim * share), context)
    return AttentionSpec(heads, kv_heads, head_dim, parsed, qk_norm_eps=eps_of(settings), **others)


def attention_biases(settings: Settings) -> dict[str, Any]:
    """Reads `attention_bias`, as options of `attention`."""
    return dict.fromkeys(("qkv_bias", "output_bias"), settings.get("attention_bias", bool, False))


def rope_settings(settings: Settings, theta: float = 10_000.0) -> Settings:
    """Returns RoPE's keys as transformers 5 saves them, in `rope_parameters`.

    transformers 4 saves `rope_scaling`, and the other keys beside it.
    """
    key = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    own = settings.section(key)
    beside = settings.values
    values = {key: beside.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values["rope_theta"] = values["rope_theta"] or theta
    values |= {**own.values, ORIGINAL: beside.get(ORIGINAL) or own.values.get(ORIGINAL)}
    return Settings(values, own.source)


def windows(settings: Settings, sliding: Iterable[bool]) -> list[int | None]:
    """Returns each layer's window. `sliding` says which have one, unless `layer_types` does."""
    window = optional(settings, "sliding_window", int)
    return by_layer_type(settings, {"full_attention": None, "sliding_attention": window}, sliding)


def by_layer_type[T](
    settings: Settings, by_kind: Mapping[str, T], indices: Iterable[int], key: str = "layer_types"
) -> list[T]:
    """Returns each layer's entry of `by_kind`, by the list at `key`, or else by these `indices`."""
    usual = [list(by_kind)[index] for index in indices]
    kinds = settings.get(key, list, usual)
    if len(kinds) != len(usual) or any(kind not in list(by_kind) for kind in kinds):
        raise settings.error(f"{key} must be {len(usual)} times {' or '.join(by_kind)}")
    return [by_kind[kind] for kind in kinds]


def with_windows(spec: AttentionSpec, windows: Iterable[int | None]) -> list[AttentionSpec]:
    return [dataclasses.replace(spec, window=window) for window in windows]


def mlp(settings: Settings, activation: pk.Activation | None = None, **others: Any) -> MLPSpec:
    width = settings.positive("intermediate_size", int)
    return MLPSpec(width, activation or activation_of(settings), **others)


def mlp_bias(settings: Settings) -> bool:
    return settings.get("mlp_bias", bool, False)


def experts(
    settings: Settings,
    width_key: str = "intermediate_size",
    activation: pk.Activation | None = None,
    chosen_key: str = "num_experts_per_tok",
    **others: Any,
) -> ExpertsSpec:
    names = "num_experts", "n_routed_experts"  # transformers has three for the number of experts.
    key = next((name for name in names if settings.values.get(name)), "num_local_experts")
    count = settings.positive(key, int, most=_MOST_EXPERTS)
    chosen = settings.positive(chosen_key, int, most=min(count, _MOST_CHOSEN))
    width = settings.positive(width_key, int)
    return ExpertsSpec(count, chosen, width, activation or activation_of(settings), **others)


def optional[T: (int, float)](settings: Settings, key: str, kind: type[T]) -> T | None:
    return None if settings.values.get(key) is None else settings.positive(key, kind)


def activation_of(settings: Settings) -> pk.Activation:
    return settings.choice("hidden_act", ACTIVATIONS, "silu")


def eps_of(settings: Settings) -> float:
    return settings.positive("rms_norm_eps", float, 1e-6)
