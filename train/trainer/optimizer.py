"""The Optax optimizer and its schedule."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from train.trainer.settings import Optimizer, Run

_ADAMW_RMS = 0.2  # Of a typical update. Scaled to it, Muon takes AdamW's learning rates.


def learning_rate(run: Run, step: Any) -> jax.Array:
    """For the update that follows `step` earlier ones. Even the first has a rate above 0."""
    settings, warmup = run.optimizer, run.optimizer.warmup_steps
    step = jnp.asarray(step, jnp.float32)
    peak, floor = settings.learning_rate, settings.min_learning_rate
    floor = peak / 10 if floor is None else floor
    progress = jnp.clip(
        (step - warmup) / max((settings.decay_steps or run.steps) - warmup, 1), 0, 1
    )
    decayed = floor + (peak - floor) * (1 + jnp.cos(jnp.pi * progress)) / 2
    return jnp.where(step < warmup, peak * (step + 1) / (warmup + 1), decayed)


def build(run: Run, hidden_matrices: Collection[str]) -> optax.GradientTransformation:
    """The state's structure depends only on the optimizer's name, as checkpoints need."""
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
        """A convolution is one matrix from its patches. Each expert has a matrix of its own."""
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
        """Optax's matmuls name no sharding for their results, so XLA chooses it."""
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (gradients, state))
        return jax.sharding.auto_axes(muon.update, out_sharding=shardings)(
            gradients, state, weights
        )

    return optax.GradientTransformation(muon.init, update)
