"""Gemma 4's experts, which run beside a dense MLP. Each of the two has its own norms."""

import dataclasses

import jax
import jax.numpy as jnp

from models.nn.branch import Branch
from models.nn.experts import ExpertsSpec, Routing
from models.nn.layers import Init, RMSNorm
from models.nn.mlp import MLP, MLPSpec


@dataclasses.dataclass(frozen=True)
class MLPWithExpertsSpec:
    dense: MLPSpec
    experts: ExpertsSpec
    eps: float

    def build(self, width: int, init: Init) -> "MLPWithExperts":
        return MLPWithExperts(self, width, init)

    def share(self, devices: int) -> "MLPWithExpertsSpec":
        return MLPWithExpertsSpec(self.dense.share(devices), self.experts.share(devices), self.eps)

    def floats_per_token(self, width: int) -> int:
        return self.dense.floats_per_token(width) + self.experts.floats_per_token(width)


class MLPWithExperts(MLP):
    def __init__(self, spec: MLPWithExpertsSpec, width: int, init: Init) -> None:
        super().__init__(spec.dense, width, init)
        self.dense_output_norm = RMSNorm(width, spec.eps, init)
        self.mixture = spec.experts.build(width, init)
        self.mixture_input_norm = RMSNorm(width, spec.eps, init)
        self.mixture_output_norm = RMSNorm(width, spec.eps, init)
        self.router_scale = init.full(
            width, 1
        )  # The router has a norm of its own, with this scale.
        self.expert_scales = init.full(spec.experts.count, 1)

    def __call__(self, x: jax.Array, branch: Branch) -> tuple[jax.Array, Routing]:
        assert branch.output_norm
        hidden, skip = self.hidden_units(x, branch)
        dense = self.dense_output_norm(self.down_proj(hidden))
        norm = self.mixture_input_norm.fused
        scale = self.router_scale[...].astype(jnp.float32) * x.shape[-1] ** -0.5
        chosen, shares, routing = self.mixture.route(x, (scale, norm[1]))
        scales = self.expert_scales[...].astype(jnp.float32)[None, None, None]
        is_chosen = chosen[..., None] == jnp.arange(scales.size).reshape(scales.shape)
        shares *= jnp.where(is_chosen, scales, 0).sum(axis=3)
        both = self.mixture_output_norm(self.mixture.mix(x, chosen, shares, norm), dense)
        return branch.dropout.branch(branch.output_norm, both, skip), routing
