"""Tells how a run is going: the progress bar, the metrics file and the plot."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from train.trainer import metrics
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
        with self._bar:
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
        self._bar.update(self._row, completed=row["step"], description=text)
        if "validation_loss" in row:
            text += f", validation loss {row['validation_loss']:.4f}"
            if "validation_accuracy" in row:
                text += f", accuracy {row['validation_accuracy']:.2%}"
            self.note(f"step {row['step']}: {text}")
        if is_first_host():
            metrics.append(self._folder.metrics, rows)

    def plot(self) -> None:
        if is_first_host():
            metrics.plot({"": self._folder.metrics}, self._folder.plot)
