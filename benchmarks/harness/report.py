"""Writes results as a Markdown table, as JSON and as plots."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from matplotlib.figure import Figure

from benchmarks.harness import roofline
from benchmarks.harness.result import Result

FORMAT_VERSION = 1
TABLE_HEAD = "| Case | Ours | Rate | Peers | Ratio |\n|---|---|---|---|---|"


def table_row(result: Result) -> str:
    peers = "; ".join(f"{name} {value:.1f}" for name, value in result.peers.items())
    cells = result.name, f"{result.ours:.1f} {result.unit}", result.rate, peers
    ratio = "" if result.ratio is None else f"{result.ratio:.2f}×"
    return f"| {' | '.join(cells)} | {ratio} |"


def save(results: Sequence[Result], path: Path) -> None:
    """Writes the JSON to `path`, and the plots beside it."""
    device = jax.devices()[0].device_kind
    rows = [dataclasses.asdict(result) for result in results]
    document = {
        "version": FORMAT_VERSION,
        "device": device,
        "jax": jax.__version__,
        "results": rows,
    }
    path.write_text(json.dumps(document, indent=1) + "\n")

    figure = Figure(figsize=(9, 1.2 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    ratios = {f"{r.name} vs {r.peer}": r.ratio for r in results if r.ratio is not None}
    bars = axes.barh(list(ratios), list(ratios.values()))
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.set(
        title=f"{device}, JAX {jax.__version__}", xlabel="Ratio to the peer (higher is better)"
    )
    figure.savefig(path.with_suffix(".png"))
    roofline.save(results, device, path.with_suffix(".roofline.png"))
    if points := [result.latency for result in results if result.latency]:
        _plot_latency(points, device, path.with_suffix(".latency.png"))


def _plot_latency(points: list[dict[str, Any]], device: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {"first_token_ms": "Time to the first token", "between_tokens_ms": "Between tokens"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        loads = [point["load"] for point in points]
        axes.plot(loads, [point[key] for point in points], marker="o", label=["median", "p99"])
        axes.set(title=title, xlabel="Load, % of the full rate", ylabel="ms", xticks=loads)
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.suptitle(device)
    figure.savefig(path)
