"""The kernels of the stand-alone activations. Operands are as in `reference.activate`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.activation import formulas
from pallas_kernels.activation.reference import Activation
from pallas_kernels.gpu import elementwise
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.gpu.registers import Registers
from pallas_kernels.target import Target

type _Arrays = tuple[jax.Array, ...]


@functools.partial(jax.jit, static_argnames=("activation", "target", "vectors"))
def activate(
    *operands: jax.Array, activation: Activation, target: Target, vectors: int = 2
) -> jax.Array:
    def body(tile: Registers, where: _Arrays, inputs: Sequence[Ref], out: Ref) -> None:
        gate, *ups = (tile.load(*part).astype(jnp.float32) for part in _parts(inputs, where))
        y = functools.reduce(jnp.multiply, ups, formulas.activate(activation, gate))
        tile.store(out, *where, value=y)

    result = jax.ShapeDtypeStruct(operands[0].shape[::2], operands[0].dtype)
    options: Any = {"name": activation, "out_type": result, "over": result, "vectors": vectors}
    return elementwise.launch(body, target, **options)(operands)


def activate_and_save(*operands: jax.Array, **options: Any) -> tuple[jax.Array, _Arrays]:
    return activate(*operands, **options), operands


@functools.partial(jax.jit, static_argnames=("activation", "target"))
def gradients(
    operands: _Arrays, cotangent: jax.Array, *, activation: Activation, target: Target
) -> _Arrays:
    def body(tile: Registers, where: _Arrays, inputs: Sequence[Ref], d_y: Ref, *out: Ref) -> None:
        places = (d_y, *where), *_parts(inputs, where)
        values = (tile.load(*place).astype(jnp.float32) for place in places)
        results = formulas.pulled_back(activation, *values)
        for place, result in zip(_parts(out, where), results, strict=True):
            tile.store(*place, value=result)

    kernel = elementwise.launch(
        body,
        target,
        name=f"{activation}_backward",
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands),
        over=jax.ShapeDtypeStruct(cotangent.shape, cotangent.dtype),
        vectors=1,
    )
    return tuple(kernel(operands, cotangent))


def _parts(refs: Sequence[Ref], where: _Arrays) -> list[tuple[Any, ...]]:
    row, column = where
    return [(ref, row, part, column) for ref in refs for part in range(ref.shape[1])]
