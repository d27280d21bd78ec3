"""The programs that run on the device. Each size of picture compiles its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from models.diffusion.autoencoder import Autoencoder
from models.diffusion.denoiser import Denoiser
from models.diffusion.pipeline import Pipeline
from models.diffusion.text_encoder import TextEncoder


class Programs:
    def __init__(self, pipeline: Pipeline) -> None:
        self.describe = _bound(TextEncoder.__call__, pipeline.text_encoder)
        self.step = _bound(_step, pipeline.denoiser)
        self.encode = _bound(_encode, pipeline.autoencoder)
        self.decode = _bound(_decode, pipeline.autoencoder)


def _bound(function: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """Passing flat weights costs far less Python on each call than passing the model."""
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
    """One Euler step. A second text is the empty prompt, from which guidance moves away."""
    velocity, *unguided = (denoiser([tokens, *references], text, time) for text in texts)
    for other in unguided:
        velocity = other + guidance * (velocity - other)
    return tokens + change * velocity


def _encode(autoencoder: Autoencoder, pixels: jax.Array) -> jax.Array:
    return autoencoder.encode(pixels.astype(jnp.float32) / 127.5 - 1)


def _decode(autoencoder: Autoencoder, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The pixels as bytes, and whether all were finite."""
    pixels = autoencoder.decode(tokens).astype(jnp.float32)
    return jnp.round((pixels.clip(-1, 1) + 1) * 127.5).astype(jnp.uint8), jnp.isfinite(pixels).all()
