"""The activations' names, and the activations in plain XLA."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

Activation = Literal["relu", "silu", "gelu", "gelu_exact"]

ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
}


def check_activation(op: str, activation: Activation | None, *also_allowed: None) -> None:
    if activation not in (known := (*ACTIVATIONS, *also_allowed)):
        raise ValueError(f"{op}: activation must be one of {known}, not {activation!r}")


@functools.partial(jax.jit, static_argnames="activation")
def activate(*operands: jax.Array, activation: Activation) -> jax.Array:
    """Returns `activation(gate) * up`, as `[rows, width]`.

    Each operand is `[rows, parts, width]`. The first of all their parts is the gate, and the
    second, if there is one, is `up`.
    """
    dtype = operands[0].dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    gate, *ups = (x[:, part].astype(wide) for x in operands for part in range(x.shape[1]))
    return functools.reduce(jnp.multiply, ups, ACTIVATIONS[activation](gate)).astype(dtype)
