"""Speculation with a checkpoint's own head. test_loop.py fuzzes its host side on a fake device."""

import string

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import models
import pallas_kernels as pk
from infer import Engine, generate, merge, quantize
from infer.engine.device import capacity, runner
from infer.engine.loop.pipeline import Pipeline
from infer.engine.options import Request
from models.text.layouts import WholeLayout
from tests.checkpoints import CHECKPOINTS, edit_json, with_drafting_head
from tests.infer.engines import (
    BUCKETS,
    CONTEXT,
    LETTERS,
    assert_greedy,
    assert_same,
    counts,
    exact_arithmetic,  # noqa: F401
    ids,
    small_engine,
)
from tests.models.test_checkpoints import edit_tensors
from tests.support import KERNEL, runs_attention, two_devices
from tests.train.runs import run


@pytest.fixture(autouse=True)
def one_size_of_burst(monkeypatch):
    monkeypatch.setattr(capacity, "_DRAFTING_ROWS", (3,))


def checkpoint(name, parent):
    folder = with_drafting_head(name, parent)
    edit_json(folder / "config.json", lambda config: config.update(max_position_embeddings=CONTEXT))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint("qwen3.5", tmp_path_factory.mktemp("head"))


def drafting_engine(folder, dtype="float32", **options):
    """Its cache starts as NaN, which must never reach a result or a draft."""
    engine = small_engine(folder, dtype, speculate="MTP", **options)
    own = engine._loop.runner
    own._allocate()
    own._cache = jax.tree.map(lambda pages: pages * np.nan, own._cache)
    return engine


def plain_drafter(folder):
    """Returns a function that counts a text's accepted and drafted tokens, with no cache.

    The head is written out from its stored tensors. Its layer is a copy of the model's last.
    """
    model = models.load(folder, "float32")
    stored = load_file(folder / "model.safetensors")

    def norm(x, name):
        scale = 1 + stored[f"mtp.{name}.weight"].astype(np.float32)
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + model.config.eps) * scale[None]

    @jax.jit
    def three_guesses(tokens, at):
        hidden = model.norm(model.hidden_states(tokens[None]))[0]
        step = model.make_step(jnp.arange(CONTEXT), WholeLayout())
        for i in range(3):
            embedded = norm(model.embed_tokens(jnp.roll(tokens, -1)), "pre_fc_norm_embedding")
            x = jnp.hstack([embedded, norm(hidden, "pre_fc_norm_hidden")])
            x = x @ stored["mtp.fc.weight"].astype(np.float32).T
            output = norm(model.layers[1](x[None], step, ()).x[0], "norm")[at + i - 1]
            tokens = tokens.at[at + i + 1].set((model.lm_head.table @ output)[:LETTERS].argmax())
            hidden = hidden.at[at + i].set(output)
        return tokens

    def count(prompt, result):
        tokens = np.array([*prompt, *result.token_ids])
        at, total = len(prompt), np.zeros(2, int)
        while at + 1 < len(tokens):
            guessed = three_guesses(np.pad(tokens, (0, CONTEXT - len(tokens))), at)
            places = np.arange(at + 1, min(at + 4, len(tokens) - 1))
            accepted = (np.asarray(guessed)[places] == tokens[places]).cumprod().sum()
            total += accepted, len(places)
            at += 1 + accepted
        return total

    return count


@pytest.mark.slow
def test_the_drafts_are_the_plain_heads_after_chunks_and_prefix_hits(folder):
    engine, count = drafting_engine(folder, cache_tokens=4096), plain_drafter(folder)
    start = ids(128)
    # The second prompt leaves the first just after a page, whose last entry has that token too.
    cases = ([*start, 1, *ids(20, 1)], 0), ([*start, 2, *ids(20, 1)], 0), ([*start, 1, 5], 128)
    for prompt, reused in (*cases, ([7], 0)):
        before = counts(engine)
        [[state]] = engine.prepare([prompt], max_new_tokens=70, ignore_eos=True)
        [result] = engine.completions([state])
        assert_greedy(folder, prompt, result)
        assert state.cached_tokens == reused
        np.testing.assert_array_equal(counts(engine) - before, count(prompt, result))
    accepted, drafted = counts(engine)
    assert 0.1 * drafted < accepted < 0.9 * drafted


@pytest.mark.slow
def test_a_burst_is_launched_before_the_last_is_read(folder, monkeypatch):
    engine, was_unread = drafting_engine(folder), []
    engine.generate([ids(9)], max_new_tokens=3)  # A step that must be compiled waits for the last.

    def finish(self, packed, *rest, finish=Pipeline._finish):
        was_unread.append(self._unread is not None)
        return finish(self, packed, *rest)

    monkeypatch.setattr(Pipeline, "_finish", finish)
    engine.generate([ids(9)], max_new_tokens=60, ignore_eos=True)
    assert len(was_unread) > 5 and all(was_unread[1:])


def mixed_requests():
    options = [
        {"max_new_tokens": 90},
        {"temperature": 1, "seed": 1, "top_k": 9, "top_p": 0.9, "logprobs": 2},
        {"presence_penalty": 1.5, "repetition_penalty": 1.2, "logprobs": 0, "max_new_tokens": 80},
        {"temperature": 0.8, "seed": 2, "frequency_penalty": 0.3, "min_tokens": 11},
        {"stop": list("aeq"), "prompt_logprobs": True},
        {"max_new_tokens": 2},
        {"regex": "[a-f]{12}"},
    ]
    prompts = [ids(n, n) for n in (30, 100, 3, 61, 45, 1, 8)]
    pairs = zip(prompts, options, strict=True)
    return [Request(prompt, **{"max_new_tokens": 50, **own}) for prompt, own in pairs]


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["recurrent", "attention", "latent"])
def test_any_options_give_the_same_as_without_drafts(kind, tmp_path):
    folder = checkpoint("glm4" if kind == "latent" else "qwen3.5", tmp_path)
    if kind == "attention":
        without_the_first_layer(folder)
    edit_json(folder / "config.json", lambda config: config.update(eos_token_id=27))
    engine = drafting_engine(folder, cache_tokens=320)
    wanted = small_engine(folder).generate(mixed_requests())
    assert_same(engine.generate(mixed_requests()), wanted)
    for request, each in list(zip(mixed_requests(), wanted, strict=True))[1:4]:
        before = counts(engine)
        assert_same(engine.generate([request]), [each])
        assert all(counts(engine) > before)
    assert engine.statistics().cache_pages_used == 0


def without_the_first_layer(folder):
    edit_tensors(
        folder,
        lambda tensors: {
            name.replace("model.layers.1.", "model.layers.0."): w
            for name, w in tensors.items()
            if not name.startswith("model.layers.0.")
        },
    )
    changes = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    edit_json(folder / "config.json", lambda config: config.update(changes))


@pytest.mark.slow
def test_a_head_that_overflows_changes_no_answer(tmp_path):
    folder = checkpoint("qwen3.5", tmp_path)
    edit_tensors(folder, lambda w: w | {"mtp.fc.weight": np.full_like(w["mtp.fc.weight"], 3e38)})
    [result] = drafting_engine(folder).generate([ids(9)], max_new_tokens=30, logprobs=0)
    assert_greedy(folder, ids(9), result)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=two_devices)])
def test_cheap_logits_with_experts_and_new_weights(devices, tmp_path, monkeypatch):
    folder = checkpoint("qwen3.5-moe", tmp_path)
    options = {"max_new_tokens": 100, "temperature": 1, "seed": 0}
    exact = drafting_engine(folder)
    wanted = exact.generate([ids(9)], **options)
    monkeypatch.setattr(runner, "int8_is_faster", lambda _: True)
    engine = drafting_engine(folder, tensor_parallel=devices)
    assert any(w.dtype.kind in "iu" for w in engine._loop.runner._weights)
    assert engine.generate([ids(9)], **options) == wanted
    np.testing.assert_allclose(counts(engine), counts(exact), rtol=0.1)

    engine.update_weights(models.load(folder, "float32", drafting_head=True))
    assert engine.generate([ids(9)], **options) == wanted
    np.testing.assert_allclose(counts(engine), 2 * counts(exact), rtol=0.1)
    with pytest.raises(ValueError, match="drafting_head is None"):
        engine.update_weights(models.load(folder, "float32"))


@pytest.mark.slow
def test_nothing_compiles_after_a_warm_up(folder):
    engine = drafting_engine(folder)
    engine.warm_up()
    engine._loop.runner._lower = None
    assert len(engine.generate(mixed_requests()[:-1])) == 6
    assert counts(engine).all()


@pytest.mark.rotated
@pytest.mark.slow
@runs_attention
def test_on_the_kernels(folder, monkeypatch):
    monkeypatch.setattr(runner, "int8_is_faster", lambda _: True)
    prompts = [ids(9), ids(5, 1)]
    with pk.use_implementation(KERNEL):
        engine = drafting_engine(folder, "float16", cache_tokens=256)
        requests = [Request(p, max_new_tokens=n) for p, n in zip(prompts, (3, 7), strict=True)]
        results = engine.generate(requests)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(folder, prompt, result, 0.05)
    assert counts(engine).all()


def test_saving_keeps_the_head_under_its_stored_names(folder, tmp_path):
    models.save(models.load(folder, "float32", drafting_head=True), tmp_path / "saved")
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path / "saved", folder))
    assert ours.keys() == theirs.keys()
    for name, w in theirs.items():
        np.testing.assert_allclose(ours[name], w.astype(np.float32), atol=1e-6)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_commands_quantize_the_head_and_draft_with_it(
    calibrated, folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(capacity, "buckets", lambda *_: BUCKETS)
    (tmp_path / "text.txt").write_text(f"{string.ascii_lowercase} " * 20)
    flags = [f"--model={folder}", f"--out_dir={tmp_path / 'out'}", "--quantize=int8"]
    common = ["--dtype=float32", "--implementation=xla"]
    quantize.main([*flags, *common, *[f"--calibration={tmp_path / 'text.txt'}"] * calibrated])
    head = models.load(tmp_path / "out", drafting_head=True).mtp
    assert head.layers[0].self_attn.q_proj.is_quantized and not head.fc.is_quantized

    flags = [f"--model={tmp_path / 'out'}", "--prompt=abc", "--max_new_tokens=40", *common]
    capsys.readouterr()
    generate.main(flags)
    plain = capsys.readouterr()
    generate.main([*flags, "--speculate=mtp"])
    drafted = capsys.readouterr()
    assert drafted.out == plain.out and "drafted tokens were accepted" in drafted.err


@pytest.mark.parametrize("name", ["qwen3.5", "llama3"])
def test_a_model_with_no_head_is_refused(name):
    with pytest.raises(ValueError, match="has no drafting head"):
        Engine.load(CHECKPOINTS / name, speculate="mtp")


def test_a_head_that_was_not_loaded_is_refused(folder):
    with pytest.raises(ValueError, match="drafting_head=True"):
        Engine(models.load(folder), small_engine(folder).tokenizer, speculate="mtp")


@pytest.mark.rotated
@pytest.mark.slow
def test_an_adapted_model_drafts_before_and_after_merging(folder, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghijklmno " * 100)
    run(tmp_path / "run", {"model.pretrained": folder, "lora.rank": 4, "steps": 3})
    adapted, merged = tmp_path / "run" / "model", tmp_path / "merged"
    merge.main([f"--model={adapted}", f"--out_dir={merged}", "--dtype=float32"])
    for source in adapted, merged:
        engine = drafting_engine(source)
        assert_greedy(adapted, ids(9), engine.generate([ids(9)], max_new_tokens=40)[0])
        assert counts(engine).all()
