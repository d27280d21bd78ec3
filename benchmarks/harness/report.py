"""Writes results as a Markdown table, as JSON and as plots."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import jax
from matplotlib.figure import Figure

from benchmarks.harness import roofline
from benchmarks.harness.result import Result

FORMAT_VERSION = 1
TABLE_HEAD = "| Case | Ours | Rate | Peers | Ratio |\n|---|---|---|---|---|"


def table_row(result: Result) -> str:
    peers = "; ".join(f"{name} {value:.1f}" for name, value in result.peers.items())
    cells = result.name, f"{result.ours:.1f} {result.unit}", result.rate, peers
    return f"| {' | '.join(cells)} | {result.ratio:.2f}× |"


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
    bars = axes.barh([f"{r.name} vs {r.peer}" for r in results], [r.ratio for r in results])
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.set(
        title=f"{device}, JAX {jax.__version__}", xlabel="Ratio to the peer (higher is better)"
    )
    figure.savefig(path.with_suffix(".png"))
    roofline.save(results, device, path.with_suffix(".roofline.png"))
