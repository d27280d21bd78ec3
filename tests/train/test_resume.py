"""A run loses nothing: not to a stop, a kill, a divergence or another run."""

import os
import shutil
import signal
import types

import jax
import pytest
import safetensors.numpy

from tests.checkpoints import edit_json
from tests.train.runs import finish, losses, on_cpu, rows, run, start
from train import nanogpt
from train.trainer import step
from train.trainer.run_folder import RunFolder

OPTIONS = {"steps": 20, "model.dropout": 0.2, "optimizer.decay_steps": 20, "save_every": 5}
KILLED_WHILE_SAVING = """
import os, signal, sys
from train import nanogpt

def kill_before_commit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("checkpoints/10"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_commit)
nanogpt.main()
"""
UNFINISHED = ".orbax-checkpoint-tmp"
FULL_DISK = """
import resource
from train import nanogpt
from train.trainer.loop import Checkpoints, RunFolder

def limited(*arguments, write={writer}):
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    write(*arguments)

{writer} = limited
nanogpt.main()
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    run(folder, OPTIONS)
    return folder


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def resume(folder, *flags):
    nanogpt.main(["--out_dir", str(folder), "--resume", *flags])


def at_step(monkeypatch, when, action, steps_per_call=1):
    original = step.Trainer.advance

    def patched(trainer, state, index, count):
        state, metrics = original(trainer, state, index, count)
        if index < when <= index + count:
            action(metrics)
        return state, metrics

    monkeypatch.setattr(step.Trainer, "advance", patched)
    monkeypatch.setattr(step, "steps_per_call", lambda *_: steps_per_call)


@pytest.mark.rotated
@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize("options", [{"fsdp": True, "accumulation": 2}, {}])
def test_several_steps_in_a_call(options, tmp_path, monkeypatch):
    options = OPTIONS | options | {"steps": 12, "validate_every": 4}
    singly = run(tmp_path / "singly", options)
    at_step(monkeypatch, 0, None, steps_per_call=3)
    assert run(tmp_path / "whole", options) == pytest.approx(singly, 1e-5)
    validated = [row["step"] for row in rows(tmp_path / "whole") if "validation_loss" in row]
    assert validated == [4, 8, 12]

    at_step(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGINT), steps_per_call=3)
    with pytest.raises(SystemExit, match="130"):
        run(tmp_path / "run", options)
    assert os.listdir(tmp_path / "run" / "checkpoints") == ["3"]
    resume(tmp_path / "run", "--validate_every", "7")
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")


@pytest.mark.parametrize(
    ("flops", "period", "expected"), [(3e13, 250, 1), (1e12, 50, 25), (4e12, 50, 8), (1e9, 1, 2)]
)
def test_how_many_steps_a_gpu_gets_in_a_call(flops, period, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    task = types.SimpleNamespace(flops_per_step=flops * jax.device_count(), drawing=None)
    assert step.steps_per_call(nanogpt.Command(validate_every=period), task) == expected


@pytest.mark.slow
@on_cpu
def test_ctrl_c_saves_and_resuming_is_exact(unbroken, tmp_path, monkeypatch):
    at_step(monkeypatch, 7, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        run(tmp_path / "run", OPTIONS | {"steps": 10})
    assert os.listdir(tmp_path / "run" / "checkpoints") == ["7"]
    resume(tmp_path / "run", "--steps", "20")
    assert losses(tmp_path / "run") == losses(unbroken)
    ours, theirs = (f / "model" / "model.safetensors" for f in (tmp_path / "run", unbroken))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.slow
def test_a_kill_during_a_save_on_another_number_of_devices(unbroken, tmp_path):
    finish(start(tmp_path / "run", OPTIONS, command=("-c", KILLED_WHILE_SAVING)), -signal.SIGKILL)
    assert len(losses(tmp_path / "run")) == 10
    resume(tmp_path / "run")
    assert [row["step"] for row in rows(tmp_path / "run")] == list(range(1, 21))
    assert losses(tmp_path / "run") == pytest.approx(losses(unbroken), 1e-3)


@pytest.mark.slow
def test_a_non_finite_loss_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    at_step(monkeypatch, 9, lambda metrics: metrics.update(loss=float("nan")))
    with pytest.raises(SystemExit, match="loss is nan at step 9; the checkpoint of step 5 is kept"):
        run(tmp_path / "run", OPTIONS)
    assert os.listdir(tmp_path / "run" / "checkpoints") == ["5"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass --resume, --overwrite or another --out_dir"),
        ({"overwrite": True, "data.path": "absent"}, "does not exist"),
        ({"overwrite": True, "implementation": "pallas"}, "cannot use implementation='pallas'"),
        ({"overwrite": True, "validation_batches": 10**9}, "at most 16,777,216"),
        ({"overwrite": True, "optimizer.learning_rate": 1e38}, "nothing was saved"),
        ({"resume": True, "model.width": 64}, "the run's n_embd was 32, and is now 64"),
        ({"resume": True, "data.validation": 0.2}, "the run's data was"),
        ({"resume": True, "steps": 3}, "at step 20, past the 3"),
    ],
)
def test_a_refused_command_changes_nothing(finished, options, message):
    before = contents(finished)
    with pytest.raises(SystemExit, match=message):
        run(finished, OPTIONS | options)
    assert contents(finished) == before


def test_a_model_with_no_checkpoint_is_not_resumed(finished):
    shutil.rmtree(finished / "checkpoints")
    before = contents(finished)
    with pytest.raises(SystemExit, match="has a model but no checkpoint"):
        resume(finished)
    assert contents(finished) == before


def test_one_process_owns_the_folder(finished):
    with RunFolder(str(finished)).owned(), pytest.raises(SystemExit, match="another process"):
        run(finished, {"overwrite": True})


def test_a_run_that_a_killed_overwrite_set_aside_comes_back(finished):
    before, folder = contents(finished), RunFolder(str(finished))
    folder.set_aside()
    folder.metrics.write_text("of the killed run")
    with pytest.raises(SystemExit, match="exists: pass --resume"):
        run(finished)
    assert contents(finished) == before


@pytest.mark.parametrize("stuck", [False, True])
def test_late_writes_of_a_failed_save_do_not_keep_a_run_from_coming_back(
    finished, stuck, monkeypatch
):
    before, folder = contents(finished), RunFolder(str(finished))
    late = folder.checkpoints / f"4{UNFINISHED}" / "state"
    rmtree, writes = shutil.rmtree, iter(range(3))

    def refilled(path):
        rmtree(path)
        if next(writes, None) is not None:
            late.mkdir(parents=True, exist_ok=True)

    folder.set_aside()
    late.mkdir(parents=True)
    if stuck:  # A process ended while it was moving the run back.
        (finished / ".previous").rename(finished / ".moving")
    monkeypatch.setattr(shutil, "rmtree", refilled)
    with folder.owned():
        assert contents(finished) == before


def test_resuming_removes_what_a_failed_save_left(finished):
    late = finished / "checkpoints" / f"4{UNFINISHED}" / f"state{UNFINISHED}"
    late.mkdir(parents=True)
    (late / "manifest.ocdbt").write_bytes(b"half")
    resume(finished, "--steps", "21")
    assert os.listdir(finished / "checkpoints") == ["21"]


@pytest.mark.slow
def test_relative_paths_and_the_umask(unbroken, tmp_path, monkeypatch):
    shutil.copy(unbroken.parent / "text.txt", tmp_path)
    monkeypatch.chdir(tmp_path)
    run(tmp_path / "run", OPTIONS | {"data.path": "text.txt", "steps": 1})
    monkeypatch.chdir(unbroken)
    resume(tmp_path / "run", "--steps", "2")
    assert len(losses(tmp_path / "run")) == 2
    assert len({file.stat().st_mode for file in (tmp_path / "run" / "model").iterdir()}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer", "what"), [("RunFolder.replace", "cannot write"), ("Checkpoints.save", "cannot save")]
)
def test_a_full_disk_is_one_line_and_loses_nothing(finished, writer, what):
    before, command = contents(finished), ("-c", FULL_DISK.format(writer=writer))
    errors = finish(start(finished, {"overwrite": True}, command=command), 1)
    assert "Traceback" not in errors and errors.splitlines()[-1].startswith(f"error: {what}")
    for late in finished.glob(f"checkpoints/*{UNFINISHED}"):  # The next start would remove these.
        shutil.rmtree(late)
    assert contents(finished) == before


def test_overwriting_spares_other_files(finished):
    (finished / "notes.txt").write_text("mine")
    assert len(run(finished, OPTIONS | {"overwrite": True, "steps": 2})) == 2
    assert os.listdir(finished / "checkpoints") == ["2"]
    assert (finished / "notes.txt").read_text() == "mine"


def test_a_damaged_or_later_checkpoint_is_named(finished):
    checkpoint = finished / "checkpoints" / "20"
    for path in checkpoint.glob("state/ocdbt.*/d/*"):  # Some of their bytes are never read.
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"\x7f" * 4)
    with pytest.raises(SystemExit, match="checkpoints/20 is damaged"):
        resume(finished)
    (checkpoint / "state" / "manifest.ocdbt").write_bytes(b"broken")
    with pytest.raises(SystemExit, match="checkpoints/20 is damaged"):
        resume(finished)
    edit_json(checkpoint / "progress" / "metadata", lambda facts: facts.update(version=3))
    with pytest.raises(SystemExit, match="has format 3, but this release reads 2"):
        resume(finished)


@pytest.mark.slow
@on_cpu
def test_bfloat16_runs_save_every_bit_of_their_float32_weights(tmp_path):
    options = OPTIONS | {"dtype": "bfloat16", "fsdp": True, "steps": 4}
    run(tmp_path / "whole", options)
    run(tmp_path / "parts", options | {"steps": 2})
    resume(tmp_path / "parts", "--steps", "4")
    ours, theirs = (tmp_path / name / "model" / "model.safetensors" for name in ("parts", "whole"))
    assert ours.read_bytes() == theirs.read_bytes()
    weights = safetensors.numpy.load_file(ours).values()
    assert all((w.view("uint32") & 0xFFFF).any() for w in weights if w.ndim > 1)
