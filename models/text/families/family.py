"""What a family is, and the keys of config.json that most of them share."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from models.files.json_config import Settings
from models.nn.experts import ExpertsConfig
from models.nn.layers import ACTIVATIONS, MAX_LAYERS
from models.text.llama import Llama
from models.text.llama_config import LlamaConfig
from models.text.rope import ORIGINAL, RopeConfig

_MOST_EXPERTS, _MOST_CHOSEN = 1024, 64


@dataclasses.dataclass(frozen=True)
class Family:
    parse: Callable[[Settings], Any]  # Gives the model's config.
    # What transformers takes an absent key to be. A key that holds null is not absent.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The model's names for modules that the checkpoint calls otherwise.
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    prefixes: tuple[str, ...] = ("model.",)  # Of stored names. The first is the one we write.
    unused: str = r".*\.rotary_emb\.inv_freq"  # Stored tensors that the model has no need of.
    norm_offset: float = 0  # Added to the stored scale of each norm.
    text_part: Callable[[Settings], Settings] = lambda settings: settings  # Of config.json.
    model: Any = Llama
    # How it writes its experts: see `models.checkpoint.experts`.
    experts: Literal["separate", "numbered", "granite", "interleaved"] = "separate"

    def config(self, settings: Settings) -> Any:
        settings.refuse("use_bidirectional_attention", "add_cross_attention", "per_layer_config")
        if not settings.get("is_causal", bool, True):
            raise settings.error("is_causal false is not supported")
        return self.parse(Settings({**self.defaults, **settings.values}, settings.source))

    def own_name(self, stored: str) -> str | None:
        """A tensor's name in the model, or None if it is unused."""
        if re.fullmatch(self.unused, stored):
            return None
        prefix = max((p for p in ("", *self.prefixes) if stored.startswith(p)), key=len)
        return _renamed(stored.removeprefix(prefix), self.renames)

    def stored_name(self, own: str) -> str:
        name = _renamed(own, {ours: theirs for theirs, ours in self.renames.items()})
        return name if name.startswith("lm_head.") else self.prefixes[0] + name

    def offset(self, own: str) -> float:
        return self.norm_offset if own.endswith("norm.weight") else 0


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    return ".".join(renames.get(part, part) for part in name.split("."))


def decoder(settings: Settings, rope: Settings | None = None, **changes: Any) -> LlamaConfig:
    """From the keys that Llama has, less its biases. `rope` replaces `rope_settings(settings)`."""
    width, heads = (settings.positive(key, int) for key in ("hidden_size", "num_attention_heads"))
    kv_heads = settings.positive("num_key_value_heads", int, heads)
    if heads % kv_heads:
        raise settings.error(f"{heads} attention heads are no multiple of {kv_heads} K/V heads")
    head_dim = settings.positive("head_dim", int, width // heads, 4096)
    context, rope = (
        settings.positive("max_position_embeddings", int),
        rope or rope_settings(settings),
    )
    share = rope.positive("partial_rotary_factor", float, 1, most=1)
    if not changes.pop("rotates_a_part", False) and share != 1:
        raise settings.error("partial_rotary_factor is not supported for this model_type")
    rope_config = RopeConfig.parse(rope, int(head_dim * share), context)
    usual = LlamaConfig(
        vocabulary=settings.positive("vocab_size", int),
        context=max(context, rope_config.context),
        width=width,
        mlp_width=settings.positive("intermediate_size", int),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=(None,) * len(layers(settings)),
        tied=settings.get("tie_word_embeddings", bool, False),
        rope=rope_config,
        eps=settings.positive("rms_norm_eps", float, 1e-6),
        activation=changes.get("activation") or settings.choice("hidden_act", ACTIVATIONS, "silu"),
    )
    return dataclasses.replace(usual, **changes)


def layers(settings: Settings) -> range:
    return range(settings.positive("num_hidden_layers", int, most=MAX_LAYERS))


def biases(settings: Settings, mlp: bool = False) -> dict[str, Any]:
    """From `attention_bias`, and from `mlp_bias` if the family has that key."""
    attention, mlp = (
        settings.get("attention_bias", bool, False),
        mlp and settings.get("mlp_bias", bool, False),
    )
    return {"qkv_bias": attention, "output_bias": attention, "mlp_bias": mlp}


def experts(
    settings: Settings, width_key: str = "intermediate_size", **others: Any
) -> ExpertsConfig:
    """transformers takes either name for their number."""
    key = "num_experts" if settings.values.get("num_experts") else "num_local_experts"
    count = settings.positive(key, int, most=_MOST_EXPERTS)
    chosen = settings.positive("num_experts_per_tok", int, most=min(count, _MOST_CHOSEN))
    return ExpertsConfig(count, chosen, settings.positive(width_key, int), **others)


def optional[T: (int, float)](settings: Settings, key: str, kind: type[T]) -> T | None:
    return None if settings.values.get(key) is None else settings.positive(key, kind)


def windows(settings: Settings, sliding: Iterable[bool]) -> tuple[int | None, ...]:
    """`sliding` says which layers have `sliding_window`, unless `layer_types` does."""
    by_kind = {
        "full_attention": None,
        "sliding_attention": optional(settings, "sliding_window", int),
    }
    usual = [list(by_kind)[each] for each in sliding]
    kinds = settings.get("layer_types", list, usual)
    if len(kinds) != len(usual) or any(kind not in list(by_kind) for kind in kinds):
        raise settings.error(f"layer_types must be {len(usual)} times {' or '.join(by_kind)}")
    return tuple(by_kind[kind] for kind in kinds)


def rope_settings(settings: Settings, theta: float = 10_000.0) -> Settings:
    """transformers 5 saves `rope_parameters`. 4 saves `rope_scaling`, and the rest beside it."""
    key = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    own, beside = settings.section(key), settings.values
    values = {key: beside.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values["rope_theta"] = values["rope_theta"] or theta
    values |= {**own.values, ORIGINAL: beside.get(ORIGINAL) or own.values.get(ORIGINAL)}
    return Settings(values, own.source)
