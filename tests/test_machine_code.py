"""Compiles the kernels for each chip, which needs JAX's CUDA plugin but no GPU."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compile_for import SHARED_KIB

# The most bytes, where these do spill.
SPILLS = {
    90: {
        "loss": 32,
        "short_k": 96,
        "attention128": 160,
        "attention256": 48,
        "biased128": 48,
        "paged128": 16,
    },
    80: {"grouped": 4, "experts": 4},
    100: {"paged128": 80},
    120: {"smoothed_loss": 16, "attention128": 16, "paged128": 32},
}


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin")
@pytest.mark.parametrize("sm", SHARED_KIB)
def test_every_kernel_fits_shared_memory_and_registers(sm):
    result = subprocess.run(
        [sys.executable, "-m", "tests.compile_for", str(sm)],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PALLAS_KERNELS_ARCH": "auto"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:]
    assert not re.search(r"^W\d+ .*", result.stdout, re.MULTILINE)  # XLA's warnings.
    _, *cases = re.split("^case ", result.stdout, flags=re.MULTILINE)
    assert cases
    for report in cases:
        assert set(re.findall(r"entry function .* for 'sm_(\d+)", report)) == {str(sm)}, report
        allowed = SPILLS.get(sm, {}).get(report.split()[0], 0)
        assert max(map(int, re.findall(r"(\d+) bytes spill", report))) <= allowed, report
