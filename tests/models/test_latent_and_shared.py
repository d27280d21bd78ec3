"""Gemma 4, GLM and DeepSeek, whose caches are unusual. Their logits are in test_checkpoints.py."""

import string

import jax
import ml_dtypes
import numpy as np
import pytest

import models
import pallas_kernels as pk
from infer import quantize
from infer.engine.device.programs import Shape
from models.checkpoint.read import named_parameters
from models.nn.linear import linears
from tests.checkpoints import (
    CHECKPOINTS,
    copy_checkpoint,
    edit_json,
    with_drafting_head,
    with_tokenizer,
)
from tests.infer.engines import (
    CONTEXT,
    assert_greedy,
    assert_same,
    exact_arithmetic,  # noqa: F401
    ids,
    logits_of,
    small_engine,
)
from tests.models.test_checkpoints import (
    assert_matches_transformers,
    edit_tensors,
    expected,
    prefill_then_decode,
)
from tests.support import KERNEL, runs_attention, two_devices
from tests.train.runs import rows, run
from train.language.lora import Lora

NAMES = ["glm4", "gemma4", "deepseek-v3", "gemma4-moe"]


def long_checkpoint(name, parent):
    folder = with_tokenizer(name, parent)
    edit_json(folder / "config.json", lambda config: config.update(max_position_embeddings=CONTEXT))
    return folder


def shapes_of(engine):
    return {key for key in engine._loop.runner.compiler._programs if isinstance(key, Shape)}


def test_the_cache_holds_only_latents_and_nothing_for_layers_that_share():
    glm, gemma = (models.load(CHECKPOINTS / name).new_states(3) for name in NAMES[:2])
    assert [[x.shape for x in state] for state in glm] == [[(3, 64, 1, 24 + 8)]] * 2
    assert [[x.shape[3] for x in state] for state in gemma] == [[8, 8], [16, 16], [], []]


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*NAMES[:2], *(pytest.param(x, marks=pytest.mark.rotated) for x in NAMES[2:])]
)
def test_the_engine_through_chunks_prefix_hits_and_evictions(name, tmp_path, monkeypatch):
    folder = long_checkpoint(name, tmp_path)
    engine = small_engine(folder, cache_tokens=320)
    runner = engine._loop.runner
    runner._allocate()
    runner._cache = jax.tree.map(lambda pages: pages * np.nan, runner._cache)
    scheduler, evicted = type(engine._loop.roster.scheduler), []
    evict = scheduler._evict
    monkeypatch.setattr(scheduler, "_evict", lambda *given: evicted.append(evict(*given)))

    prompts = [ids(5), ids(150, 1), ids(60, 2), [*ids(150, 1)[:140], 3]]
    results = engine.generate(prompts, max_new_tokens=70, logprobs=0)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(folder, prompt, result)
        table = jax.nn.log_softmax(logits_of(folder, [*prompt, *result.token_ids[:-1]]))
        chosen = table[len(prompt) - 1 + np.arange(70), np.array(result.token_ids)]
        np.testing.assert_allclose(result.logprobs, chosen, atol=2e-4)
    assert evicted
    assert any(shape.lean_pages for shape in shapes_of(engine)) == (name != "gemma4-moe")

    [[state]] = engine.prepare([ids(100, 3)], max_new_tokens=1, prompt_logprobs=True)
    [scored] = engine.completions([state])
    table = jax.nn.log_softmax(logits_of(folder, ids(100, 3)))
    wanted = table[np.arange(99), np.array(ids(100, 3)[1:])]
    np.testing.assert_allclose(scored.prompt_logprobs[-99:], wanted, atol=2e-4)
    [[state]] = engine.prepare([prompt := [*ids(100, 3), 4]], max_new_tokens=3)
    assert_greedy(folder, prompt, *engine.completions([state]))
    assert state.cached_tokens == 64


@pytest.mark.rotated
@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize("name", NAMES[:2])
def test_a_lean_step_on_the_kernels(name, tmp_path):
    folder = long_checkpoint(name, tmp_path)
    prompts = [ids(3), ids(45, 1)]
    with pk.use_implementation(KERNEL):
        engine = small_engine(folder, "float16", cache_tokens=256)
        results = engine.generate(prompts, max_new_tokens=2)
        assert any(shape.lean_pages for shape in shapes_of(engine))
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(folder, prompt, result, margin=0.05)


@pytest.mark.rotated
@pytest.mark.slow
@two_devices
@pytest.mark.parametrize("name", NAMES)
def test_split_over_two_devices(name, tmp_path):
    folder = long_checkpoint(name, tmp_path)
    options = {"max_new_tokens": 5, "logprobs": 0}
    engines = (small_engine(folder, cache_tokens=256, tensor_parallel=n) for n in (2, 1))
    assert_same(*(engine.generate([ids(40), ids(3, 1)], **options) for engine in engines))


@pytest.mark.slow
def test_gemma_4_as_published(tmp_path):
    """It has other keys for the global layers, and weights for layers that share a cache."""

    def edit(config):
        [own] = config.pop("per_layer_config").values()
        config.update(global_head_dim=16, num_global_key_value_heads=own["num_key_value_heads"])

    edit_json((folder := copy_checkpoint("gemma4-moe", tmp_path)) / "config.json", edit)
    assert_matches_transformers(folder)
    unread = {"model.language_model.layers.3.self_attn.k_proj.weight": np.ones((32, 16), "f4")}
    edit_tensors(folder := copy_checkpoint("gemma4-multimodal", tmp_path), unread.__or__)
    assert_matches_transformers(folder)


def test_a_drafting_head_is_read_on_request_and_saved_under_its_own_names(tmp_path):
    folder = with_drafting_head("glm4", tmp_path)
    assert not hasattr(models.load(folder), "mtp")
    model = models.load(folder, "float32", drafting_head=True)
    models.save(model, tmp_path / "saved")
    again = models.load(tmp_path / "saved", "float32", drafting_head=True)
    assert b"model.layers.2.eh_proj" in (tmp_path / "saved" / "model.safetensors").read_bytes()
    jax.tree.map(np.testing.assert_array_equal, again, model)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm4", "gemma4", "ministral3"])
def test_fp8_checkpoints(name, tmp_path):
    """Ministral 3 has one scale for each tensor, and the others one for each block."""
    in_blocks = name != "ministral3"

    def in_fp8(tensors):
        for key in [key for key in tensors if key.endswith(("_proj.weight", "_mqa.weight"))]:
            tensors[f"{key}_scale_inv"] = np.full((1, 1) * in_blocks, 2.0**-6, np.float32)
            tensors[key] = (tensors[key].astype(np.float32) * 64).astype(ml_dtypes.float8_e4m3fn)
            if not in_blocks:
                tensors[key.replace("weight", "activation_scale")] = np.ones((), np.float32)
        return tensors

    edit_tensors(folder := copy_checkpoint(name, tmp_path), in_fp8)
    method = {"quant_method": "fp8", "weight_block_size": [128, 128] if in_blocks else None}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=method))
    model, (tokens, logits) = models.load(folder, "float32"), expected(folder)
    assert model.layers[1].self_attn.o_proj.is_quantized
    errors = jax.jit(prefill_then_decode)(model, tokens) - logits[:, -2:]
    assert 0 < np.abs(errors).mean() < 0.25 * np.abs(logits).mean()


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm4", "gemma4", "gemma4-moe"])
def test_calibrated_quantization(name, tmp_path):
    (tmp_path / "text.txt").write_text(f"{string.ascii_lowercase} " * 20)
    flags = f"--model={with_tokenizer(name, tmp_path)}", f"--calibration={tmp_path / 'text.txt'}"
    flags += "--quantize=int8", "--dtype=float32", "--implementation=xla"
    quantize.main([*flags, f"--out_dir={tmp_path / 'out'}"])
    model, (tokens, logits) = models.load(tmp_path / "out", "float32"), expected(CHECKPOINTS / name)
    assert {key.split(".")[-1] for key, y in linears(model).items() if not y.is_quantized} <= {
        "kv_b_proj"
    }
    errors = jax.jit(prefill_then_decode)(model, tokens) - logits[:, -2:]
    assert 0 < np.abs(errors).mean() < 0.1 * np.abs(logits).mean()


@pytest.mark.rotated
@pytest.mark.slow
def test_an_adapter_beside_the_latents_maps_is_absorbed_too():
    model = models.load(CHECKPOINTS / "glm4", "float32")
    tokens, before = expected(CHECKPOINTS / "glm4")
    Lora(rank=2, targets="kv_b_proj").attach(model, seed=0)
    for name, factor in named_parameters(model).items():
        if name.endswith("lora_B"):
            factor.set_value(np.random.default_rng(0).normal(0, 0.3, factor.shape).astype("f4"))
    whole, cached = jax.jit(lambda m, t: (m(t), prefill_then_decode(m, t)))(model, tokens)
    np.testing.assert_allclose(cached, whole[:, -2:], atol=1e-4)
    assert np.abs(whole - before).max() > 0.01


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rank"), [("glm4", 0), ("gemma4-multimodal", 4), ("gemma4-moe", 0)]
)
def test_the_saved_model_is_the_trained_one(name, rank, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghijklmno " * 100)
    options = {"model.pretrained": with_tokenizer(name, tmp_path), "lora.rank": rank, "steps": 10}
    losses = run(tmp_path / "run", options | {"validation_batches": 1, "batch_size": 4})
    assert losses[-1] < losses[0]
    held_out = np.tile([*range(1, 16), 0], 10)
    windows = np.stack([held_out[i : i + 17] for i in np.linspace(0, 143, 4, dtype=int)])
    loss = models.load(tmp_path / "run" / "model", "float32").loss(windows[:, :-1], windows[:, 1:])
    assert loss == pytest.approx(rows(tmp_path / "run")[-1]["validation_loss"], 1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma4", {"num_kv_shared_layers": 3}, "layer 1 no cache of its kind"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"hidden_size": 8}}}, "hidden_size cannot differ"),
        ("glm4", {"n_group": 3}, "3 equal groups of 8 experts"),
        ("glm4", {"scoring_func": "softmax"}, "scoring_func"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "ministral3 or mistral"),
    ],
)
def test_bad_configs(name, changes, message, tmp_path):
    folder = copy_checkpoint(name, tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(changes))
    with pytest.raises(ValueError, match=message):
        models.load(folder)


def test_latents_have_no_fp8_cache():
    with pytest.raises(ValueError, match="no fp8 form"):
        models.load(CHECKPOINTS / "glm4", quantize="cache")
