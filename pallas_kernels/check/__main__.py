"""Checks every op on this GPU against its reference, and times it beside XLA."""

import argparse
import concurrent.futures
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

from pallas_kernels.check.cases import CASES
from pallas_kernels.check.worker import Verdict
from pallas_kernels.target import capability, current_target

_WORKER = [sys.executable, "-m", "pallas_kernels.check.worker"]
_BYTES_FOR_A_JOB = 3 * 2**30


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("pallas_kernels.check", description=__doc__)
    parser.add_argument("ops", nargs="*", type=str.lower, help="only the cases with these words")
    words = parser.parse_args(arguments).ops
    if unknown := [word for word in words if not any(word in name for name in CASES)]:
        sys.exit(f"error: no case has {unknown[0]!r}. The cases are: {'; '.join(CASES)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # So that processes can share the GPU.
    if (capability(device := jax.devices()[0]) or 0) < 8:
        sys.exit(f"error: the kernels need an NVIDIA GPU from Ampere on, not {device.device_kind}")
    target = current_target()
    driver = " ".join(device.client.platform_version.split())
    print(f"{target.chip} (sm_{target.capability * 10:.0f}, {target.sms} SMs), {driver}")
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {platform.platform()}\n")
    memory = device.memory_stats() or {}  # The platform allocator keeps none.
    room = memory.get("bytes_limit", 0) // _BYTES_FOR_A_JOB
    names = [name for name in CASES if not words or any(word in name for word in words)]
    if faults := report(names, jobs=max(min(os.cpu_count() or 1, room, 8), 1)):
        sys.exit(f"\n{faults} of {len(names)} cases went wrong. Please report this whole output.")


def report(names: Sequence[str], jobs: int) -> int:
    """Prints a row for each case, and returns how many went wrong."""
    print("| Case | Result | Kernel, µs | XLA, µs | Speed-up | Note |\n|---|---|---|---|---|---|")
    faults = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(jobs) as pool,
    ):
        verdicts = pool.map(_in_a_process, names, [Path(folder) / "lock"] * len(names))
        for name, (result, note, times) in zip(names, verdicts, strict=True):
            cells = ["", "", ""]
            if times:
                cells = [f"{times[0]:.1f}", f"{times[1]:.1f}", f"{times[1] / times[0]:.2f}×"]
            note = note.replace("|", "/")[:300]
            print(f"| {' | '.join([name, result, *cells, note])} |", flush=True)
            faults += result not in ("ok", "no kernel")
    return faults


def _in_a_process(name: str, lock: Path) -> Verdict:
    environment = os.environ | {"JAX_TRACEBACK_FILTERING": "off"}  # It would add a last line.
    done = subprocess.run(
        [*_WORKER, name, lock], capture_output=True, text=True, errors="replace", env=environment
    )
    last_error = done.stderr.strip().rpartition("\n")[2]
    if done.returncode == 0:
        return Verdict(*json.loads(done.stdout.splitlines()[-1]))
    if done.returncode == -signal.SIGALRM:
        return Verdict("hung")
    if done.returncode < 0:
        return Verdict("crashed", f"{signal.Signals(-done.returncode).name} {last_error}".strip())
    return Verdict("failed", last_error)


if __name__ == "__main__":
    main()
