"""`metrics.jsonl`, which has a line for each step, and the plot of its losses."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def rewind(path: Path, step: int) -> None:
    """Drops the lines after `step`, which a resumed run will write again."""
    with path.open("a+b") as file:
        file.seek(0)
        whole = (line for line in itertools.islice(file, step) if line.endswith(b"\n"))
        file.truncate(sum(map(len, whole)))


def append(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


def plot(runs: Mapping[str, Path], path: Path) -> None:
    """Draws the training and validation losses of each named file of metrics."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for (name, file), style in zip(runs.items(), itertools.cycle(("o-", "x--"))):
        rows = [json.loads(line) for line in file.read_bytes().splitlines()]
        for key, form, alpha in ("loss", "-", 0.35), ("validation_loss", style, 1):
            points = [(row["step"], row[key]) for row in rows if key in row]
            label = f"{name} {'training' if key == 'loss' else 'validation'}".strip()
            axes.plot(*zip(*points, strict=True), form, alpha=alpha, linewidth=1, label=label)
    axes.set(xlabel="Step", ylabel="Loss")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
