"""The description of a language model, with a spec for each of its layers."""

import dataclasses
from typing import Literal

from models.nn.experts import ExpertsSpec
from models.nn.mlp import MLPSpec
from models.text.mixers import MixerSpec
from models.text.rope import RopeConfig
from models.text.state import Paged, PerSlot

type Norms = Literal["before", "after", "both"]  # Where each residual branch has a norm.


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: MLPSpec | ExpertsSpec  # Experts need `norms` to be "before".
    norms: Norms = "before"

    def share(self, devices: int) -> "LayerSpec":
        return LayerSpec(self.mixer.share(devices), self.mlp.share(devices), self.norms)


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    context: int
    width: int
    layers: tuple[LayerSpec, ...]
    tied: bool = True  # Whether the head is the embedding.
    eps: float = 1e-6
    embedding_scale: float = 1
    branch_scale: float = 1  # Multiplies each branch's result. It needs norms before the branches.
    logit_scale: float = 1
    logit_softcap: float | None = None
    drafting_head: LayerSpec | None = None  # Its layer, whose state must be like one of the others.

    @property
    def ropes(self) -> tuple[RopeConfig, ...]:
        """The distinct RoPEs of the layers."""
        return tuple(dict.fromkeys(each.mixer.rope for each in self.layers if each.mixer.rope))

    @property
    def paged_specs(self) -> tuple[Paged, ...]:
        """The distinct paged states of the layers. The engine has a pool for each, in this order.

        A model with none gets pages of no size, by which the engine still finds shared prefixes.
        """
        states = dict.fromkeys(each.mixer.state for each in self.layers)
        return tuple(state for state in states if isinstance(state, Paged)) or (Paged(()),)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(each.mixer.state, PerSlot) for each in self.layers)

    def share(self, devices: int) -> "DecoderConfig":
        """Returns the config of one device's share of the layers."""
        layers = tuple(each.share(devices) for each in self.layers)
        head = self.drafting_head and self.drafting_head.share(devices)
        return dataclasses.replace(self, layers=layers, drafting_head=head)
