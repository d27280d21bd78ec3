"""The jitted programs of training: updates, and one validation batch.

A step's kernels run one after another. XLA's concurrent CUDA graphs made GPT-2's step 11% slower on
an H200.
"""

import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from models.checkpoint.read import resolve_dtype
from pallas_kernels import lowering_cache
from train.trainer import optimizer, split_weights
from train.trainer.devices import Placement
from train.trainer.settings import Run
from train.trainer.task import Task, Weights

# Up to about 50 ms of an H100's work, in at most so many steps.
_FLOPS_IN_A_CALL = 3.2e13
_MOST_STEPS_IN_A_CALL = 32


def steps_per_call(run: Run, task: Task) -> int:
    """Returns how many steps a call runs.

    The host needs longer to launch a small one than a GPU to run it.
    """
    most = int(_FLOPS_IN_A_CALL * jax.device_count() / max(task.flops_per_step, 1))
    if most < 2 or task.drawing or jax.default_backend() == "cpu":
        return 1
    period = min(run.validate_every, run.save_every)
    calls = math.ceil(period / min(most, _MOST_STEPS_IN_A_CALL))
    return max(math.ceil(period / calls), 2)  # XLA would compile a loop of one step differently.


def for_computing(weights: Weights, dtype: jnp.dtype) -> Weights:
    """Returns the weights as the model gets them: matrices in `dtype`, and vectors as they are."""

    def cast(weight: Any) -> jax.Array:
        if isinstance(weight, split_weights.Halves):
            return weight.rounded
        return weight.astype(dtype) if weight.ndim > 1 else weight

    return {name: cast(weight) for name, weight in weights.items()}


class State(NamedTuple):
    weights: Weights
    optimizer: Any


class Trainer:
    """The jitted steps over float32 weights, whose matrices the model gets in the compute dtype.

    Steps take and give a `packed` state. Everything else deals in `unpacked` ones.
    """

    def __init__(self, run: Run, task: Task) -> None:
        self._run = run
        self._task = task
        self._placement = Placement(run)
        self._dtype = resolve_dtype(run.dtype)
        self._optimizer = optimizer.build(run, task.hidden_matrices)
        self._frozen = jax.tree.map(self._placement.weight, task.frozen)
        self._jitted_update = jax.jit(self._update, donate_argnums=0)
        self._jitted_updates = jax.jit(self._updates, donate_argnums=0)
        self.steps_per_call = steps_per_call(run, task)
        self._jitted_evaluate = jax.jit(self._evaluate)
        self._jitted_pack = jax.jit(self._pack)
        self._compiled: concurrent.futures.Future[jax.stages.Compiled] | None = None

    def first_weights(self) -> Weights:
        return jax.tree.map(self._placement.weight, self._task.weights)

    def first_state(self) -> State:
        weights = self.first_weights()
        with jax.set_mesh(self._placement.mesh):
            return State(weights, self._optimizer.init(weights))

    def packed(self, state: State) -> State:
        """Returns the state that steps take, with `Halves` for bfloat16. `state` is given up."""
        return self._converted(state, self._jitted_pack)

    def unpacked(self, state: State) -> State:
        """Returns the state with float32 weights. `state` is given up."""
        return self._converted(state, jax.jit(split_weights.joined))

    def trace(self, state: State) -> jax.stages.Traced:
        """Traces the program of `advance`, so that an op can refuse its operands."""
        drawing = self._task.drawing
        function, operands = self._call(
            [drawing.blank_batch] if drawing else self._batches(0, 1), 0
        )
        with self._settings():
            weights = jax.eval_shape(lambda w: jax.tree.map(self._pack, w), state.weights)
            return function.trace(State(weights, state.optimizer), *operands)

    def start_compiling(self, traced: jax.stages.Traced) -> None:
        """Compiles that program on another thread, so that the first validation can go on."""
        with self._settings():
            lowered = traced.lower()
        pool = concurrent.futures.ThreadPoolExecutor(1)
        self._compiled = pool.submit(lowered.compile)
        pool.shutdown(wait=False)

    def advance(self, state: State, step: int, count: int) -> tuple[State, dict[str, jax.Array]]:
        """Starts up to `steps_per_call` steps. A metric's first `count` values are theirs."""
        self._show(state.weights)
        function, operands = self._call(self._batches(step, count), step)
        with self._settings():
            return (self._compiled.result() if self._compiled else function)(state, *operands)

    def step(self, state: State, step: int) -> tuple[State, dict[str, jax.Array]]:
        """Starts the update that follows `step` earlier ones. `state` is given up."""
        return self.update(state, self.batch(step), step)

    def batch(self, step: int) -> Any:
        return self._placement.batch(self._task.training_batch(step))

    def update(self, state: State, batch: Any, step: int) -> tuple[State, dict[str, jax.Array]]:
        with self._settings():
            return self._jitted_update(state, self._frozen, batch, np.int32(step))

    def validate(self, weights: Weights) -> dict[str, float]:
        """Returns the loss and the task's other metrics, as means over the examples."""
        self._show(weights)
        parts = []
        for index in range(self._task.validation_batches):
            batch = self._placement.batch(self._task.validation_batch(index))
            with self._settings():
                parts.append(self._jitted_evaluate(weights, self._frozen, batch))
        means, shares = zip(*jax.device_get(parts), strict=True)
        return jax.tree.map(lambda *each: float(np.average(each, weights=shares)), *means)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with jax.set_mesh(self._placement.mesh), lowering_cache.enabled(True):
            yield

    def _show(self, weights: Weights) -> None:
        if self._task.drawing:
            self._task.drawing.show_weights(for_computing(weights, self._dtype) | self._frozen)

    def _batches(self, step: int, count: int) -> list[Any]:
        return [self._task.training_batch(step + i) for i in range(count)]

    def _call(self, batches: list[Any], step: int) -> tuple[Any, tuple[Any, ...]]:
        """Returns the program for these batches, and its operands after the state."""
        if self.steps_per_call == 1:
            batch = self._placement.batch(batches[0])
            return self._jitted_update, (self._frozen, batch, np.int32(step))
        count = len(batches)
        stacked = self._placement.batches(batches + batches[:1] * (self.steps_per_call - count))
        return self._jitted_updates, (self._frozen, stacked, np.array([step, count], np.int32))

    def _updates(
        self, state: State, frozen: Weights, batches: Any, span: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        """Runs several steps. Spare ones are run and discarded, so every call is the same program.

        A loop whose length is data would wait for the host on each turn.
        """

        def update(state: State, own: Any) -> tuple[State, dict[str, jax.Array]]:
            index, batch = own
            new, metrics = self._update(state, frozen, batch, span[0] + index)
            return optax.tree.where(index < span[1], new, state), metrics

        return lax.scan(update, state, (jnp.arange(self.steps_per_call, dtype=jnp.int32), batches))

    def _update(
        self, state: State, frozen: Weights, batch: Any, step: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        narrow = for_computing(state.weights, self._dtype)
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
        """Returns the metrics, and the share of the examples that count."""
        narrow = for_computing(weights, self._dtype) | frozen

        def evaluate(examples: Any, _: Any) -> Any:
            loss, notes = self._task.loss(narrow, examples, None)
            return {"loss": loss, **notes.metrics}, notes.share

        return self._mean(evaluate, batch)

    def _pack(self, weight: jax.Array) -> Any:
        return (
            split_weights.split(weight)
            if self._dtype == jnp.bfloat16 and weight.ndim > 1
            else weight
        )

    def _converted(self, state: State, convert: Callable[[Any], Any]) -> State:
        """Converts one weight at a time, so that each can take the memory that the last left."""
        with jax.set_mesh(self._placement.mesh):
            weights = {name: convert(state.weights.pop(name)) for name in list(state.weights)}
        return State(weights, state.optimizer)

    def _mean(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        """Returns the float32 mean over the batch's slices, and the sum of their weighting shares.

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
