"""`ImageEngine` and `infer.imagine`, with the pictures that diffusers made from the same noise."""

import shutil

import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects
from PIL import Image

from infer import ImageEngine, imagine
from infer.images.job import reference_pixels
from models.diffusion import pipeline
from models.nn.linear import linears
from tests.checkpoints import edit_json
from tests.infer.engines import exact_arithmetic  # noqa: F401
from tests.models.test_flux import EXPECTED, PROMPTS, TINY

AS_DIFFUSERS = {"height": 48, "width": 80, "steps": 3}
QUICK = f"--model={TINY}", "--dtype=float32", "--implementation=xla", "--steps=2"


@pytest.fixture(scope="module")
def engine():
    return ImageEngine.load(TINY, "float32")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


def assert_pictures(pictures, name):
    differences = np.abs(np.stack(pictures).astype(int) - EXPECTED[name])
    assert differences.max() <= 1 and differences.mean() < 0.01


@pytest.mark.slow
def test_whole_pictures(engine):
    assert_pictures(engine.generate(PROMPTS, noise=EXPECTED["noise"], **AS_DIFFUSERS), "pictures")


@pytest.mark.slow
def test_editing_with_two_references(engine):
    images = [Image.fromarray(EXPECTED[f"reference {i}"]) for i in range(2)]
    options = {"image": images, "noise": EXPECTED["noise"][:1], **AS_DIFFUSERS}
    assert_pictures(engine.generate(PROMPTS[0], **options), "edited")


@pytest.mark.slow
def test_guidance_for_a_model_that_is_not_distilled(copy):
    edit_json(copy / "model_index.json", lambda index: index.pop("is_distilled"))
    engine = ImageEngine.load(copy, "float32")
    pictures = engine.generate(PROMPTS[0], noise=EXPECTED["noise"][:1], **AS_DIFFUSERS)
    assert_pictures(pictures, "guided")


def test_each_prompt_takes_the_next_seed(engine):
    seen = []
    first, second = engine.generate(
        ["a", "a"], progress=lambda steps: seen.append(len(steps)) or steps, **AS_DIFFUSERS
    )
    [again] = engine.generate("a", seed=second.info["seed"], **AS_DIFFUSERS)
    assert first.tobytes() != second.tobytes() == again.tobytes()
    assert seen == [3, 3] and engine.generate([]) == []


def test_a_large_reference_is_shrunk_to_a_megapixel_of_whole_tokens():
    assert reference_pixels(Image.new("L", (3000, 2000)), 16).shape == (832, 1248, 3)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "most"), [("int8", 1), ("int4", 8), ("fp8+activations", 4)])
def test_quantized(quantize, most):
    engine = ImageEngine.load(TINY, "float32", quantize)
    for blocks in engine._pipeline.denoiser.single, engine._pipeline.text_encoder:
        assert all(layer.is_quantized for layer in linears(blocks).values())
    pictures = engine.generate(PROMPTS, noise=EXPECTED["noise"], **AS_DIFFUSERS)
    assert 0 < np.abs(np.stack(pictures).astype(int) - EXPECTED["pictures"]).mean() < most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height": 40}, "height must be a positive multiple of 16, not 40"),
        ({"width": 2**20}, "exceed the limit of 2048 × 2048"),
        ({"steps": 0}, "steps must be an integer from 1"),
        ({"seed": -1}, "seed must be"),
        ({"guidance": 3}, "distilled, so it takes no guidance"),
        ({"noise": np.zeros((1, 16, 3, 5))}, r"shape \(1, 16, 64, 64\)"),
        ({"image": Image.new("RGB", (63, 99))}, "63 × 99 cannot be used"),
        ({"image": "cat.png"}, "must be a Pillow image"),
        ({"prompts": "a" * 600}, "tokens with its template, and 512 fit"),
    ],
)
def test_bad_options(engine, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine.generate(**{"prompts": "a"} | options)


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"_class_name": "FluxPipeline"}, "'FluxPipeline' is not supported"),
        ("model_index.json", None, "no pipeline of diffusers"),
        ("vae/config.json", None, "lacks its vae"),
        ("vae/diffusion_pytorch_model.safetensors", None, "vae has no diffusion_pytorch_model"),
        ("vae/config.json", {"latent_channels": 8}, "the vae gives 32 channels"),
        ("transformer/config.json", {"num_single_layers": 3}, "lack single_transformer_blocks.2"),
        ("transformer/config.json", {"mlp_ratio": 2}, "has shape"),
        ("scheduler/scheduler_config.json", {"use_karras_sigmas": True}, "use_karras_sigmas is"),
        ("tokenizer/tokenizer_config.json", {"padding_side": "left"}, "padding_side 'left'"),
    ],
)
def test_bad_checkpoints(copy, file, change, message):
    if change:
        edit_json(copy / file, lambda values: values.update(change))
    else:
        (copy / file).unlink()
    with pytest.raises((OSError, ValueError), match=message):
        ImageEngine.load(copy)


def test_a_hub_id_downloads_the_parts_and_no_second_copy_of_the_weights(monkeypatch):
    def download(_, allow_patterns, **options):
        names = [str(file.relative_to(TINY)) for file in TINY.rglob("*") if file.is_file()]
        offered = [*names, "flux-2-klein-4b.safetensors", "editing.jpg"]
        assert list(filter_repo_objects(offered, allow_patterns=allow_patterns)) == names
        return TINY

    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, filename, **__: TINY / filename
    )
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert pipeline.find("someone/flux") == TINY


@pytest.mark.slow
def test_the_command(tmp_path, capsys):
    Image.new("RGBA", (70, 83), "red").save(reference := tmp_path / "red.png")
    flags = *QUICK, f"--image={reference}", f"--output={tmp_path}/out.PNG", "--seed=7"
    imagine.main([*flags, "--prompt=[no]", "--prompt", PROMPTS[1], "--store_prompt"])
    files = capsys.readouterr().out.split()
    assert files == [f"{tmp_path}/out-{i}.PNG" for i in (1, 2)]
    first, second = map(Image.open, files)
    assert first.size == (64, 80) and first.info["prompt"] == "[no]"
    assert second.info == {
        **{"pallas_kernels_format": "1", "model": "tiny", "image": "red.png", "prompt": PROMPTS[1]},
        **{"height": "80", "width": "64", "steps": "2", "seed": "8", "guidance": "1.0"},
    }
    (tmp_path / "out.PNG").write_bytes(b"old")
    imagine.main([*flags, "--prompt=[no]", "--overwrite"])
    assert Image.open(tmp_path / "out.PNG").tobytes() == first.tobytes()
    assert Image.open(tmp_path / "out.PNG").info.keys() == second.info.keys() - {"prompt", "image"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output=new.png", "say what to draw"),
        ("--prompt=a --output=old.png", "old.png exists"),
        ("--prompt=a --output=new.jpg", "must name a .png"),
        ("--prompt=a --output=no/new.png", "cannot write no/new.png"),
        ("--prompt=a --output=new.png --width=100", "multiple of 16"),
        ("--prompt=a --output=new.png --image=old.png", "old.png is not an image"),
    ],
)
def test_the_command_refuses_before_it_loads(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(ImageEngine, "load")
    (tmp_path / "old.png").write_bytes(b"old")
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        imagine.main(["--config=flux2-klein", *flags.split()])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
