"""The programs that run on the device. Each size of picture compiles its own."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from models.diffusion.autoencoder import Autoencoder
from models.diffusion.denoiser import Denoiser
from models.diffusion.pipeline import Pipeline
from models.diffusion.text_encoder import TextEncoder

type Progress = Callable[[range], Iterable[int]]


class Programs:
    def __init__(self, pipeline: Pipeline) -> None:
        self.describe = _bound(TextEncoder.__call__, pipeline.text_encoder)
        self._step = _bound(_step, pipeline.denoiser)
        self._schedule = pipeline.schedule
        self.encode = _bound(_encode, pipeline.autoencoder)
        self.decode = _bound(_decode, pipeline.autoencoder)

    def denoised(
        self, tokens: Any, references: Any, texts: Any, job: Any, progress: Progress
    ) -> jax.Array:
        """Runs the job's steps. The last is still running when it returns."""
        levels = self._schedule.levels(job.steps, tokens.shape[0] * tokens.shape[1])
        times = levels * np.float32(self._schedule.full_time)
        changes = np.diff(levels)
        for i in progress(range(job.steps)):
            numbers = times[i], changes[i], np.float32(job.guidance)
            following = self._step(tokens, references, texts, *numbers)
            # This keeps the progress true, while the device already has the next step.
            jax.block_until_ready(tokens)
            tokens = following
        return tokens


def _bound(function: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """Jits a function of a model. The weights are flattened once, which saves Python per call."""
    weights, structure = jax.tree.flatten(model)
    program = jax.jit(
        lambda weights, *others: function(jax.tree.unflatten(structure, weights), *others)
    )
    return functools.partial(program, weights)


@functools.partial(jax.jit, static_argnums=1)
def noise(seed: Any, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="threefry2x32"), shape, jnp.float32)


def _step(
    denoiser: Denoiser,
    tokens: Any,
    references: Any,
    texts: Any,
    time: Any,
    change: Any,
    guidance: Any,
) -> jax.Array:
    """Takes one Euler step. A second text is the empty prompt, from which guidance moves away."""
    velocity, *unguided = (denoiser([tokens, *references], text, time) for text in texts)
    for other in unguided:
        velocity = other + guidance * (velocity - other)
    return tokens + change * velocity


def _encode(autoencoder: Autoencoder, pixels: jax.Array) -> jax.Array:
    return autoencoder.encode(pixels.astype(jnp.float32) / 127.5 - 1)


def _decode(autoencoder: Autoencoder, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the pixels as bytes, and whether all were finite."""
    pixels = autoencoder.decode(tokens).astype(jnp.float32)
    return jnp.round((pixels.clip(-1, 1) + 1) * 127.5).astype(jnp.uint8), jnp.isfinite(pixels).all()
