"""Each part of FLUX.2-klein against diffusers. See fixtures/make_flux.py."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from infer import ImageEngine
from models.checkpoint.read import fresh, named_parameters
from models.diffusion import pipeline, weights
from models.diffusion.autoencoder import Autoencoder, AutoencoderConfig
from models.diffusion.denoiser import Denoiser, DenoiserConfig
from models.files.json_config import Settings
from models.nn.layers import Init
from tests.support import assert_parity, hopper_only, precise_xla, runs_attention

FIXTURES = Path(__file__).parent.parent / "fixtures" / "flux"
TINY, EXPECTED = FIXTURES / "tiny", load_file(FIXTURES / "expected.safetensors")
PROMPTS = ["a fluffy cat", "ein Café am Meer 🌊"]
TOKENS = EXPECTED["noise"][0].transpose(1, 2, 0)


@functools.cache
def parts(dtype="float32", quantize=None):
    return pipeline.read(TINY, dtype, quantize)


def assert_matches(name, function, *operands):
    with precise_xla():
        result = jax.jit(function)(*operands)
    np.testing.assert_allclose(result.reshape(EXPECTED[name].shape), EXPECTED[name], atol=5e-5)


def velocity(denoiser, tokens, text):
    return denoiser([tokens], text, 700.0)


@pytest.mark.slow
def test_the_text_encoder_with_its_padding():
    engine = ImageEngine.load(TINY, "float32")
    encoder = engine._pipeline.text_encoder
    assert len(encoder.model.layers) == 27
    assert_matches("text", type(encoder).__call__, encoder, *engine._padded(PROMPTS[1]))


def test_the_denoiser():
    assert_matches("velocity", velocity, parts().denoiser, TOKENS, EXPECTED["text"])


@pytest.mark.slow
def test_the_autoencoder():
    assert_matches("encoded", Autoencoder.encode, parts().autoencoder, EXPECTED["pixels"])
    assert_matches("decoded", Autoencoder.decode, parts().autoencoder, TOKENS)


@pytest.mark.parametrize(("steps", "tokens"), [(4, 4096), (50, 1024), (4, 8192)])
def test_the_schedule(steps, tokens):
    levels = parts().schedule.levels(steps, tokens)
    np.testing.assert_allclose(levels, EXPECTED[f"levels {steps} {tokens}"], atol=1e-6)


def full_size(part):
    """The outline of a part of FLUX.2-klein-4B, and the shapes of the tensors that it stores."""
    facts = json.loads((FIXTURES / f"full-size-{part}.json").read_bytes())
    settings = Settings(facts["config"], part)
    make = {
        "transformer": lambda init: Denoiser(DenoiserConfig.parse(settings), init),
        "vae": lambda init: Autoencoder(AutoencoderConfig.parse(settings), init),
        "text_encoder": lambda init: fresh(settings, init),
    }[part]
    outline = nnx.eval_shape(lambda: make(Init(jnp.bfloat16, nnx.Rngs(0))))
    return outline, {name: tuple(shape) for name, shape in facts["tensors"].items()}


@pytest.mark.sample(1)
@pytest.mark.parametrize("part", ["vae", "transformer", "text_encoder"])
def test_every_tensor_of_the_full_size_has_its_place(part):
    outline, stored = full_size(part)
    stored.pop("bn.num_batches_tracked", None)
    if part == "text_encoder":
        assert {f"model.{k}": p.shape for k, p in named_parameters(outline).items()} == stored
    else:
        assert weights.stored_shapes(outline) == stored


@pytest.mark.rotated
@pytest.mark.slow
@hopper_only
@runs_attention
@pytest.mark.parametrize("quantize", [None, "int4", "fp8+activations"])
def test_the_denoiser_on_the_kernels(quantize):
    text = jnp.asarray(EXPECTED["text"][:70], jnp.bfloat16)
    denoiser = parts("bfloat16", quantize).denoiser
    assert_parity(lambda *x: velocity(*x).astype(x[-1].dtype), denoiser, TOKENS, text)


@pytest.mark.rotated
@pytest.mark.slow
@hopper_only
def test_the_autoencoder_on_the_kernels():
    autoencoder = parts("bfloat16").autoencoder
    assert_parity(Autoencoder.decode, autoencoder, TOKENS[:1, :2])
    assert_parity(Autoencoder.encode, autoencoder, EXPECTED["pixels"][:16, :32])
