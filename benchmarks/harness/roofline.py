"""Plots each matmul's rate against its operations for each byte, under the GPU's two limits."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness.result import Result

# NVIDIA's figures: dense 16-bit operations a second, and bytes a second.
_LIMITS = {"NVIDIA H100 80GB HBM3": (989e12, 3.35e12), "NVIDIA H200": (989e12, 4.8e12)}


def save(results: Sequence[Result], device: str, path: Path) -> None:
    """Writes nothing unless some results count both their operations and their bytes."""
    groups: dict[str, list[tuple[float, float]]] = {}
    for result in results:
        if result.flops_per_second and result.bytes_per_second:
            point = (
                result.flops_per_second / result.bytes_per_second,
                result.flops_per_second / 1e12,
            )
            groups.setdefault(result.name.split()[0], []).append(point)
    groups.pop("triton", None)  # It repeats other cases.
    if not groups:
        return
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log", "yscale": "log", "title": device})
    if device in _LIMITS:
        peak, bandwidth = _LIMITS[device]
        corners = np.array([0.7, peak / bandwidth, 20_000])
        label = f"{bandwidth / 1e12:g} TB/s; {peak / 1e12:g} TFLOP/s in 16 bits"
        axes.plot(corners, np.minimum(corners * bandwidth, peak) / 1e12, "k", lw=1, label=label)
    for i, (name, points) in enumerate(groups.items()):
        axes.plot(*zip(*points, strict=True), "os^Dv<>"[i % 7], fillstyle="none", label=name)
    axes.set(xlabel="Operations for each byte of operands and results", ylabel="TFLOP/s")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5)
    figure.savefig(path)
