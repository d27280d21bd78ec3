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


@dataclasses.dataclass(frozen=True)
class Task:
    weights: Weights  # The initial weights, in float32 on the host.
    # The key is None in validation.
    loss: Callable[[Weights, Any, jax.Array | None], tuple[jax.Array, Notes]]
    training_batch: Callable[[int], Any]  # A pure function of the step, so a resume needs no state.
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
