"""`python -m pallas_kernels.check`, as far as that goes without a GPU."""

import inspect
import sys

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels import fallback, timing
from pallas_kernels.check import __main__ as command
from pallas_kernels.check import worker
from pallas_kernels.check.cases import CASES, Case
from pallas_kernels.norm import forward
from pallas_kernels.target import as_gpu
from tests.support import KERNEL, ON_GPU, lower_for_cuda

NORM = Case(pk.rms_norm, [(4, 64), (64,)])
FAKE_WORKER = """
import os, signal, sys, time
name = sys.argv[1]
if name == "hangs":
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    time.sleep(60)
if name == "crashes":
    os.kill(os.getpid(), signal.SIGKILL)
if name == "raises":
    raise RuntimeError("an illegal address")
print('noise\\n["ok", "", [2.0, 3.0]]')
"""


def outline(case):
    """Returns the case's function, and its operands' shapes."""
    function = None

    def build():
        nonlocal function
        function, operands = case.built()
        return operands

    operands = jax.eval_shape(build)
    return function, operands


@pytest.mark.slow
def test_every_op_with_a_kernel_has_a_case():
    with as_gpu(9.0), pk.explain() as choices:
        for function, operands in map(outline, CASES.values()):
            jax.eval_shape(function, *operands)
    functions = {name: f for name in pk.__all__ if inspect.isfunction(f := getattr(pk, name))}
    wanted = {
        n for n, f in functions.items() if "implementation" in inspect.signature(f).parameters
    }
    assert wanted - {each.op for each in choices} == {"use_implementation", "dot_product_attention"}


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("capability", [8.6, 9.0])
def test_every_case_lowers_or_says_that_it_needs_hopper(capability):
    fallback.warn_once.cache_clear()
    without = []
    for name, case in CASES.items():
        function, operands = outline(case)
        with as_gpu(capability):
            obstacle = worker._obstacle(function, operands)
        if obstacle:
            assert "needs a Hopper GPU" in obstacle or "99 KiB of shared memory" in obstacle
            without.append(name)
        else:
            assert "mosaic_gpu" in lower_for_cuda(function, *operands, capability=capability)
    on_8_6 = ["quant_matmul, both in int8", "flash_attention, heads of 512", "conv2d"]
    assert without == ([] if capability == 9 else on_8_6)


def test_a_right_kernel_is_timed_and_a_wrong_one_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "kernel_microseconds", lambda programs, *_, **__: [2.0, 3.0])
    assert worker.examine(NORM, tmp_path / "lock", KERNEL) == ("ok", "", [2.0, 3.0])
    right = forward.normalize
    monkeypatch.setattr(forward, "normalize", lambda *x, **y: tuple(2 * z for z in right(*x, **y)))
    wrong = Case(lambda *x: pk.rms_norm(*x), NORM.shapes, has_gradients=False)
    result, note, _ = worker.examine(wrong, tmp_path / "lock", KERNEL)
    assert result == "wrong" and note.startswith("the kernel is off by")


def test_a_case_that_hangs_or_crashes_does_not_stop_the_rest(monkeypatch, capsys):
    monkeypatch.setattr(command, "_WORKER", [sys.executable, "-c", FAKE_WORKER])
    assert command.report(["hangs", "crashes", "raises", "works"], jobs=2) == 3
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| hangs | hung |  |  |  |  |",
        "| crashes | crashed |  |  |  | SIGKILL |",
        "| raises | failed |  |  |  | RuntimeError: an illegal address |",
        "| works | ok | 2.0 | 3.0 | 1.50× |  |",
    ]


def test_the_command(monkeypatch, capsys):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # So that it is restored.
    with pytest.raises(SystemExit, match="no case has 'fft'"):
        command.main(["FFT"])
    if not ON_GPU:
        with pytest.raises(SystemExit, match="need an NVIDIA GPU"):
            command.main([])
        return
    command.main(["rms_norm"])
    assert "| rms_norm | ok |" in capsys.readouterr().out
