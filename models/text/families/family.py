"""A family maps one kind of checkpoint onto a model."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from models.files.json_config import Settings
from models.nn.layers import Init
from models.text.base import LanguageModel
from models.text.config import DecoderConfig, LayerSpec
from models.text.llama import Llama

type ExpertLayout = Literal["separate", "numbered", "granite", "stacked", "turned", "interleaved"]

_USUALLY_REFUSED = "use_bidirectional_attention", "add_cross_attention", "per_layer_config"


@dataclasses.dataclass(frozen=True)
class Family:
    parse: Callable[[Settings], DecoderConfig]
    # What transformers takes an absent key to be. A key that holds null is not absent.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The model's names for modules that the checkpoint calls otherwise. Either may have dots.
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    prefixes: tuple[str, ...] = ("model.",)  # Stored names start with one. We write the first.
    unused: str = r".*\.rotary_emb\.inv_freq"  # Stored tensors that the model has no need of.
    norm_offset: float = 0  # Added to the stored scale of each norm.
    plain_norms: tuple[str, ...] = ()  # How the names end of those that get no offset.
    # Finds the language model's part of config.json.
    text_part: Callable[[Settings], Settings] = lambda settings: settings
    place_in_whole: str = "model.language_model."  # Its name in transformers' multimodal model.
    model: Callable[[DecoderConfig, Init], LanguageModel] = Llama
    # How it writes its experts: see `models.checkpoint.experts`.
    experts: ExpertLayout = "separate"
    # Whether transformers reads its compressed-tensors. If not, it makes those layers random.
    opens_compressed: bool = True
    # Gives the layer of the drafting head, if its checkpoints may have one under `mtp.`.
    drafting_head: Callable[[DecoderConfig], LayerSpec | None] | None = None
    reads: tuple[str, ...] = ()  # Keys that it handles, and that the other families refuse.
    # Adapts the family to one config, where the tensors' names depend on that.
    tailor: Callable[["Family", Settings], "Family"] = lambda family, _: family

    def completed(self, settings: Settings) -> Settings:
        """Returns the settings with the defaults for absent keys."""
        return Settings({**self.defaults, **settings.values}, settings.source)

    def config(self, settings: Settings) -> DecoderConfig:
        settings.refuse(*(key for key in _USUALLY_REFUSED if key not in self.reads))
        if not settings.get("is_causal", bool, True):
            raise settings.error("is_causal false is not supported")
        return self.parse(self.completed(settings))

    def with_drafting_head(self, config: DecoderConfig) -> DecoderConfig:
        layer = self.drafting_head(config) if self.drafting_head else None
        return dataclasses.replace(config, drafting_head=layer)

    def own_name(self, stored: str) -> str | None:
        """Returns a stored tensor's name in the model, or None if it is unused."""
        if re.fullmatch(self.unused, stored):
            return None
        prefix = max((p for p in ("", *self.prefixes) if stored.startswith(p)), key=len)
        return renamed(stored.removeprefix(prefix), self.renames)

    def stored_name(self, own: str) -> str:
        name = renamed(own, {ours: theirs for theirs, ours in self.renames.items()})
        return name if name.startswith(("lm_head.", "mtp.")) else self.prefixes[0] + name

    def offset(self, own: str) -> float:
        is_offset = own.endswith("norm.weight") and not own.endswith(self.plain_norms)
        return self.norm_offset if is_offset else 0


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """Replaces whole parts of a dotted name. The longest match wins."""
    if not renames:
        return name
    choices = "|".join(map(re.escape, sorted(renames, key=len, reverse=True)))
    return re.sub(rf"(?<![^.])({choices})(?![^.])", lambda found: renames[found[0]], name)
