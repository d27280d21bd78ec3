"""However a step is divided, its losses are one device's."""

import socket

import jax
import pytest

from tests.train.runs import finish, losses, on_cpu, run, start
from train.trainer.devices import Placement
from train.trainer.settings import Run

pytestmark = on_cpu
OPTIONS = {"model.family": "llama", "model.kv_heads": 1, "model.dropout": 0.1}


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_device") / "run"
    finish(start(folder, OPTIONS))
    return pytest.approx(losses(folder), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"fsdp": True, "remat": True}], ids=["data parallel", "FSDP"]
)
def test_four_devices(one_device, options, tmp_path):
    assert jax.device_count() == 4
    assert run(tmp_path / "run", OPTIONS | options) == one_device


@pytest.mark.slow
def test_two_processes(one_device, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        coordinator = f"127.0.0.1:{spare.getsockname()[1]}"
    hosts = OPTIONS | {"fsdp": True, "hosts.coordinator": coordinator, "hosts.count": 2}
    processes = [start(tmp_path / "run", hosts | {"hosts.index": i}, devices=2) for i in range(2)]
    try:
        first, _ = map(finish, processes)
    finally:
        for process in processes:
            process.kill()
    assert "on 4 × cpu" in first
    assert losses(tmp_path / "run") == one_device
    assert (tmp_path / "run" / "model" / "model.safetensors").exists()


@pytest.mark.rotated
@pytest.mark.slow
def test_experts_on_four_devices(tmp_path):
    options = OPTIONS | {"model.experts": 4, "steps": 3}
    finish(start(tmp_path / "one", options))
    ours = run(tmp_path / "four", options | {"fsdp": True})
    assert ours == pytest.approx(losses(tmp_path / "one"), 1e-4)


@pytest.mark.rotated
@pytest.mark.slow
def test_muon_on_four_devices_and_resumed(tmp_path):
    options = OPTIONS | {"model.experts": 4, "optimizer.name": "muon", "optimizer.decay_steps": 6}
    finish(start(tmp_path / "split", options | {"steps": 3}))
    split = run(tmp_path / "split", options | {"fsdp": True, "resume": True})
    assert split == pytest.approx(run(tmp_path / "whole", options), 1e-3)
    assert split[-1] < split[0]


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_fp8_follows_the_plain_run(family, tmp_path):
    options = {"model.family": family, "fsdp": True}
    plain = run(tmp_path / "plain", options)
    rounded = run(tmp_path / "fp8", options | {"model.fp8": True})
    assert rounded != plain and rounded == pytest.approx(plain, 0.01)


@pytest.mark.slow
def test_accumulation(tmp_path):
    sliced = run(tmp_path / "sliced", {"accumulation": 2, "fsdp": True})
    assert sliced == pytest.approx(run(tmp_path / "whole"), 1e-4)


def test_fsdp_splits_the_first_axis_that_it_can():
    placed = Placement(Run(fsdp=True)).weight(jax.numpy.zeros((65, 32)))
    assert placed.addressable_shards[0].data.shape == (65, 8)


@pytest.mark.rotated
@pytest.mark.slow
def test_recurrent_layers_on_four_devices(tmp_path):
    options = {"model.family": "qwen3_5", "model.layers": 4, "steps": 3}
    finish(start(tmp_path / "one", options))
    shared = run(tmp_path / "four", options | {"fsdp": True, "remat": True})
    assert shared == pytest.approx(losses(tmp_path / "one"), 1e-4)
