"""The jitted programs of training: one update, and one validation batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from models.checkpoint import resolve_dtype
from train import optimizer
from train.devices import Placement
from train.settings import Run
from train.task import Task, Weights


class State(NamedTuple):
    weights: Weights
    optimizer: Any


class Trainer:
    """Float32 weights, whose matrices are cast once a step to the dtype of the computation."""

    def __init__(self, run: Run, task: Task) -> None:
        self._run, self._task, self._placement = run, task, Placement(run)
        self._dtype, self._optimizer = resolve_dtype(run.dtype), optimizer.build(run)
        self._frozen = jax.tree.map(self._placement.weight, task.frozen)
        self._jitted_update = jax.jit(self._update, donate_argnums=0)
        self._jitted_loss = jax.jit(self._loss)

    def first_state(self) -> State:
        weights = jax.tree.map(self._placement.weight, self._task.weights)
        with jax.set_mesh(self._placement.mesh):
            return State(weights, self._optimizer.init(weights))

    def check(self, state: State) -> None:
        """Traces a step, so that an op can refuse its operands. The first step reuses the trace."""
        batch = self._placement.batch(self._task.training_batch(0))
        with jax.set_mesh(self._placement.mesh):
            self._jitted_update.trace(state, self._frozen, batch, np.int32(0))

    def step(self, state: State, step: int) -> tuple[State, dict[str, jax.Array]]:
        """Starts the update that follows `step` earlier ones. `state` is given up."""
        batch = self._placement.batch(self._task.training_batch(step))
        with jax.set_mesh(self._placement.mesh):
            return self._jitted_update(state, self._frozen, batch, np.int32(step))

    def validate(self, weights: Weights) -> float:
        batches = map(self._task.validation_batch, range(self._run.validation_batches))
        with jax.set_mesh(self._placement.mesh):
            placed = map(self._placement.batch, batches)
            losses = [self._jitted_loss(weights, self._frozen, each) for each in placed]
        return float(np.mean(jax.device_get(losses)))

    def _update(
        self, state: State, frozen: Weights, batch: Any, step: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        narrow = self._cast(state.weights)
        key = jax.random.fold_in(jax.random.key(self._run.seed), step)

        def differentiate(examples: Any, index: Any) -> Any:
            own_key = jax.random.fold_in(key, index)
            return jax.value_and_grad(lambda w: self._task.loss(w | frozen, examples, own_key))(
                narrow
            )

        loss, gradients = self._mean(differentiate, batch)
        changes, optimizer_state = self._optimizer.update(gradients, state.optimizer, state.weights)
        metrics = {
            "loss": loss,
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": optimizer.learning_rate(self._run, step),
        }
        weights = jax.tree.map(jnp.add, state.weights, changes)
        return State(weights, optimizer_state), metrics

    def _loss(self, weights: Weights, frozen: Weights, batch: Any) -> jax.Array:
        narrow = self._cast(weights) | frozen
        return self._mean(lambda examples, _: self._task.loss(narrow, examples, None), batch)

    def _cast(self, weights: Weights) -> Weights:
        return {name: w.astype(self._dtype) if w.ndim > 1 else w for name, w in weights.items()}

    def _mean(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        """The float32 mean of `function(examples, index)` over the batch's slices."""
        count = self._run.accumulation

        def share(index: Any) -> Any:
            result = function(jax.tree.map(lambda x: x[index], batch), index)
            return jax.tree.map(lambda x: x.astype(jnp.float32) / count, result)

        if count == 1:
            return share(0)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(share, 0))
        return lax.fori_loop(
            0, count, lambda i, total: jax.tree.map(jnp.add, total, share(i)), zeros
        )
