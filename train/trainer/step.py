"""The jitted programs of training: one update, and one validation batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from models.checkpoint.read import resolve_dtype
from train.trainer import optimizer, split_weights
from train.trainer.devices import Placement
from train.trainer.settings import Run
from train.trainer.task import Task, Weights


class State(NamedTuple):
    weights: Weights
    optimizer: Any


class Trainer:
    """Float32 weights, whose matrices the model gets in the dtype of the computation.

    Steps take and give a `packed` state. Everything else deals in `unpacked` ones.
    """

    def __init__(self, run: Run, task: Task) -> None:
        self._run, self._task, self._placement = run, task, Placement(run)
        self._dtype = resolve_dtype(run.dtype, training=True)
        self._optimizer = optimizer.build(run, task.hidden_matrices)
        self._frozen = jax.tree.map(self._placement.weight, task.frozen)
        self._jitted_update = jax.jit(self._update, donate_argnums=0)
        self._jitted_evaluate, self._jitted_pack = jax.jit(self._evaluate), jax.jit(self._pack)

    def first_state(self) -> State:
        weights = jax.tree.map(self._placement.weight, self._task.weights)
        with jax.set_mesh(self._placement.mesh):
            return State(weights, self._optimizer.init(weights))

    def packed(self, state: State) -> State:
        """For bfloat16 its matrices are `Halves`. `state` is given up."""
        return self._converted(state, self._jitted_pack)

    def unpacked(self, state: State) -> State:
        """`state` is given up."""
        return self._converted(state, jax.jit(split_weights.joined))

    def check(self, state: State) -> None:
        """Traces a step, so that an op can refuse its operands. The first step reuses the trace."""
        batch = self.batch(0)
        with jax.set_mesh(self._placement.mesh):
            weights = jax.eval_shape(lambda w: jax.tree.map(self._pack, w), state.weights)
            packed = State(weights, state.optimizer)
            self._jitted_update.trace(packed, self._frozen, batch, np.int32(0))

    def step(self, state: State, step: int) -> tuple[State, dict[str, jax.Array]]:
        """Starts the update that follows `step` earlier ones. `state` is given up."""
        return self.update(state, self.batch(step), step)

    def batch(self, step: int) -> Any:
        return self._placement.batch(self._task.training_batch(step))

    def update(self, state: State, batch: Any, step: int) -> tuple[State, dict[str, jax.Array]]:
        with jax.set_mesh(self._placement.mesh):
            return self._jitted_update(state, self._frozen, batch, np.int32(step))

    def validate(self, weights: Weights) -> dict[str, float]:
        """The loss and the task's other metrics, as means over the examples."""
        batches = map(self._task.validation_batch, range(self._task.validation_batches))
        with jax.set_mesh(self._placement.mesh):
            placed = map(self._placement.batch, batches)
            parts = [self._jitted_evaluate(weights, self._frozen, each) for each in placed]
        means, shares = zip(*jax.device_get(parts), strict=True)
        return jax.tree.map(lambda *each: float(np.average(each, weights=shares)), *means)

    def _update(
        self, state: State, frozen: Weights, batch: Any, step: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        narrow = self._cast(state.weights)
        weights = {name: split_weights.joined(weight) for name, weight in state.weights.items()}
        key = jax.random.fold_in(jax.random.key(self._run.seed), step)

        def differentiate(examples: Any, index: Any) -> Any:
            own_key = jax.random.fold_in(key, index)
            both = jax.value_and_grad(
                lambda w: self._task.loss(w | frozen, examples, own_key), has_aux=True
            )
            (loss, notes), gradients = both(narrow)
            return (loss, notes, gradients), notes.share

        (loss, notes, gradients), _ = self._mean(differentiate, batch)
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes its integer count with floats.
            changes, optimizer_state = self._optimizer.update(gradients, state.optimizer, weights)
        metrics = {
            "loss": loss,
            **notes.metrics,
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": optimizer.learning_rate(self._run, step),
        }
        weights = jax.tree.map(jnp.add, weights, changes) | notes.statistics
        return State(jax.tree.map(self._pack, weights), optimizer_state), metrics

    def _evaluate(self, weights: Weights, frozen: Weights, batch: Any) -> Any:
        """The metrics, and the share of the examples that count."""
        narrow = self._cast(weights) | frozen

        def evaluate(examples: Any, _: Any) -> Any:
            loss, notes = self._task.loss(narrow, examples, None)
            return {"loss": loss, **notes.metrics}, notes.share

        return self._mean(evaluate, batch)

    def _cast(self, weights: Weights) -> Weights:
        def cast(weight: Any) -> jax.Array:
            if isinstance(weight, split_weights.Halves):
                return weight.rounded
            return weight.astype(self._dtype) if weight.ndim > 1 else weight

        return {name: cast(weight) for name, weight in weights.items()}

    def _pack(self, weight: jax.Array) -> Any:
        return (
            split_weights.split(weight)
            if self._dtype == jnp.bfloat16 and weight.ndim > 1
            else weight
        )

    def _converted(self, state: State, convert: Callable[[Any], Any]) -> State:
        """One weight at a time, so that each can take the memory that the last one left."""
        with jax.set_mesh(self._placement.mesh):
            weights = {name: convert(state.weights.pop(name)) for name in list(state.weights)}
        return State(weights, state.optimizer)

    def _mean(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        """The float32 mean over the batch's slices, and the sum of the shares that weight them.

        `function(examples, index)` gives a result, and the share of its examples that count.
        """

        def of_slice(index: Any) -> Any:
            both = function(jax.tree.map(lambda x: x[index], batch), index)
            return jax.tree.map(lambda x: x.astype(jnp.float32), both)

        def add(index: jax.Array, totals: Any) -> Any:
            result, share = of_slice(index)
            return jax.tree.map(lambda a, b: a + b * share, totals[0], result), totals[1] + share

        if self._run.accumulation == 1:
            return of_slice(0)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_slice, 0))
        sums, share = lax.fori_loop(0, self._run.accumulation, add, zeros)
        return jax.tree.map(lambda x: x / share, sums), share
