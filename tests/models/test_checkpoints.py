import json
import re
import shutil
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import models
from models.checkpoint.read import Checkpoint, named_parameters
from models.files.tensors import checksum
from models.text.layouts import PagedLayout
from tests.checkpoints import CHECKPOINTS, copy_checkpoint, edit_json
from tests.support import assert_parity, full, precise_xla, runs_attention

VARIANTS = pytest.mark.parametrize("name", sorted(path.name for path in CHECKPOINTS.iterdir()))


def expected(folder):
    stored = load_file(folder / "expected.safetensors")
    return stored["tokens"], stored["logits"]


def prefill_then_decode(model, tokens):
    """The logits of the last two tokens: one from a prefill, one through the cache."""
    batch, last = len(tokens), tokens.shape[1] - 1
    specs = model.config.paged_specs
    prompt = PagedLayout.of_batch(specs, batch, 64, last, last)
    cache = model.new_states(batch, batch)
    before, cache = model.extend(tokens[:, :last], jnp.arange(last), cache, prompt, last + 1)
    decoding = PagedLayout.of_batch(specs, batch, 64, last + 1)
    after, _ = model.extend(tokens[:, last:], jnp.full(1, last), cache, decoding)
    return model.logits(jnp.concatenate([before[:, -1:], after], axis=1))


def assert_matches_transformers(folder):
    model, (tokens, logits) = models.load(folder, "float32"), expected(folder)
    with precise_xla():
        whole, cached = jax.jit(lambda m, t: (m(t), prefill_then_decode(m, t)))(model, tokens)
    # On the multimodal Gemma 4, transformers' own float32 is 4e-5 from its float64. Ours is up to
    # 1e-4 from the stored logits, depending on the CPU and on how XLA fuses the program.
    atol = 3e-4 if folder.name == "gemma4-multimodal" else 1e-4
    np.testing.assert_allclose(whole, logits, atol=atol)
    np.testing.assert_allclose(cached, logits[:, -2:], atol=atol)


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.sample(3)
@VARIANTS
def test_logits_match_transformers(name):
    assert_matches_transformers(CHECKPOINTS / name)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3.5", "qwen3.5-moe", "gemma4", "gemma4-moe", "deepseek-v3", "glm4", "ministral3"]
)
def test_gradients_match_transformers(name):
    checkpoint = Checkpoint.open(CHECKPOINTS / name, "float32")
    stored = load_file(CHECKPOINTS / name / "expected.safetensors")
    tokens = stored["tokens"]
    loss = jax.grad(lambda m: m.loss(tokens[:, :-1], tokens[:, 1:], remat=name == "gemma4"))
    with precise_xla():
        found = jax.jit(loss)(checkpoint.read())
    for own, gradient in named_parameters(found).items():
        if own.endswith(("layer_scalar", "correction_bias")):  # transformers does not train them.
            assert not gradient[...].any()
            continue
        key = checkpoint.family.stored_name(
            re.sub(r"\.(gate_up|down)\.weight", r".experts.\1_proj", own)
        )
        wanted = stored.pop(f"gradient of {key}")
        np.testing.assert_allclose(
            gradient[...], wanted, atol=1e-4 * abs(wanted).max(), err_msg=key
        )
    assert stored.keys() == {"tokens", "logits"}


@pytest.mark.rotated
@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama3", "bfloat16"),
        ("gemma2", "float16"),
        ("phi3", "bfloat16"),
        ("gpt2", "bfloat16"),
        ("gpt-oss", "float16"),
        ("qwen3.5", "float16"),
        ("gemma4", "float16"),
        ("glm4", "float16"),
        *(full(name, "bfloat16") for name in ("mistral", "qwen3")),
        *(full(name, "float16") for name in ("mixtral", "qwen3-moe", "granitemoe")),
        *(full(name, "float16") for name in ("gemma3", "olmo2", "gemma4-moe", "deepseek-v3")),
    ],
)
def test_whole_models_on_the_kernels(name, dtype):
    model, (tokens, _) = models.load(CHECKPOINTS / name, dtype), expected(CHECKPOINTS / name)
    assert_parity(prefill_then_decode, model, tokens)


@pytest.mark.parametrize("name", ["llama3", "llama-biased-sharded", "qwen2"])
def test_config_of_transformers_4(name, tmp_path):
    def downgrade(config):
        rope = config.pop("rope_parameters")
        theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
        config.pop("layer_types", None)
        scaling = None if kind == "default" else rope | {"type": kind}
        config.update(rope_theta=theta, rope_scaling=scaling, torch_dtype=config.pop("dtype"))

    folder = copy_checkpoint(name, tmp_path)
    edit_json(folder / "config.json", downgrade)
    assert_matches_transformers(folder)


def test_gpt2_without_prefix_and_with_buffers(tmp_path):
    folder = copy_checkpoint("gpt2", tmp_path)
    buffers = {"h.0.attn.bias": np.ones((1, 1, 32, 32), bool), "h.0.attn.masked_bias": np.ones(())}
    edit_tensors(folder, lambda t: {k.removeprefix("transformer."): t[k] for k in t} | buffers)
    assert_matches_transformers(folder)


def config_after(name, tmp_path, edit):
    edit_json((folder := copy_checkpoint(name, tmp_path)) / "config.json", edit)
    return Checkpoint.open(folder, "float32").model.config


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ministral", {"model_type": "mistral"}),
        (
            "llama3",
            {
                "rope_parameters.original_max_position_embeddings": 9999,
                "original_max_position_embeddings": 32,
            },
        ),
        (
            "phi3",
            {
                "rope_parameters.rope_type": "su",
                "rope_parameters.partial_rotary_factor": ...,
                "partial_rotary_factor": 0.75,
            },
        ),
        (
            "gemma3",
            {"rope_parameters": ..., "rope_theta": 900, "rope_local_base_freq": 40}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8}}
            | {"layer_types": ..., "sliding_window_pattern": 2, "tie_word_embeddings": ...},
        ),
        ("gemma2", {"layer_types": ...}),
        ("smollm3", {"layer_types": ..., "no_rope_layers": ...}),
        ("gpt2", {"n_embd": ..., "hidden_size": 16}),
    ],
)
def test_other_ways_to_say_the_same(name, changes, tmp_path):
    """An ellipsis removes a key."""

    def edit(config):
        for path, value in changes.items():
            section, _, key = path.rpartition(".")
            owner = config[section] if section else config
            owner.pop(key) if value is ... else owner.update({key: value})

    assert (
        config_after(name, tmp_path, edit)
        == Checkpoint.open(CHECKPOINTS / name, "float32").model.config
    )


@pytest.mark.parametrize(
    ("factor", "keeps", "tied"), [(1, True, True), (1, False, True), (2, True, False)]
)
def test_a_tied_checkpoint_that_stores_its_head(factor, keeps, tied, tmp_path):
    def edit(tensors):
        table = (tensors.get if keeps else tensors.pop)("model.embed_tokens.weight")
        return tensors | {"lm_head.weight": table * factor}

    edit_tensors(folder := copy_checkpoint("llama3", tmp_path), edit)
    assert (models.load(folder).lm_head is None) == tied


def test_weights_in_a_file_that_the_config_names(tmp_path):
    folder = copy_checkpoint("llama3", tmp_path)
    shutil.copyfile(folder / "model.safetensors", folder / "tuned.safetensors")
    edit_tensors(folder, lambda tensors: {name: x * np.nan for name, x in tensors.items()})
    with pytest.raises(ValueError, match=r"model\.safetensors: .* holds NaN"):
        models.load(folder)
    edit_json(folder / "config.json", lambda c: c.update(transformers_weights="tuned.safetensors"))
    assert np.isfinite(models.load(folder, "float32").norm.weight[...]).all()


def test_config_saved_on_windows(tmp_path):
    path = copy_checkpoint("mistral", tmp_path) / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert_matches_transformers(path.parent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba' is not supported"),
        (
            {"rope_parameters": {"rope_type": "axial"}},
            "'axial' is not supported; it must be default,",
        ),
        ({"is_causal": False}, "is_causal false is not supported"),
        ({"transformers_weights": "../a.safetensors"}, "is no safetensors file here"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "16"}, "hidden_size must be of type int"),
        ({"num_key_value_heads": 3}, "no multiple of 3"),
        ({"num_hidden_layers": 10**9}, "at most 1024"),
        ({"num_hidden_layers": 3}, r"lack layers\.2\.input_layernorm\.weight and 8 more"),
        ({"num_hidden_layers": 1}, r"no place for the tensor layers\.1\."),
        ({"tie_word_embeddings": False}, r"lack lm_head\.weight$"),
        ({"vocab_size": 50}, r"has shape \(48, 16\), but config.json needs \(50, 16\)"),
    ],
)
def test_bad_config(changes, message, tmp_path):
    folder = copy_checkpoint("llama3", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(changes))
    with pytest.raises(ValueError, match=message):
        models.load(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_truncated_file(file, tmp_path):
    path = copy_checkpoint("gpt2", tmp_path) / file
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{file} is (truncated|not valid JSON)"):
        models.load(path.parent)


def test_integer_tensor(tmp_path):
    folder = copy_checkpoint("llama3", tmp_path)
    edit_tensors(folder, lambda tensors: tensors | {"model.norm.weight": np.ones(16, np.int8)})
    with pytest.raises(ValueError, match=r"model\.norm\.weight is stored as I8"):
        models.load(folder)


def test_missing_shard(tmp_path):
    folder = copy_checkpoint("llama-biased-sharded", tmp_path)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    (folder / max(index["weight_map"].values())).unlink()
    with pytest.raises(ValueError, match=r"the shard model-00002.* is not in this folder"):
        models.load(folder)


def test_pickled_weights_are_refused(tmp_path):
    folder = copy_checkpoint("gpt2", tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(OSError, match="pickled weights"):
        models.load(folder)


def test_bad_calls(tmp_path):
    with pytest.raises(OSError, match="is not a folder"):
        models.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="not 'int8'"):
        models.load(CHECKPOINTS / "gpt2", "int8")
    model = models.load(CHECKPOINTS / "gpt2")
    with pytest.raises(ValueError, match="33 tokens exceed the context of 32"):
        model(np.zeros((1, 33), int))
    with pytest.raises(ValueError, match=r"integers \[batch, seq\]"):
        model([1, 2])


def test_the_checksum_is_that_of_the_tensors_end_to_end():
    stored = Checkpoint.open(min(CHECKPOINTS.iterdir()), "float32").stored
    content = b"".join(stored[name].read().tobytes() for name in sorted(stored))
    assert checksum(stored) == zlib.crc32(content)
