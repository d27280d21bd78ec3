"""The training loop."""

import contextlib
import dataclasses
import functools
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from train.trainer import devices
from train.trainer.checkpoints import Checkpoints, Progress
from train.trainer.report import Report
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run
from train.trainer.step import State, Trainer
from train.trainer.task import BatchError, Task, Weights

# Several hosts ask one another this often, since all must stop at the same step.
_CALLS_BETWEEN_POLLS = 10


def train(run: Run, task: Task, folder: RunFolder) -> dict[str, Any]:
    """Trains up to `run.steps`, and returns the metrics of the model that it exported, if any.

    After a signal it saves, and raises KeyboardInterrupt.
    """
    if run.epochs:
        run = dataclasses.replace(run, steps=math.ceil(run.epochs * task.steps_per_epoch))
        run.check()
    trainer = Trainer(run, task)
    checkpoints, state, progress = _open(run, task, folder, trainer)
    report = Report(run, task, folder, progress.step)
    saved = progress.step

    def require_finite(name: str, value: float, step: int) -> None:
        if not math.isfinite(value):
            kept = f"the checkpoint of step {saved} is kept" if saved else "nothing was saved"
            raise FloatingPointError(
                f"the {name} is {value} at step {step}; {kept}. Try a lower learning rate"
            )

    def finish(steps: range, metrics: dict[str, Any]) -> list[dict[str, Any]]:
        """Waits for a call's steps, and returns their rows of metrics."""
        columns = {name: np.ravel(x).tolist() for name, x in jax.device_get(metrics).items()}
        rows: list[dict[str, Any]] = []
        speed = report.speed(len(steps))
        for step, *values in zip(steps, *columns.values(), strict=False):
            row = dict(zip(columns, values, strict=True))
            if not all(math.isfinite(row[name]) for name in ("loss", "gradient_norm")):
                report.record(rows)
            require_finite("loss", row["loss"], step)
            require_finite("gradient's norm", row["gradient_norm"], step)
            epoch = round(step / task.steps_per_epoch, 4)
            if step == 1:
                row |= {f"initial_validation_{k}": v for k, v in progress.initial.items()}
            rows.append({"step": step, "epoch": epoch, **row, **speed})
        return rows

    def export() -> None:
        weights = devices.gather(state.weights)
        if devices.is_first_host():
            folder.replace(folder.model, functools.partial(task.export, weights))

    def save() -> None:
        nonlocal saved
        checkpoints.save(state, progress)
        saved = progress.step
        if devices.is_first_host():
            folder.forget_previous()
        report.plot()

    if not progress.step:
        progress.initial = trainer.validate(state.weights)
        report.note(f"step 0: {report.validation(progress.initial)}")
        report.restart_clock()
    keeps_best = run.keep.lower() == "best"
    pending = None
    exported: dict[str, Any] = {}
    state = trainer.packed(state)
    with report.shown(), _deferred_signals() as signalled:
        for call, steps in enumerate(_calls(run, progress.step, trainer.steps_per_call), 1):
            # The next call is started before the last one is waited for, so the GPU never idles.
            try:
                state, metrics = trainer.advance(state, steps[0] - 1, len(steps))
            except BatchError as error:
                report.record(finish(*pending) if pending else [])
                progress.step = steps[0] - 1
                if progress.step > saved:
                    state = trainer.unpacked(state)
                    save()
                kept = (
                    f"step {saved} is saved, and --resume goes on" if saved else "no step was made"
                )
                raise BatchError(f"{error}; {kept}") from None
            step = steps[-1]
            if pending:
                report.record(finish(*pending))
            polls = jax.process_count() == 1 or call % _CALLS_BETWEEN_POLLS == 0
            stops = step < run.steps and polls and devices.on_any_host(signalled.is_set())
            validates = step % run.validate_every == 0 or step == run.steps
            saves = step % run.save_every == 0 or step == run.steps or stops
            pending = None if validates or saves else (steps, metrics)
            if pending:
                continue

            *earlier, row = finish(steps, metrics)
            progress.step = step
            report.record(earlier)
            state = trainer.unpacked(state)
            require_finite("largest weight", float(_largest(state.weights)), step)
            try:
                validation = trainer.validate(state.weights) if validates else {}
            except BatchError as error:
                report.record([row])
                if not (keeps_best and progress.model_step):  # No later step may follow to export.
                    export()
                    progress.model_step = step
                    progress.model_loss = None
                    progress.model_metrics = {}
                save()
                raise BatchError(f"{error}; step {step} is saved, and --resume goes on") from None
            if validates:
                row |= {f"validation_{k}": v for k, v in validation.items()}
                require_finite("validation loss", row["validation_loss"], step)
            report.record([row])
            improves = row.get("validation_loss", math.inf) < progress.best_loss
            if improves:
                progress.best_loss = row["validation_loss"]
            if improves if keeps_best else saves:
                export()
                exported = row
                progress.model_step = step
                progress.model_loss = validation.get("loss")
                progress.model_metrics = validation
            if saves:
                save()
            if stops:
                report.note(f"Saved step {step}. To go on: --out_dir {folder.path} --resume true")
                raise KeyboardInterrupt
            state = trainer.packed(state)
            report.restart_clock()
    report.conclude(progress)
    return exported


def _calls(run: Run, done: int, longest: int) -> Iterator[range]:
    """Yields the steps of each call, counted from 1. Validating or saving ends a call."""
    while done < run.steps:
        pauses = (done + every - done % every for every in (run.validate_every, run.save_every))
        yield (steps := range(done + 1, min(done + longest, run.steps, *pauses) + 1))
        done = steps[-1]


def _open(
    run: Run, task: Task, folder: RunFolder, trainer: Trainer
) -> tuple[Checkpoints, State, Progress]:
    """Starts or resumes the run. All checks come before the folder changes."""
    state = trainer.first_state()
    traced = trainer.trace(state)
    devices.wait_for_hosts()
    if devices.is_first_host() and not run.resume:
        folder.set_aside()
        folder.record(run)
    devices.wait_for_hosts()
    identity = {"seed": run.seed, "batch_size": run.batch_size, **task.identity}
    identity["optimizer.name"] = run.optimizer.name.lower()
    checkpoints = Checkpoints(folder.checkpoints, identity)
    state, progress = checkpoints.restore(state)
    if progress.step > run.steps:
        raise ValueError(f"the run is at step {progress.step}, past the {run.steps} asked for")
    if devices.is_first_host() and run.resume:
        folder.record(run)
    if progress.step < run.steps:
        trainer.start_compiling(traced)
    return checkpoints, state, progress


@jax.jit
def _largest(weights: Weights) -> jax.Array:
    return jnp.stack([jnp.abs(weight).max() for weight in weights.values()]).max()


@contextlib.contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into an event. A second acts as usual."""
    signalled = threading.Event()

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def defer(*_: Any) -> None:
        signalled.set()
        restore()

    before = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signalled
    finally:
        restore()
