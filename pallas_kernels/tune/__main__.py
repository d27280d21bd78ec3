"""Finds the fastest tiles for matmuls on this GPU, and stores them for every later program."""

import argparse
import concurrent.futures
import multiprocessing
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels.dispatch import use_implementation
from pallas_kernels.matmul import tuned
from pallas_kernels.presets import MODELS, SCHEMES
from pallas_kernels.target import Target, capability, current_target
from pallas_kernels.tune.flags import StoreOnce
from pallas_kernels.tune.sweep import sweep
from pallas_kernels.tune.workloads import Workload

_MOST_VALUES = 2**31 - 1  # In an operand or a result.


def main(arguments: Sequence[str] | None = None) -> None:
    workload, jobs = _parse(arguments)
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # So that processes can share the GPU.
    if (capability(device := jax.devices()[0]) or 0) < 8:
        sys.exit(f"error: tuning needs an NVIDIA GPU from Ampere on, not {device.device_kind}")
    try:
        with use_implementation("pallas"):  # Even where XLA has won before.
            requests = workload.requests()
        _run(requests, current_target(), jobs)
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")


def _run(requests: dict[str, tuned.Request], target: Target, jobs: int) -> None:
    path = tuned.users_path(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    count = sum(len(request.candidates) for request in requests.values())
    print(f"Trying {count} kernels for {len(requests)} matmuls", file=sys.stderr)
    print("| Matmul | Heuristic, µs | Best, µs | Ratio | XLA's time | Tiles |")
    print("|---" * 6 + "|")
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(jobs, context) as pool,
    ):
        gpu: Any = manager.Lock()
        keys = {pool.submit(sweep, request, target, gpu): key for key, request in requests.items()}
        try:
            for done in concurrent.futures.as_completed(keys):
                key = keys[done]
                outcome = done.result()
                for tiles in outcome.wrong:
                    print(f"{key}: left out {tiles}, whose result is wrong", file=sys.stderr)
                tuned.store(path, key, outcome.tiles)
                if percent := outcome.xla_percent:
                    tuned.store(path, tuned.xla_key(key), tuned.XlaTime(percent))
                before = outcome.heuristic_microseconds
                after = outcome.microseconds
                entry = " ".join(f"{k}={v}" for k, v in tuned.as_entry(outcome.tiles).items())
                times = f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}×"
                cells = key, *times, f"{percent}%" if percent else "", entry
                print(f"| {' | '.join(cells)} |", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    print(f"Wrote {path}", file=sys.stderr)


def _parse(arguments: Sequence[str] | None) -> tuple[Workload, int]:
    parser = argparse.ArgumentParser(
        "pallas_kernels.tune", description=__doc__, allow_abbrev=False, exit_on_error=False
    )
    add = parser.add_argument
    add("shapes", nargs="*", type=_shape, metavar="MxKxN", help="a matmul, such as 313x960x2560")
    parser.register("action", None, StoreOnce)
    add("--preset", nargs="+", default=[], type=str.lower, choices=MODELS, help="a model's layers")
    add("--tokens", nargs="+", default=[1, 2048], type=_count, help="rows for a preset (1 2048)")
    add("--quantize", type=str.lower, choices=SCHEMES, help="of the weights")
    add("--transpose_b", action="store_true", help="the shapes' weights are stored as [N, K]")
    add("--gradients", action="store_true", help="as in training: forward and backward")
    add("--jobs", default=min(os.cpu_count() or 1, 4), type=_count, help="compiling processes (4)")
    try:
        given = parser.parse_args(arguments)
    except argparse.ArgumentError as error:
        sys.exit(f"error: {error}")
    if not given.shapes and not given.preset:
        sys.exit(f"error: give shapes such as 313x960x2560, or --preset {' or '.join(MODELS)}")
    if any(max(given.tokens) * MODELS[name].mlp_width > _MOST_VALUES for name in given.preset):
        sys.exit(f"error: {max(given.tokens)} tokens make a matrix of over {_MOST_VALUES} values")
    sizes = tuple(given.shapes), tuple(given.preset), tuple(given.tokens)
    return Workload(*sizes, given.quantize, given.transpose_b, given.gradients), given.jobs


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _shape(text: str) -> tuple[int, int, int]:
    if len(sizes := re.split("[xX×]", text)) != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, such as 313x960x2560")
    m, k, n = map(_count, sizes)
    if max(m * k, k * n, m * n) > _MOST_VALUES:
        raise argparse.ArgumentTypeError(f"{text} has a matrix of over {_MOST_VALUES} values")
    return m, k, n


if __name__ == "__main__":
    main()
