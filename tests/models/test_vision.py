import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from safetensors.numpy import load_file, save_file

import models
from infer import Engine
from models.vision.checkpoint import ImageCheckpoint, labels
from models.vision.preprocessing import read_image
from tests.support import assert_parity, precise_xla

FIXTURES = Path(__file__).parent.parent / "fixtures" / "vision"


def exactly(function, *operands):
    with precise_xla():
        return jax.jit(function)(*operands)


def call(model, *operands):
    return model(*operands)


@pytest.mark.parametrize("name", ["basic", "bottleneck", "bottleneck-v1"])
def test_logits_match_transformers(name):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    logits = exactly(call, models.load(FIXTURES / name, "float32"), expected["images"])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-5)


@pytest.mark.rotated
@pytest.mark.slow
def test_a_resnet_on_the_kernels():
    images = load_file(FIXTURES / "basic" / "expected.safetensors")["images"]
    assert_parity(call, models.load(FIXTURES / "basic", "bfloat16"), images[:1, :12, :12])


@pytest.mark.hub
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k"])
def test_real_checkpoints_match_pytorch(name):
    checkpoint = ImageCheckpoint.open(name)
    preprocessing = checkpoint.preprocessing()
    pixels = preprocessing.pixels(read_image(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    noise = np.random.default_rng(0).standard_normal((224, 224, 3), np.float32)
    images = jnp.stack([noise, preprocessing.normalized(pixels)])
    logits = exactly(call, models.load(name, "float32"), images)
    expected = load_file(FIXTURES / "golden.safetensors")[name]
    np.testing.assert_allclose(logits[0], expected[0], atol=1e-4)
    np.testing.assert_allclose(logits[1], expected[1], atol=0.05)  # Decoders of JPEG differ.
    assert labels(checkpoint.settings)[652] == "military uniform"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depths": [1]}, "hidden_sizes and depths must be equally many"),
        ({"depths": [1, 10**9]}, "at most 1024 blocks"),
        ({"depths": [1, 3]}, "the weights lack resnet.encoder.stages.1.layers.2"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"embedding_size": 4}, "has shape"),
        ({"pallas_kernels_format": 2}, "it has format 2"),
        ({"pretrained_cfg": {}, "num_classes": 5, "architecture": "vit"}, "architecture 'vit'"),
    ],
)
def test_a_config_that_does_not_fit(change, message, tmp_path):
    folder = shutil.copytree(FIXTURES / "basic", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ValueError, match=message):
        models.load(folder)


def test_a_tensor_too_many(tmp_path):
    folder = shutil.copytree(FIXTURES / "basic", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors") | {"extra": np.zeros(1, np.float32)}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match="no place for the tensor extra"):
        models.load(folder)


def test_misuse():
    model = models.load(FIXTURES / "basic")
    with pytest.raises(ValueError, match="with the channels last"):
        model(jnp.zeros((1, 3, 32, 32)))
    with pytest.raises(TypeError, match="normalised floats"):
        model(np.zeros((1, 32, 32, 3), np.uint8))
    with pytest.raises(ValueError, match="are for language models"):
        models.load(FIXTURES / "basic", quantize="int8")
    with pytest.raises(ValueError, match=r"it is for infer\.classify"):
        Engine.load(FIXTURES / "basic")
