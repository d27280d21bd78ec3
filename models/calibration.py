"""Quantizes a model's linear layers in order, each to make up for the errors of those before it.

The same text runs through the dense model and through the one that is quantized so far. A weight
first moves, by least squares, towards giving the dense model's outputs from the inputs that it
will really get. Then it is rounded for those inputs by GPTQ.

Experts are rounded to their nearest codes, since each sees too little of the text. So is a head.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from models.checkpoint.read import Checkpoint
from models.nn.dropout import NO_DROPOUT
from models.nn.experts import stacks
from models.nn.linear import linears
from models.quantization.scheme import Scheme

_TOKENS_AT_ONCE = 1024
_RIDGE = 0.1  # Of the inputs' mean energy. It keeps a weight from fitting the sample's accidents.


class _Moments(NamedTuple):
    """The inputs' transpose, times each of these."""

    inputs: jax.Array
    input_errors: jax.Array  # The dense model's less ours.
    residual_errors: jax.Array | None  # For a layer that ends a branch.


def calibrate(checkpoint: Checkpoint, scheme: Scheme, windows: np.ndarray) -> Iterator[None]:
    """Fills `checkpoint.model`, given tokens `[count, seq]`, and yields after each of its blocks.

    Only one block's dense weights are in memory at a time.
    """
    model = checkpoint.read(scheme, only=r"(?!\w+\.\d+\.)")
    rows, positions = max(_TOKENS_AT_ONCE // windows.shape[1], 1), jnp.arange(windows.shape[1])
    batches = [jnp.asarray(windows[first : first + rows]) for first in range(0, len(windows), rows)]
    exact, (shared, *_) = zip(*(model.embed(batch, positions) for batch in batches), strict=True)
    ours = exact
    for index, block in enumerate(model.blocks()):
        checkpoint.read(only=r"\w+" + re.escape(f".{index}."))
        dense, layers = jax.tree.map(lambda leaf: leaf, block), linears(block)
        for names in _by_input(block, exact[0], shared):
            pairs = zip(exact, ours, strict=True)
            each = (_moments(names[0], dense, block, *pair, shared) for pair in pairs)
            moments = functools.reduce(functools.partial(jax.tree.map, jnp.add), each)
            for name in names:
                w = _corrected(layers[name].matrix, moments, layers[name].transposed)
                where = f"{name} of block {index}, calibrated in {checkpoint.dtype},"
                scheme.apply(where, layers[name], w, checkpoint.dtype, moments.inputs)
        for name, stack in stacks(block).items():
            scheme.apply(f"{name} of block {index}", stack, stack.matrix, checkpoint.dtype)
        exact = tuple(_run(dense, x, shared) for x in exact)
        ours = tuple(_run(block, x, shared) for x in ours)
        yield


@jax.jit
def _run(block: Any, x: jax.Array, shared: Any) -> jax.Array:
    return block(x, *shared, cache=None, dropout=NO_DROPOUT)[0]


def _observe(block: Any, x: jax.Array, shared: Any) -> dict[str, Any]:
    """Each linear layer's input and residual, in the order of the calls. Only for traced blocks."""
    seen: dict[str, Any] = {}
    for name, layer in linears(block).items():
        layer.observer = functools.partial(seen.__setitem__, name)
    block(x, *shared, cache=None, dropout=NO_DROPOUT)
    return seen


def _by_input(block: Any, x: jax.Array, shared: Any) -> list[list[str]]:
    """The linear layers' names in order, together where they share an input."""
    groups: dict[int, list[str]] = {}

    def trace(*arguments: Any) -> None:
        for name, (inputs, _) in _observe(*arguments).items():
            groups.setdefault(id(inputs), []).append(name)

    jax.eval_shape(trace, block, x, shared)
    return list(groups.values())


@functools.partial(jax.jit, static_argnums=0)
def _moments(
    name: str, dense: Any, block: Any, exact: jax.Array, ours: jax.Array, shared: Any
) -> _Moments:
    seen = _observe(dense, exact, shared)[name], _observe(block, ours, shared)[name]
    right, got = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]).astype(jnp.float32), seen)
    factors = _Moments(got[0], *jax.tree.map(jnp.subtract, right, got))
    return jax.tree.map(lambda x: jnp.matmul(got[0].T, x, precision="highest"), factors)


@functools.partial(jax.jit, static_argnums=2)
def _corrected(w: jax.Array, moments: _Moments, transposed: bool) -> jax.Array:
    w = (w.T if transposed else w).astype(jnp.float32)
    wanted = jnp.matmul(moments.input_errors, w, precision="highest")
    if moments.residual_errors is not None:
        wanted += moments.residual_errors
    ridge = jnp.maximum(_RIDGE * jnp.diag(moments.inputs).mean(), 1e-30) * jnp.eye(len(w))
    w += jax.scipy.linalg.solve(moments.inputs + ridge, wanted, assume_a="pos")
    return w.T if transposed else w
