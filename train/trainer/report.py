"""Tells how a run is going: the progress bar, the metrics file and the plot."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from train.trainer import checkpoints, metrics
from train.trainer.curves import curves
from train.trainer.devices import is_first_host
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run
from train.trainer.task import Task

_FEW_STEPS = 20
# Dense bfloat16, by the start of the device's name. The first match counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}


def peak_flops(run: Run) -> float | None:
    """Returns the peak rate of all devices together, if it is known."""
    kind = jax.devices()[0].device_kind.removeprefix("NVIDIA ")
    known = (peak for name, peak in _PEAK_TFLOPS.items() if kind.startswith(name))
    tflops = run.peak_tflops or next(known, None)
    return tflops and tflops * 1e12 * jax.device_count()


class Report:
    """A run's progress and metrics. Only the first host writes or shows anything."""

    def __init__(self, run: Run, task: Task, folder: RunFolder, step: int) -> None:
        self._task = task
        self._folder = folder
        self._peak = peak_flops(run)
        console = Console(
            stderr=True, quiet=not is_first_host(), highlight=False, markup=False, soft_wrap=True
        )
        columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal)
        self._row = self._bar.add_task("compiling", total=run.steps, completed=step)
        self._since = time.perf_counter()
        self._compiled = False
        self._calls = collections.deque[tuple[float, int]](maxlen=20)
        self._curves: contextlib.AbstractContextManager[Any] = contextlib.nullcontext(
            lambda _: None
        )
        if run.curves and is_first_host():
            self._curves = curves(run, folder, step)
        if is_first_host():
            metrics.rewind(folder.metrics, step)
        size = sum(weight.size for weight in task.weights.values())
        hardware = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
        self.note(f"{size:,} weights on {hardware}, from step {step}, in {folder.path}")
        self.note(f"{run.steps:,} steps make {run.steps / task.steps_per_epoch:,.2f} epochs")
        if run.epochs and run.steps < _FEW_STEPS:
            self.note("So few steps teach little: raise --epochs, or lower --batch_size")

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with self._curves as self._add_to_curves, self._bar:
            yield

    def note(self, text: str) -> None:
        self._bar.console.print(text)

    def restart_clock(self) -> None:
        self._since = time.perf_counter()

    def speed(self, steps: int) -> dict[str, Any]:
        """Returns the speed over the last few calls, since overlap blurs a single call's time."""
        now = time.perf_counter()
        self._calls.append((now - self._since, steps))
        total, count = map(sum, zip(*self._calls, strict=True))
        seconds = total / count
        self._since = now
        if not self._compiled:  # The first call says nothing about the others.
            self._calls.clear()
            self._compiled = True
        mfu = self._peak and round(self._task.flops_per_step / seconds / self._peak, 4)
        rate = round(self._task.units_per_step / seconds, 1)
        return {f"{self._task.unit}_per_second": rate, "mfu": mfu}

    def record(self, rows: Sequence[dict[str, Any]]) -> None:
        if not rows:
            return
        row = rows[-1]
        mfu = "n/a" if row["mfu"] is None else f"{row['mfu']:.1%}"
        unit = self._task.unit
        text = f"loss {row['loss']:.4f}, {row[f'{unit}_per_second']:,.0f} {unit}/s, MFU {mfu}"
        text += self._others(row) if self._task.drawing else ""
        self._bar.update(self._row, completed=row["step"], description=text)
        if "validation_loss" in row:
            own = {k.removeprefix("validation_"): v for k, v in row.items() if "validation_" in k}
            self.note(f"step {row['step']}: {text}, {self.validation(own)}")
        if is_first_host():
            metrics.append(self._folder.metrics, rows)
        for each in rows:
            self._add_to_curves(each)

    def validation(self, values: Mapping[str, float]) -> str:
        return f"validation loss {values['loss']:.4f}{self._others(values)}"

    def conclude(self, progress: checkpoints.Progress) -> None:
        """Says which step the saved model is from, and compares it with the start."""
        text = f"The model is {self._folder.model}, from step {progress.model_step}"
        if (loss := progress.model_loss) is None:
            return self.note(text)
        text += f", with {self.validation({'loss': loss, **progress.model_metrics})}"
        if initial := progress.initial:
            text += f". The start had {self.validation(initial)}"
            text += ", so training has not helped" * (initial["loss"] <= loss)
        if progress.best_loss < loss:
            text += ". An earlier step did better, and --keep best would have saved that one"
        self.note(text)

    def _others(self, values: Mapping[str, float]) -> str:
        names = [name for name in self._task.shown if name in values]
        return "".join(f", {x} {values[x]:{'.2%' if x == 'accuracy' else '.4f'}}" for x in names)

    def plot(self) -> None:
        if is_first_host():
            metrics.plot({"": self._folder.metrics}, self._folder.plot)
