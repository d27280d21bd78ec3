import dataclasses
import itertools
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.__main__ import main
from benchmarks.harness import roofline
from benchmarks.harness.result import Result
from benchmarks.inference import cache, generation, loading, steps
from benchmarks.ops.dense import timed
from benchmarks.serving import offline, picture_chats, workloads
from benchmarks.training import chat_lora, post_training
from infer.engine.device import capacity
from pallas_kernels import timing
from pallas_kernels.norm import forward
from tests.support import ON_GPU, assert_parity, normals


@pytest.mark.parametrize("fault", [1.05, jnp.nan])
def test_the_parity_rule_catches_a_wrong_kernel(fault, monkeypatch):
    right = forward.normalize
    monkeypatch.setattr(forward, "normalize", lambda *a, **k: (right(*a, **k)[0] * fault,))
    with pytest.raises(AssertionError, match="the kernel is off by"):
        assert_parity(lambda x, scale: pk.rms_norm(x, scale), *normals((4, 64), (64,)))


def test_table_json_and_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(loading, "run", lambda name: Result(name, "MiB", 4, {"peer": 2}, 0.5))
    main(["load", "--json", str(tmp_path / "new" / "out.json")])
    assert "| 4.0 MiB |  | peer 2.0 | 0.50× |" in capsys.readouterr().out
    rows = json.loads((tmp_path / "new" / "out.json").read_text())["results"]
    assert [row["name"] for row in rows] == list(loading.CASES)
    assert (tmp_path / "new" / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_roofline_takes_what_counts_operations_and_bytes(tmp_path):
    product, norm = (timed("a b", 100, {"XLA": 150}, flops, 10**8, False) for flops in (10**10, 0))
    assert (product.ratio, product.rate, product.bytes_per_second) == (1.5, "100 TFLOP/s", 1e12)
    for name, results in ("some", [product, norm]), ("none", [norm]):
        roofline.save(results, "NVIDIA H100 80GB HBM3", tmp_path / f"{name}.png")
    assert [path.name for path in tmp_path.iterdir()] == ["some.png"]


def test_unknown_name():
    with pytest.raises(SystemExit, match=r"no benchmark gemv; these exist: embed, .*matmul, "):
        main(["gemv"])


def test_kernels_may_come_in_another_order_in_each_call(monkeypatch):
    extension = types.SimpleNamespace(_cupti_init=(records := []).clear)
    extension._cupti_get_timings = lambda finalize: records
    library = types.SimpleNamespace(_mosaic_gpu_ext=extension)
    monkeypatch.setattr(timing.profiler, "mosaic_gpu_lib", library)
    orders = itertools.cycle(itertools.permutations([("a", 0.25), ("b", 0.5), ("c", 1.0)]))

    def launch(*_):
        records.extend(next(orders))

    times = timing._milliseconds(launch, itertools.repeat(()), rest=0)
    assert times == [1.75] * timing.RUNS


def test_a_profiler_that_cannot_start_is_named(monkeypatch):
    def broken(*_, **__):
        raise SystemError("exception could not be translated")

    monkeypatch.setattr(timing.profiler, "measure", broken)
    with pytest.raises(OSError, match="nvidia-cuda-cupti"):
        timing.kernel_microseconds([jnp.negative], normals((2**20,)), rest=0)


@pytest.mark.slow
def test_a_generation_job_is_checked_and_timed_beside_xla(monkeypatch):
    sizes = {"width": 64, "mlp_width": 64, "heads": 2, "kv_heads": 1, "vocabulary": 256}
    config = random_llama.resized(1, **sizes)
    use = pk.use_implementation
    monkeypatch.setattr(pk, "use_implementation", lambda name: use(name if ON_GPU else "xla"))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    rates = generation._measure(generation.Job(config, 2, 8, 40))
    assert list(rates) == ["ours", "XLA"]
    assert min(rates.values()) > 0


@pytest.mark.slow
def test_a_chat_holds_less_than_all_of_its_pages(monkeypatch):
    monkeypatch.setattr(capacity, "buckets", lambda *_: capacity.Buckets((1,), (64, 256)))
    sizes = {"width": 16, "mlp_width": 16, "heads": 1, "kv_heads": 1, "head_dim": 8}
    tiny = random_llama.resized(6, family="gemma3_text", vocabulary=64, **sizes)
    peak, decoding, whole = cache.mebibytes(tiny, 4096)
    pages = np.array([peak, decoding]) / whole * 6 * 64
    # Five layers hold a window of 17 pages, and 4 more for a step of the last prompt, which has 63.
    assert pages.round().tolist() == [63 + 5 * 21, 64 + 5 * 17]


@pytest.mark.rotated
@pytest.mark.slow
def test_workloads_are_timed_at_once_and_as_they_arrive(monkeypatch):
    tiny = random_llama.resized(1, width=8, mlp_width=8, heads=1, kv_heads=1, vocabulary=10_100)
    for name in (names := ("agents", "rollouts", "mixed")):
        short = {"requests": 3, "prompt": (4, 9), "new": (2, 4), "shared": 70}
        changed = dataclasses.replace(workloads.WORKLOADS[name], **short)
        monkeypatch.setitem(workloads.WORKLOADS, name, changed)
    ours = offline.Ours(offline.random_engine(tiny))
    timings = offline.measure(offline.Suite(tiny, names, ("mixed",)), ours)
    assert tuple(timings.seconds) == names and min(timings.seconds.values()) > 0
    assert all(0 < median <= worst for median, worst in timings.delays["mixed"])
    assert ours.engine.is_idle


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("model", picture_chats.SHAPES)
def test_chats_with_pictures_are_timed(model, monkeypatch, tmp_path):
    shapes = picture_chats.SHAPES[model]
    small = {"layers": 1, "width": 16, "mlp_width": 16, "heads": 1, "kv_heads": 1}
    text = dataclasses.replace(shapes.text, vocabulary=300, context=2048, **small)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_heads": 1}
    vision = shapes.config["vision_config"] | vision | {"num_hidden_layers": 1, "depth": 1}
    shapes = shapes._replace(text=text, config=shapes.config | {"vision_config": vision})
    for name in "_REQUESTS", "_SINGLES", "_NEW_TOKENS":
        monkeypatch.setattr(picture_chats, name, 2)
    answer = picture_chats.our_answers(text, picture_chats.write(shapes, tmp_path))
    assert min(picture_chats.measure(answer)) > 0


@pytest.mark.slow
def test_steps_are_timed():
    config = random_llama.resized(1, width=64, mlp_width=64, heads=2, kv_heads=1, vocabulary=256)
    times = steps.milliseconds(config, [steps.prepared(config, tokens) for tokens in (1, 5)])
    assert len(times) == 2 and min(times) > 0


@pytest.mark.rotated
@pytest.mark.slow
def test_drafting_steps_are_timed(monkeypatch):
    sizes = {"width": 16, "mlp_width": 16, "heads": 1, "kv_heads": 1, "vocabulary": 32}
    monkeypatch.setattr(steps, "_KEYS", 16)
    monkeypatch.setattr(steps, "_NEW_TOKENS", 9)
    times = steps.without_and_with_drafts(random_llama.resized(4, family="qwen3_5_text", **sizes))
    assert len(times) == 2 and min(times) > 0


@pytest.mark.slow
def test_an_epoch_of_chats_is_timed(monkeypatch, tmp_path):
    config = random_llama.resized(1, width=64, mlp_width=64, heads=1, kv_heads=1, vocabulary=256)
    use = pk.use_implementation
    monkeypatch.setattr(pk, "use_implementation", lambda name: use(name if ON_GPU else "xla"))
    assert chat_lora._our_rate(chat_lora._written(config, 4, tmp_path)) > 0


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("name", ["DPO", "GRPO", "FIRST_STEP"])
def test_post_training_is_timed(name, monkeypatch, tmp_path):
    job = getattr(post_training, name)
    tiny = random_llama.resized(1, width=64, mlp_width=64, heads=1, kv_heads=1, vocabulary=256)
    flags = job.flags | {"model.context": 32, "batch_size": 8, "accumulation": 1}
    flags |= {"grpo.max_new_tokens": 4} if name == "GRPO" else {}
    lengths = dict.fromkeys(job.lengths, (3, 9))
    arguments = post_training.Job(tiny, job.config, flags, 16, lengths).write(tmp_path)
    use = pk.use_implementation
    monkeypatch.setattr(pk, "use_implementation", lambda name: use(name if ON_GPU else "xla"))
    if name == "FIRST_STEP":
        assert post_training.seconds_to_the_first_step(arguments, str(tmp_path / "cache")) > 0
    else:
        assert post_training.seconds_of_steps(arguments, (1, 2) if name == "GRPO" else None) > 0
