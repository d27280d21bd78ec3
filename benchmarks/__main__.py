"""Checks each case, times it beside its peers, and writes a table, JSON and a plot."""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from benchmarks import generation, kernels, loading
from benchmarks.result import Result
from pallas_kernels.target import capability

type _Cases = dict[str, Callable[[], Result]]


def main(arguments: Sequence[str] | None = None) -> None:
    on_gpu: _Cases = {case.name: case.run for case in kernels.cases()}
    on_gpu[generation.NAME] = generation.run
    cases = on_gpu | {name: functools.partial(loading.run, name) for name in loading.CASES}
    groups = {name: name.split()[0] for name in cases}
    known = ", ".join(dict.fromkeys(groups.values()))

    parser = argparse.ArgumentParser("benchmarks", description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", type=str.lower, metavar="NAME", help=f"any of {known}")
    parser.add_argument(
        "--json", type=Path, default="benchmark-results/results.json", metavar="FILE"
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(groups.values()):
        sys.exit(f"error: there is no benchmark {', '.join(sorted(unknown))}; these exist: {known}")
    if not importlib.util.find_spec("matplotlib"):
        sys.exit("error: the plot needs matplotlib; install the bench extra")

    chosen = [name for name in cases if groups[name] in options.names or not options.names]
    device = jax.devices()[0]
    if capability(device) != 9 and on_gpu.keys() & chosen:
        message = f"only `load` runs without a Hopper GPU, and this is a {device.device_kind}"
        if options.names:
            sys.exit(f"error: {message}")
        print(message, file=sys.stderr)
        chosen = list(loading.CASES)
    try:
        _run([cases[name] for name in chosen], options.json)
    except OSError as error:
        sys.exit(f"error: {error}")


def _run(cases: Sequence[Callable[[], Result]], path: Path) -> None:
    from benchmarks import report  # It needs an extra.

    path.parent.mkdir(parents=True, exist_ok=True)
    print(report.TABLE_HEAD)
    results = []
    for case in cases:
        results.append(case())
        print(report.table_row(results[-1]), flush=True)
        report.save(results, path)  # A later failure then loses nothing.
    print(f"Wrote {path} and {path.with_suffix('.png')}", file=sys.stderr)


if __name__ == "__main__":
    main()
