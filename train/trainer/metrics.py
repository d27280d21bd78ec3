"""`metrics.jsonl`, which has a line for each step, and its plot."""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def rewind(path: Path, step: int) -> None:
    """Drops the lines after `step`, which a resumed run will write again."""
    with path.open("a+b") as file:
        file.seek(0)
        whole = (line for line in itertools.islice(file, step) if line.endswith(b"\n"))
        file.truncate(sum(map(len, whole)))


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def plot(runs: Mapping[str, Path], path: Path) -> None:
    """Draws the loss of each named file of metrics, and any accuracy or reward."""
    tables = {
        name: [json.loads(line) for line in file.read_bytes().splitlines()]
        for name, file in runs.items()
    }
    rows = list(itertools.chain.from_iterable(tables.values()))
    drawn = ["loss", *(name for name in ("accuracy", "reward") if any(name in row for row in rows))]
    figure = Figure(figsize=(8, 4.5 * len(drawn)), layout="constrained")
    for metric, [axes] in zip(drawn, figure.subplots(len(drawn), squeeze=False), strict=True):
        for (name, rows), style in zip(tables.items(), itertools.cycle(("o-", "x--"))):
            for key, form, alpha in (metric, "-", 0.35), (f"validation_{metric}", style, 1):
                points = [(row["step"], row[key]) for row in rows if key in row]
                label = f"{name} {'training' if key == metric else 'validation'}".strip()
                axes.plot(*zip(*points, strict=True), form, alpha=alpha, linewidth=1, label=label)
        axes.set(xlabel="Step", ylabel=metric.capitalize())
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
