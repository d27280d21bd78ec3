"""Everything in which the decoder's families differ."""

import dataclasses
from typing import Literal

import pallas_kernels as pk
from models.nn.experts import ExpertsConfig
from models.text.rope import RopeConfig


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
    rope: RopeConfig
    local_rope: RopeConfig | None = None  # For the layers with a window, if they have their own.
    no_rope_layers: tuple[int, ...] = ()
    eps: float = 1e-6
    activation: pk.Activation = "silu"
    experts: ExpertsConfig | None = None  # They need `pre_norms`, and no `post_norms`.

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    joins_projections: bool = False  # q, k and v have one weight, and so have the gate and up.

    pre_norms: bool = True  # Of each branch's input.
    post_norms: bool = False  # Of its output.
    qk_norm: Literal["head", "token"] | None = None  # What one norm covers.

    attention_scale: float | None = None  # By default `head_dim ** -0.5`.
    attention_softcap: float | None = None
    attention_sinks: bool = False
    embedding_scale: float = 1
    branch_scale: float = 1  # It needs `pre_norms`.
    logit_scale: float = 1
    logit_softcap: float | None = None
