"""Quantizes a model's linear layers in order, each to make up for the errors of those before it.

The same text runs through the dense model and through the one that is quantized so far. A weight
first moves, by least squares, towards giving the dense model's outputs from the inputs that it
will really get. Then it is rounded for those inputs by GPTQ.

Experts are rounded to their nearest codes, since each sees too little of the text. So is a head.
"""

import functools
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from models.checkpoint.read import Checkpoint
from models.nn.experts import stacks
from models.nn.linear import linears
from models.quantization.scheme import Scheme
from models.text.layouts import WholeLayout
from models.text.stack import DecoderLayer, LayerOutput
from models.text.state import SharedWith, State, States
from models.text.step import Step

_TOKENS_AT_ONCE = 1024
# The ridge keeps a weight from fitting the sample's accidents. It is a share of the inputs' mean
# energy.
_RIDGE = 0.1


class _Input(NamedTuple):
    """What a layer gets for one batch."""

    x: jax.Array
    step: Step
    state: State = ()


type _Observed = tuple[jax.Array, jax.Array | None]  # A linear layer's input and residual.


class _Moments(NamedTuple):
    """The products of the inputs' transpose with each of these."""

    inputs: jax.Array
    input_errors: jax.Array  # The dense model's inputs less ours.
    residual_errors: jax.Array | None  # Only a linear layer that ends a branch has them.


def calibrate(checkpoint: Checkpoint, scheme: Scheme, windows: np.ndarray) -> Iterator[None]:
    """Fills `checkpoint.model`, given tokens `[count, seq]`, and yields after each of its layers.

    Only one layer's dense weights are in memory at a time.
    """
    model = checkpoint.read(scheme, only=r"(?!\w+\.\d+\.)")
    rows = max(_TOKENS_AT_ONCE // windows.shape[1], 1)
    positions = jnp.arange(windows.shape[1])
    step = model.make_step(positions, WholeLayout())
    batches = [jnp.asarray(windows[first : first + rows]) for first in range(0, len(windows), rows)]
    starts = [model.start(batch, step) for batch in batches]
    streams = [[x for x, _ in starts]] * 2  # The dense model's, and ours.
    specs = [each.mixer.state for each in model.config.layers]
    states: list[list[States]] = [[[] for _ in batches] for _ in streams]
    for index, layer in enumerate(model.decoder_layers()):
        checkpoint.read(only=r"\w+" + re.escape(f".{index}."))
        dense = jax.tree.map(lambda leaf: leaf, layer)
        matmuls = linears(layer)
        exact, ours = (
            [
                _Input(x, step.of_layer(index), model.state_for(index, (), earlier))
                for x, (_, step), earlier in zip(xs, starts, own, strict=True)
            ]
            for xs, own in zip(streams, states, strict=True)
        )
        for names in _by_input(layer, exact[0]):
            if not (names := [name for name in names if not matmuls[name].stays_dense]):
                continue
            pairs = zip(exact, ours, strict=True)
            each = (_moments(names[0], dense, layer, *pair) for pair in pairs)
            moments = functools.reduce(functools.partial(jax.tree.map, jnp.add), each)
            for name in names:
                w = _corrected(matmuls[name].matrix, moments, matmuls[name].transposed)
                where = f"{name} of block {index}, calibrated in {checkpoint.dtype},"
                scheme.apply(where, matmuls[name], w, checkpoint.dtype, moments.inputs)
        for name, stack in stacks(layer).items():
            scheme.apply(f"{name} of block {index}", stack, stack.matrix, checkpoint.dtype)
        outputs = [_run(dense, each) for each in exact], [_run(layer, each) for each in ours]
        streams = [[output.x for output in each] for each in outputs]
        for earlier, output in zip(chain(*states), chain(*outputs), strict=True):
            earlier.append(output.state if SharedWith(index) in specs else ())
        yield


@jax.jit
def _run(layer: DecoderLayer, given: _Input) -> LayerOutput:
    return layer(*given)


def _observe(layer: DecoderLayer, given: _Input) -> dict[str, _Observed]:
    """Returns what each linear layer gets, in the order of the calls. `layer` must be traced."""
    seen: dict[str, _Observed] = {}
    for name, matmul in linears(layer).items():
        matmul.observer = functools.partial(seen.__setitem__, name)
    layer(*given)
    return seen


def _by_input(layer: DecoderLayer, given: _Input) -> list[list[str]]:
    """Returns the linear layers' names in order, grouped where they share an input."""
    groups: dict[int, list[str]] = {}

    def trace(layer: DecoderLayer, given: _Input) -> None:
        for name, (inputs, _) in _observe(layer, given).items():
            groups.setdefault(id(inputs), []).append(name)

    jax.eval_shape(trace, layer, given)
    return list(groups.values())


@functools.partial(jax.jit, static_argnums=0)
def _moments(
    name: str, dense: DecoderLayer, layer: DecoderLayer, exact: _Input, ours: _Input
) -> _Moments:
    seen = _observe(dense, exact)[name], _observe(layer, ours)[name]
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
