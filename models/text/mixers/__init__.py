"""Mixers: the part of a decoder layer that mixes information between tokens.

Each kind is one file with a spec and a module. The model, the engine, the trainer and tensor
parallelism know a mixer only through the two protocols below.
"""

from typing import Protocol, Self

import jax

from models.nn.branch import Branch
from models.nn.layers import Init
from models.text.rope import RopeConfig
from models.text.state import State, StateSpec
from models.text.step import Step


class Mixer(Protocol):
    """A Flax module, which keeps its spec in the attribute `spec`."""

    def __call__(
        self, x: jax.Array, branch: Branch, step: Step, state: State
    ) -> tuple[jax.Array, State]:
        """Returns the residual stream `x[batch, seq, width]` after this branch, and the state."""


class MixerSpec(Protocol):
    """A frozen dataclass. Layers with equal specs are traced and lowered once.

    One whose temporaries are far wider than the model says so in `floats_per_token`.
    """

    @property
    def name(self) -> str:
        """The module's attribute in its layer, and so a part of its parameters' names."""

    @property
    def state(self) -> StateSpec:
        """What the mixer keeps between steps."""

    @property
    def rope(self) -> RopeConfig | None:
        """The RoPE whose tables the mixer reads from `Step.ropes`."""

    def build(self, width: int, init: Init) -> Mixer:
        """Returns the module, with fresh weights."""

    def share(self, devices: int) -> Self:
        """Returns the spec of one device's share, or raises a ValueError that says why not."""

    def flops_per_token(self, context: int) -> int:
        """Returns the operations of a forward pass, without those of the linear layers."""
