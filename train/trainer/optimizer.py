"""The Optax optimizer and its schedule."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from train.trainer.settings import Run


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


def build(run: Run) -> optax.GradientTransformation:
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
    betas = settings.beta1, settings.beta2
    return optax.chain(
        clip, optax.adamw(rate, *betas, weight_decay=settings.weight_decay, mask=matrices)
    )
