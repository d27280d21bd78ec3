"""What the training loop needs to know about a model and its data."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

type Weights = dict[str, Any]

IGNORED = -100  # A label that the loss leaves out.


class Notes(NamedTuple):
    """What a loss function finds besides the loss."""

    metrics: Mapping[str, Any] = {}  # Means over the examples that count, as the loss is.
    share: Any = np.float32(1)  # The share of the examples that count, and are not padding.
    statistics: Mapping[str, Any] = {}  # New values for weights that no gradient trains.


# It takes the weights, a batch, and a random key that is None in validation.
type Loss = Callable[[Weights, Any, jax.Array | None], tuple[jax.Array, Notes]]


class Drawing(NamedTuple):
    """What a task has if it draws its batches from the model under training."""

    # It gets all weights before batches are made. They are given up in the next step.
    show_weights: Callable[[Weights], None]
    blank_batch: Any  # It has a batch's shapes.


class BatchError(ValueError):
    """A batch could not be made, and the state is still whole."""


@dataclasses.dataclass(frozen=True)
class Task:
    weights: Weights  # The initial weights, in float32 on the host.
    loss: Loss
    # A pure function of the step and any shown weights, so a resume needs no more state.
    training_batch: Callable[[int], Any]
    validation_batch: Callable[[int], Any]
    validation_batches: int
    steps_per_epoch: float
    export: Callable[[Mapping[str, np.ndarray], Path], None]
    identity: Mapping[str, Any]  # JSON values that a resumed run must share.
    unit: str  # What its speed is counted in.
    units_per_step: int
    flops_per_step: float
    hidden_matrices: frozenset[str]  # The weights that Muon suits: no embedding, head or vector.
    # More weights for the loss, which are not trained.
    frozen: Weights = dataclasses.field(default_factory=dict)
    shown: tuple[str, ...] = ("accuracy",)  # The metrics that messages give, if it has them.
    drawing: Drawing | None = None


@functools.lru_cache(4)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def with_weights[T](outline: T, find: Callable[[T], Mapping[str, Any]], weights: Weights) -> T:
    """Returns a copy of an abstract model, with weights in the variables that `find` names."""
    model = jax.tree.map(lambda leaf: leaf, outline)
    for name, variable in find(model).items():
        variable.set_value(weights[name])
    return model


def outline_of[T](model: T) -> T:
    return jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), model)
