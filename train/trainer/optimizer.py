"""The Optax optimizer and its schedule."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from train.trainer.settings import Optimizer, Run

# The RMS of AdamW's typical update. Scaled to it, Muon takes AdamW's learning rates.
_ADAMW_RMS = 0.2


def learning_rate(run: Run, step: Any) -> jax.Array:
    """Returns the rate of the update after `step` earlier ones. Even the first is above 0."""
    settings = run.optimizer
    peak = settings.learning_rate
    warmup = settings.warmup_steps
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=peak / (warmup + 1),
        peak_value=peak,
        warmup_steps=warmup,
        decay_steps=max(settings.decay_steps or run.steps, warmup + 1),
        end_value=peak / 10 if settings.min_learning_rate is None else settings.min_learning_rate,
    )
    return jnp.asarray(schedule(jnp.asarray(step, jnp.float32)))


def build(run: Run, hidden_matrices: Collection[str]) -> optax.GradientTransformation:
    """Returns the optimizer.

    Its state's structure depends only on its name, as checkpoints need.
    """
    settings = run.optimizer

    def rate(step: Any) -> jax.Array:
        return learning_rate(run, step)

    def matrices(weights: Any) -> Any:
        return jax.tree.map(lambda weight: weight.ndim > 1, weights)

    clip = optax.clip_by_global_norm(settings.clip or math.inf)
    if settings.name.lower() == "sgd":
        decay = optax.add_decayed_weights(settings.weight_decay, matrices)
        return optax.chain(
            clip, optax.trace(settings.beta1), decay, optax.scale_by_learning_rate(rate)
        )
    if settings.name.lower() == "muon":
        return optax.chain(clip, _muon(rate, settings, hidden_matrices))
    betas = settings.beta1, settings.beta2
    return optax.chain(
        clip, optax.adamw(rate, *betas, weight_decay=settings.weight_decay, mask=matrices)
    )


def _muon(
    rate: optax.Schedule, settings: Optimizer, hidden: Collection[str]
) -> optax.GradientTransformation:
    def axes(weight: Any) -> optax.contrib.MuonDimensionNumbers:
        """Treats a convolution as one matrix from its patches, and each expert as a matrix."""
        is_convolution = getattr(weight, "ndim", 0) == 4
        return optax.contrib.MuonDimensionNumbers((0, 1, 2) if is_convolution else -2, -1)

    muon = optax.contrib.muon(
        rate,
        weight_decay=settings.weight_decay,
        adam_b1=settings.beta1,
        adam_b2=settings.beta2,
        muon_weight_dimension_numbers=lambda weights: {
            name: axes(w) if name in hidden else None for name, w in weights.items()
        },
        consistent_rms=_ADAMW_RMS,
    )

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        """Lets XLA choose the sharding of Optax's matmuls, which name none."""
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (gradients, state))
        return jax.sharding.auto_axes(muon.update, out_sharding=shardings)(
            gradients, state, weights
        )

    return optax.GradientTransformation(muon.init, update)
