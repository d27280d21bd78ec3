"""Shape arithmetic and checks that the ops share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def pad_to_multiple(x: jax.Array, *multiples: int) -> jax.Array:
    """Pads the last axes with zeros up to the given multiples; free if they already fit."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    padding = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, padding) if any(after for _, after in padding) else x


def check_shape(op: str, name: str, x: Any, *allowed: tuple[int, ...]) -> None:
    if x is not None and x.shape not in allowed:
        expected = " or ".join(map(str, allowed))
        raise ValueError(f"{op}: {name} must have shape {expected}, not {x.shape}")


def check_pair(op: str, name: str, value: Any, form: str) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{op}: {name} must be a pair {form}")


def checked_integers(op: str, name: str, values: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    array = jnp.asarray(values)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be integers, not {array.dtype}")
    check_shape(op, name, array, shape)
    return array.astype(jnp.int32)


def check_same_float_dtype(op: str, **operands: Any) -> None:
    first, *others = operands.values()
    if not jnp.issubdtype(first.dtype, jnp.floating) or any(x.dtype != first.dtype for x in others):
        found = ", ".join(f"{name} is {x.dtype}" for name, x in operands.items())
        raise TypeError(f"{op}: operands must share one floating-point dtype, but {found}")
