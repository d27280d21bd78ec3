"""Compiles the kernels for each chip, which needs JAX's CUDA plugin but no GPU."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compile_for import SHARED_KIB, names_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin"),
]
WIDE = "attention512", "paged512", "latent"
# The most bytes, where these do spill. Raise a limit only with a timing that shows no loss.
SPILLS = {
    90: {
        "loss": 32,
        "short_k": 96,
        "diffusion": 104,
        "fp8_layer": 352,
        "attention128": 48,
        "attention256": 52,
        "attention512": 56,
        "paged512": 36,
        "latent": 36,
        "biased128": 48,
        "paged128": 16,
        "delta_rule": 352,  # On mma, k's gradient spills 48 bytes and is no faster.
        "delta_rule_step": 8,
        "wide_layer_norm": 216,
    },
    # The delta rule's kernels have been timed only on Hopper's tier.
    80: {"grouped": 4, "experts": 4, "wide_rms_norm": 64, "wide_layer_norm": 368}
    | {"delta_rule": 48, "delta_rule_step": 48},
    86: {"delta_rule": 52, "delta_rule_step": 12, "wide_rms_norm": 64, "wide_layer_norm": 368},
    89: {"delta_rule": 52, "delta_rule_step": 12, "wide_rms_norm": 64, "wide_layer_norm": 368},
    100: {
        "paged512": 20,
        "latent": 24,
        "paged128": 80,
        "delta_rule": 84,
        "delta_rule_step": 16,
        "unmasked128": 192,
        "wide_layer_norm": 456,
    },
    120: {
        "smoothed_loss": 16,
        "attention128": 16,
        "paged128": 32,
        "paged512": 16,
        "latent": 28,
        "delta_rule": 132,
        "wide_rms_norm": 56,
        "wide_layer_norm": 528,
    },
}


def compiled(module, *arguments):
    result = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PALLAS_KERNELS_ARCH": "auto"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:]
    return result.stdout


@pytest.mark.parametrize(
    "sm",
    [sm if sm in (89, 90) else pytest.param(sm, marks=pytest.mark.rotated) for sm in SHARED_KIB],
)
# Each worker can take one half.
@pytest.mark.parametrize("part", [0, 1, pytest.param("wide", marks=pytest.mark.rotated)])
def test_every_kernel_fits_shared_memory_and_registers(sm, part, pytestconfig):
    names = [name for name in names_for(sm) if (name in WIDE) == (part == "wide")]
    names = names if part == "wide" else names[part::2]
    if sm == 89 and pytestconfig.option.commit:  # In all but fp8 it is like sm_86.
        names = [name for name in names if "fp8" in name] or pytest.skip("no case has fp8")
    output = compiled("tests.compile_for", sm, *names)
    assert not re.search(r"^W\d+ .*", output, re.MULTILINE)  # XLA's warnings.
    assert not re.findall(r".*instructions are serialized.*", output)  # No wgmma overlaps then.
    _, *cases = re.split("^case ", output, flags=re.MULTILINE)
    assert cases
    for report in cases:
        assert set(re.findall(r"entry function .* for 'sm_(\d+)", report)) == {str(sm)}, report
        allowed = SPILLS.get(sm, {}).get(report.split()[0], 0)
        assert max(map(int, re.findall(r"(\d+) bytes spill", report))) <= allowed, report


@pytest.mark.rotated
def test_a_burst_launches_each_matmul_once():
    """XLA can copy a kernel into a fusion, which no lowering shows."""
    bursts = re.findall(r"^kernels: (.*)", compiled("tests.compile_burst"), re.MULTILINE)
    assert [each.split().count("gemv") for each in bursts] == [5, 5]  # A layer's, and the head.


@pytest.mark.rotated
def test_a_hybrid_model_runs_on_the_kernels_and_updates_its_states_in_place():
    assert re.findall(r"(\d+) copies", compiled("tests.compile_hybrid")) == ["0"] * 4


def test_a_model_that_is_split_over_eight_sm_90_gpus_gathers_only_logits():
    report = compiled("tests.compile_split", 2)
    assert re.findall(r"^  (.*)", report, re.MULTILINE) == [
        *("5 all-reduce bf16[1,1,8192]", "1 all-gather f32[128256]"),
        *("5 all-reduce bf16[1,2048,8192]", "1 all-gather f32[256,128256]"),
    ]
