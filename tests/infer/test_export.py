"""`infer.export`, and the script that runs its result without this project."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import pallas_kernels as pk
from infer import Engine, export
from pallas_kernels.target import as_gpu
from tests.checkpoints import QUANTIZED, edit_json, with_tokenizer
from tests.support import ON_GPU

SCRIPT = Path(__file__).parents[2] / "examples" / "run_export.py"
ALONE = """import runpy, sys
sys.modules.update(dict.fromkeys(["pallas_kernels", "models", "infer", "flax"]))
runpy.run_path(sys.argv.pop(1), run_name="__main__")"""


def exported(source, *flags):
    export.main([f"--model={source}", f"--out_dir={source.parent / 'out'}", *flags])
    return source.parent / "out"


def run_script(*arguments):
    command = [sys.executable, "-c", ALONE, SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantize", "prompt"),
    [
        ("gpt2", None, "abc"),
        ("gpt-oss", None, "abc"),
        ("qwen3.5", None, "abcde"),
        ("base", "int4", "the fox " * 9),
        ("base", "fp8", "n"),  # Its answer has no near tie, which a GPU could decide the other way.
    ],
)
def test_the_script_gives_the_engines_tokens(name, quantize, prompt, tmp_path):
    source = with_tokenizer(name, tmp_path, *[QUANTIZED] * (name == "base"))
    if quantize:  # So that there are prompts of two widths.
        edit_json(source / "config.json", lambda config: config.update(max_position_embeddings=128))
    flags = [f"--quantize={quantize}"] if quantize else []
    folder = exported(source, "--dtype=bfloat16", *flags)
    [expected] = Engine.load(source, "bfloat16", quantize).generate(prompt, max_new_tokens=20)
    result = run_script(folder, prompt, 20)
    assert result.stdout == f"{prompt}{expected.text}\n", result.stderr
    assert str(expected.token_ids) in result.stderr
    assert bool(json.loads((folder / "export.json").read_text())["kernels_for"]) == ON_GPU


@pytest.mark.rotated
@pytest.mark.slow
def test_the_script_ends_at_the_context_or_eos_and_refuses_the_rest(tmp_path):
    source = with_tokenizer("llama3", tmp_path)
    folder = exported(source, "--context=9", "--batch=2", "--dtype=float32", "--implementation=xla")
    with pk.use_implementation("xla"):
        [expected] = Engine.load(source, "float32").generate("abc", max_new_tokens=6)
    ids = expected.token_ids
    assert str(ids) in run_script(folder, "abc", 50).stderr
    edit_json(folder / "export.json", lambda about: about.update(eos_token_id=[ids[-1]]))
    assert str(ids[: ids.index(ids[-1])]) in run_script(folder, "abc", 50).stderr
    assert "9 tokens, not 1 to 8" in run_script(folder, "abcdefghi").stderr
    edit_json(folder / "export.json", lambda about: about.update(version=2))
    assert "has format 2" in run_script(folder, "abc").stderr


@pytest.mark.slow
def test_kernels_tie_an_export_to_cuda(tmp_path, monkeypatch):
    monkeypatch.setattr(export.jax.export, "default_export_platform", lambda: "cuda")
    monkeypatch.setattr(export, "implementation", lambda name: as_gpu(9.0))
    folder = exported(with_tokenizer("llama3", tmp_path), "--dtype=bfloat16", "--context=16")
    decode = export.jax.export.deserialize(bytearray((folder / "decode.jax").read_bytes()))
    assert decode.platforms == ("cuda",)
    assert "mosaic_gpu" in decode.mlir_module()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--batch=0", "batch must be 1 to"),
        ("--context=1", "context must be 2 or more"),
        ("--implementation=Interpret", "simulator cannot be exported"),
        ("--quantize=int3", "int3"),
    ],
)
def test_bad_flags_leave_nothing_behind(flag, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        exported(with_tokenizer("llama3", tmp_path), flag)
    assert [path.name for path in tmp_path.iterdir()] == ["llama3"]
