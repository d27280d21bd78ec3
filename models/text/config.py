"""The description of a language model, with a spec for each of its layers."""

import dataclasses
from typing import Literal

import pallas_kernels as pk
from models.nn.experts import ExpertsSpec
from models.nn.mlp import MLPSpec
from models.nn.mlp_with_experts import MLPWithExpertsSpec
from models.text.mixers import MixerSpec
from models.text.rope import RopeConfig
from models.text.state import Paged, PerSlot, SharedWith

type Norms = Literal["before", "after", "both"]  # Where each residual branch has a norm.
type FeedForwardSpec = MLPSpec | ExpertsSpec | MLPWithExpertsSpec


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: FeedForwardSpec  # `ExpertsSpec` needs `norms` to be "before".
    norms: Norms = "before"

    def share(self, devices: int) -> "LayerSpec":
        return LayerSpec(self.mixer.share(devices), self.mlp.share(devices), self.norms)


@dataclasses.dataclass(frozen=True)
class LayerInputs:
    """The sizes of per-layer embeddings. See `layer_inputs.py`."""

    vocabulary: int
    width: int
    activation: pk.Activation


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
    layer_inputs: LayerInputs | None = None
    scales_layers: bool = False  # Whether each layer multiplies the stream by a stored constant.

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

    @property
    def stateless_layers(self) -> int:
        """How many of the last layers store nothing. No later token depends on their results."""
        stores = [not isinstance(each.mixer.state, SharedWith) for each in reversed(self.layers)]
        return [*stores, True].index(True)

    def share(self, devices: int) -> "DecoderConfig":
        """Returns the config of one device's share of the layers."""
        layers = tuple(each.share(devices) for each in self.layers)
        head = self.drafting_head and self.drafting_head.share(devices)
        return dataclasses.replace(self, layers=layers, drafting_head=head)
