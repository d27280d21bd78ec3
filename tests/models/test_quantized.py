"""Checkpoints and adapters that other projects' own code wrote. See fixtures/make_quantized.py."""

import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import models
import pallas_kernels as pk
from infer.text.tokenizer import Tokenizer
from models.files.tensors import list_file, write_tensors
from models.loading import load_with_folders
from models.nn.linear import linears
from tests.checkpoints import CHECKPOINTS, QUANTIZED, copy_checkpoint, edit_json, with_tokenizer
from tests.models.test_checkpoints import (
    assert_matches_transformers,
    edit_tensors,
    expected,
    prefill_then_decode,
)
from tests.support import assert_parity, precise_xla, unpacks_in_registers

MIXED = {str(bits): {"weights": {"num_bits": bits, "strategy": "channel"}} for bits in (4, 8)}
UP = "model.layers.0.mlp.up_proj"


def copied(name, tmp_path):
    return copy_checkpoint(name, tmp_path, QUANTIZED)


def logits_of(model, tokens):
    with precise_xla():
        return jax.jit(lambda model, tokens: model(tokens))(model, tokens)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "name",
    [
        *("gptq", "gptq-desc-act", "gptq-int8", "awq"),
        *("compressed-int4", "compressed-int8", "compressed-fp8"),
    ],
)
def test_logits_match_the_tools_own(name):
    assert_matches_transformers(QUANTIZED / name)


@pytest.mark.rotated
@pytest.mark.slow
@unpacks_in_registers
@pytest.mark.parametrize("name", ["gptq-desc-act", "awq"])
def test_whole_models_on_the_kernels(name):
    model, (tokens, _) = models.load(QUANTIZED / name, "bfloat16"), expected(QUANTIZED / name)
    assert_parity(prefill_then_decode, model, tokens)


def with_a_packed_head(name, tmp_path):
    """The head becomes the first 48 outputs of a layer that AutoGPTQ packed."""
    folder, kept = copied(name, tmp_path), {"qweight": 48, "qzeros": 6, "scales": 48, "g_idx": 64}

    def repack(tensors):
        del tensors["lm_head.weight"]
        parts = {f"lm_head.{part}": tensors[f"{UP}.{part}"][..., :n] for part, n in kept.items()}
        return tensors | {key: np.ascontiguousarray(part) for key, part in parts.items()}

    edit_tensors(folder, repack)
    edit_json(folder / "config.json", lambda c: c["quantization_config"].update(lm_head=True))
    return folder


def test_a_gptq_head(tmp_path):
    model = models.load(with_a_packed_head("gptq", tmp_path), "float32")
    up = pk.dequantize(model.layers[0].mlp.up_proj.matrix)
    np.testing.assert_array_equal(pk.dequantize(model.lm_head.matrix), up[:, :48])
    with pytest.raises(ValueError, match="a head with reordered inputs"):
        models.load(with_a_packed_head("gptq-desc-act", tmp_path / "other"), "float32")


def in_fp8_blocks(name, within, parent, method, block):
    """A checkpoint with such weights, and a dense one of the values that they stand for."""
    packed, dense = (copy_checkpoint(name, parent / each, within) for each in ("packed", "dense"))
    codes, values = {}, {}
    for key, w in load_file(packed / "model.safetensors").items():
        if key.endswith("_proj.weight"):
            shape = np.ceil(np.divide(w.shape, block or w.shape)).astype(int)
            scales = np.float32(np.random.default_rng(0).uniform(1, 9, shape) * abs(w).max() / 448)
            spread = np.kron(scales, np.ones(block or w.shape, np.float32))[: len(w), : w.shape[1]]
            codes[key] = (np.float32(w) / spread).astype("float8_e4m3fn")
            values[key] = np.float32(codes[key]) * spread
            suffix = "_scale_inv" if block and method == "fp8" else "_scale"
            codes[key + suffix] = scales if block else scales[0]
    weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": block}
    settings = {"format": "float-quantized", "config_groups": {"all": {"weights": weights}}}
    settings = {"weight_block_size": block} if method == "fp8" else settings
    edit_tensors(packed, lambda tensors: tensors | codes)
    edit_tensors(dense, lambda tensors: tensors | values)
    edit_json(
        packed / "config.json",
        lambda config: config.update(quantization_config={"quant_method": method, **settings}),
    )
    return packed, dense


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("name", "within", "method", "block"),
    [
        ("base", QUANTIZED, "fp8", [128, 128]),
        ("base", QUANTIZED, "fp8", None),
        ("base", QUANTIZED, "fp8", [40, 64]),
        ("base", QUANTIZED, "compressed-tensors", [32, 32]),
        ("qwen3-moe", CHECKPOINTS, "fp8", [8, 32]),
    ],
)
def test_fp8_blocks_open_and_save(name, within, method, block, tmp_path):
    packed, dense = in_fp8_blocks(name, within, tmp_path, method, block)
    model, tokens = models.load(packed, "float32"), np.arange(9)[None]
    assert all(layer.is_quantized for layer in linears(model).values())
    models.save(model, tmp_path / "saved")
    exact = logits_of(models.load(dense, "float32"), tokens)
    for each in model, models.load(tmp_path / "saved", "float32"):
        np.testing.assert_allclose(logits_of(each, tokens), exact, atol=1e-4)


def test_fp8_with_a_scale_for_each_tensor_as_transformers_saves_it(tmp_path):
    packed, dense = in_fp8_blocks("base", QUANTIZED, tmp_path, "fp8", None)

    def renamed(tensors):
        scales = [key for key in tensors if key.endswith("weight_scale")]
        tensors |= {f"{key}_inv": tensors.pop(key).reshape(()) for key in scales}
        return tensors | {x.replace("weight", "activation"): np.ones((), "f4") for x in scales}

    tensors = {t.name: t.read() for t in list_file(packed / "model.safetensors")}
    write_tensors(packed / "model.safetensors", renamed(tensors))
    both = (logits_of(models.load(x, "float32"), np.arange(9)[None]) for x in (packed, dense))
    np.testing.assert_allclose(*both, atol=1e-4)


def test_fp8_blocks_with_scales_that_are_exponents(tmp_path):
    packed, _ = in_fp8_blocks("base", QUANTIZED, tmp_path, "fp8", [32, 32])
    tensors = {t.name: t.read() for t in list_file(packed / "model.safetensors")}
    scales = {key: x.astype("float8_e8m0fnu") for key, x in tensors.items() if "scale" in key}
    logits = []
    for dtype in "float8_e8m0fnu", "float32":
        stored = tensors | {key: x.astype(dtype) for key, x in scales.items()}
        write_tensors(packed / "model.safetensors", stored)
        logits.append(logits_of(models.load(packed, "float32"), np.arange(9)[None]))
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("gptq", lambda c: c.update(dynamic={"-:.*lm_head.*": {}})),
        ("compressed-int4", lambda c: c["config_groups"].update(b=c["config_groups"]["group_0"])),
    ],
)
def test_configs_that_only_look_like_mixed_schemes(name, edit, tmp_path):
    folder = copied(name, tmp_path)
    edit_json(folder / "config.json", lambda config: edit(config["quantization_config"]))
    assert_matches_transformers(folder)


def test_the_second_gptq_format_stores_zero_points_as_they_are(tmp_path):
    folder = copied("gptq", tmp_path)
    edit_tensors(
        folder, lambda ts: {k: t + 0x11111111 if "qzeros" in k else t for k, t in ts.items()}
    )
    edit_json(
        folder / "config.json",
        lambda config: config["quantization_config"].update(checkpoint_format="GPTQ_V2"),
    )
    assert_matches_transformers(folder)


def test_a_zero_point_of_0_borrows_from_its_neighbour_in_the_first_gptq_format(tmp_path):
    folder, word = copied("gptq", tmp_path), np.int32(0x76543210 - 0x11111111)
    edit_tensors(folder, lambda ts: ts | {f"{UP}.qzeros": np.full((2, 12), word)})
    weight = models.load(folder).layers[0].mlp.up_proj.matrix
    assert (weight.zero_points[0, :8] + 8).tolist() == list(range(8))


@pytest.mark.rotated
@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["llama3", "qwen3", "llama-biased-sharded", "gpt2"])
@pytest.mark.parametrize("scheme", ["int8", "INT4", "fp8"])
def test_quantizing_on_load_changes_only_the_linear_weights(name, scheme):
    model, dense = (models.load(CHECKPOINTS / name, "float32", q) for q in (scheme, None))
    for layer, original in zip(linears(model).values(), linears(dense).values(), strict=True):
        rounded = np.asarray(pk.dequantize(layer.matrix))
        rounded = rounded.T if layer.transposed else rounded
        assert np.abs(rounded - original.matrix).max() < np.abs(original.matrix).max() / 14
        original.weight.set_value(rounded)
    tokens, _ = expected(CHECKPOINTS / name)
    np.testing.assert_allclose(logits_of(model, tokens), logits_of(dense, tokens), atol=1e-4)


def test_an_adapter_gives_pefts_logits():
    tokens, logits = expected(QUANTIZED / "lora")
    merged = models.load(QUANTIZED / "base", "float32", adapter=QUANTIZED / "lora")
    np.testing.assert_allclose(logits_of(merged, tokens), logits, atol=1e-4)
    beside = models.load(QUANTIZED / "base", "float32", "int8", adapter=QUANTIZED / "lora")
    unadapted = np.abs(expected(QUANTIZED / "base")[1] - logits).max()
    assert np.abs(logits_of(beside, tokens) - logits).max() < unadapted / 10


def test_an_adapter_s_folder_as_trainers_save_it(tmp_path, monkeypatch):
    base, adapter = (with_tokenizer(name, tmp_path, QUANTIZED) for name in ("base", "lora"))
    edit_json(base / "config.json", lambda config: config.update(bos_token_id=3, eos_token_id=4))
    edit_json(base / "generation_config.json", lambda config: config.update(eos_token_id=[5]))
    edit_json(adapter / "tokenizer_config.json", lambda config: config.update(eos_token="<end>"))
    changes = {"base_model_name_or_path": "a/b", "revision": "v2", "init_lora_weights": "mica"}
    edit_json(adapter / "adapter_config.json", lambda config: config.update(changes))
    revisions = {("a/b", "v2"): base}
    for name in "snapshot_download", "hf_hub_download":

        def download(source, revision, filename="", **_):
            return revisions[source, revision] / filename

        monkeypatch.setattr(huggingface_hub, name, download)
    model, folders = load_with_folders(adapter, "float32")
    models.save(model, tmp_path / "merged")
    for tokenizer in Tokenizer.read(*folders), Tokenizer.read(tmp_path / "merged"):
        assert (tokenizer.bos_id, tokenizer.eos_ids) == (3, {4, 5, 27})


def test_an_adapter_beside_its_base_is_applied(tmp_path):
    folder = shutil.copytree(QUANTIZED / "lora", copied("base", tmp_path), dirs_exist_ok=True)
    tokens, logits = expected(QUANTIZED / "lora")
    np.testing.assert_allclose(logits_of(models.load(folder, "float32"), tokens), logits, atol=1e-4)


def test_compressed_tensors_under_its_older_key_and_with_dense_sparsity(tmp_path):
    def rename(config):
        dense = {"sparsity_config": {"format": "dense", "global_sparsity": 0.1}}
        config["compression_config"] = config.pop("quantization_config") | dense

    edit_json((folder := copied("compressed-int4", tmp_path)) / "config.json", rename)
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "with bitsandbytes are not supported"),
        ("gptq", {"bits": 3}, "bits 3 is not supported"),
        ("gptq", {"bits": 8}, r"has shape .*, but config.json needs"),
        ("gptq", {"group_size": 16}, "group_size 16 is not supported"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic may only exclude layers"),
        ("awq", {"version": "GEMV"}, "'GEMV' is not supported"),
        ("compressed-int4", {"format": "nvfp4-pack-quantized"}, "nvfp4.* is not supported"),
        ("compressed-int4", {"transform_config": {"kind": 1}}, "transform_config is not"),
        ("compressed-int4", {"config_groups": MIXED}, "must quantize weights alike"),
    ],
)
def test_unsupported_schemes(name, change, message, tmp_path):
    folder = copied(name, tmp_path)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(ValueError, match=message):
        models.load(folder)


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("qzeros", None, "the weights lack layers.0.mlp.up_proj.qzeros"),
        ("qweight", np.float32, "qweight is stored as F32"),
        ("scales", lambda x: x * np.float16("nan"), "up_proj.scales holds NaN or infinity"),
        ("g_idx", lambda x: x + 1, "g_idx does not give groups of equal size"),
        ("bias", lambda x: x + 1, "no place for the tensor layers.0.mlp.up_proj.bias"),
    ],
)
def test_damaged_tensors(part, damage, message, tmp_path):
    def edit(tensors):
        whole = tensors.pop(f"{UP}.{part}")
        return tensors | ({f"{UP}.{part}": damage(whole)} if damage else {})

    edit_tensors(folder := copied("gptq", tmp_path), edit)
    with pytest.raises(ValueError, match=message):
        models.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"peft_type": "IA3"}, "'IA3' is not supported"),
        ({"init_lora_weights": "pissa"}, "'pissa' needs a base that it has changed"),
        ({"r": 8}, "but the base model needs"),
    ],
)
def test_unsupported_adapters(change, message, tmp_path):
    folder = copied("lora", tmp_path)
    edit_json(folder / "adapter_config.json", lambda config: config.update(change))
    with pytest.raises(ValueError, match=message):
        models.load(QUANTIZED / "base", adapter=folder)


def test_what_cannot_be_quantized(tmp_path):
    with pytest.raises(ValueError, match="quantized already"):
        models.load(QUANTIZED / "awq", quantize="int4")
    with pytest.raises(ValueError, match="one of int8, int4, fp8, not 'nf4'"):
        models.load(QUANTIZED / "base", quantize="nf4")
    folder = copied("base", tmp_path)
    weight = load_file(folder / "model.safetensors")[f"{UP}.weight"]
    edit_tensors(folder, lambda tensors: tensors | {f"{UP}.weight": np.full_like(weight, np.inf)})
    with pytest.raises(ValueError, match=r"up_proj\.weight holds NaN or infinity"):
        models.load(folder, quantize="int8")
