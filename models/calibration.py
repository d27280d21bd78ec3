"""Quantizes a model layer by layer, each for the inputs that it gets from the layers before."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from models.checkpoint import Checkpoint
from models.dropout import NO_DROPOUT
from models.linear import linears
from models.scheme import Scheme

_TOKENS_AT_ONCE = 2048
_IN_A_LAYER = r"\w+\.\d+\."


def calibrate(checkpoint: Checkpoint, scheme: Scheme, windows: np.ndarray) -> Iterator[int]:
    """Fills `checkpoint.model`, given tokens `[count, seq]`, and counts the layers as it goes.

    Only one layer's dense weights are in memory at a time.
    """
    model = checkpoint.read(only=f"(?!{_IN_A_LAYER})")
    names = {id(linear): name for name, linear in linears(model).items()}
    x, shared = model._start(jnp.asarray(windows), jnp.arange(windows.shape[1]))
    rows = max(_TOKENS_AT_ONCE // windows.shape[1], 1)
    batches = [x[first : first + rows] for first in range(0, len(x), rows)]
    del x
    for index, layer in enumerate(model._layers()):
        checkpoint.read(only=r"\w+" + re.escape(f".{index}."))
        moments: Any = None
        for batch in batches:
            moments = _add_moments(moments, layer, batch, shared)
        for name, linear in linears(layer).items():
            weight = f"{names[id(linear)]}.weight"
            if not jnp.isfinite(moments[name]).all():
                raise ValueError(f"the inputs of {weight} are not finite in {checkpoint.dtype}")
            stored = checkpoint.stored[weight].read()
            scheme.apply(weight, linear, stored, checkpoint.dtype, moments[name])
        batches = [_run(layer, batch, shared) for batch in batches]
        yield index + 1


@jax.jit
def _run(layer: Any, x: jax.Array, shared: tuple[Any, ...]) -> jax.Array:
    return layer(x, *shared, cache=None, dropout=NO_DROPOUT)[0]


@functools.partial(jax.jit, donate_argnums=0)
def _add_moments(total: Any, layer: Any, x: jax.Array, shared: tuple[Any, ...]) -> Any:
    """Adds `inputs.T @ inputs` for each of the layer's linear parts."""
    moments = {}

    def observe(name: str, inputs: jax.Array) -> None:
        rows = inputs.reshape(-1, inputs.shape[-1])
        product = jnp.matmul(rows.T, rows, precision="highest", preferred_element_type=jnp.float32)
        moments[name] = product + total[name] if total else product

    for name, linear in linears(layer).items():
        linear.observer = functools.partial(observe, name)
    layer(x, *shared, cache=None, dropout=NO_DROPOUT)
    return moments
