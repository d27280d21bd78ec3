"""Llamas of real shapes with random weights, in memory or as a checkpoint."""

import dataclasses
import functools
import json
import random
import string
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx
from tokenizers.pre_tokenizers import ByteLevel

from infer.text.tokenizer import Tokenizer
from models.checkpoint import read as checkpoint
from models.files.json_config import Settings
from models.nn.layers import Init
from models.nn.linear import linears
from models.quantization.plan import Plan
from models.text.families import family_of
from models.text.llama import Llama
from models.text.llama_config import LlamaConfig
from pallas_kernels.presets import MODELS, Sizes


def _settings(sizes: Sizes | LlamaConfig, layers: int) -> dict[str, object]:
    """What a Llama's config.json holds."""
    return {
        "model_type": "llama",
        "vocab_size": sizes.vocabulary,
        "max_position_embeddings": sizes.context,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": sizes.tied,
    }


def config_of(name: str) -> LlamaConfig:
    sizes = MODELS[name]
    values = _settings(sizes, sizes.layers) | {"model_type": sizes.family, "sliding_window": 1024}
    return family_of(given := Settings(values, name)).config(given)


LLAMA_1B, LLAMA_8B = config_of("llama-3.2-1b"), config_of("llama-3.1-8b")


QWEN3_30B_SETTINGS = {
    **_settings(Sizes(48, 2048, 6144, 32, 4, 128, 151_936, 40_960, tied=False), 48),
    **{"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
QWEN3_30B = family_of(_given := Settings(QWEN3_30B_SETTINGS, "Qwen3-30B-A3B")).config(_given)


def shortened(config: LlamaConfig, layers: int) -> LlamaConfig:
    return dataclasses.replace(config, windows=config.windows[:layers])


def resized(layers: int, **sizes: Any) -> LlamaConfig:
    return dataclasses.replace(shortened(LLAMA_1B, layers), **sizes)


LLAMA_70B = dataclasses.replace(
    LLAMA_8B, width=8192, mlp_width=28672, heads=64, windows=(None,) * 80
)


def build(config: LlamaConfig, quantize: str | None = None) -> Llama:
    plan = Plan.parse(quantize)
    config = dataclasses.replace(config, tied=config.tied and not plan.head)
    model = Llama(config, Init(jnp.bfloat16, nnx.Rngs(jax.random.key(0, impl="rbg"))))
    if config.post_norms:  # As a Gemma's norms are after loading.
        model = jax.tree.map(lambda w: w if w.ndim > 1 else w.astype(jnp.float32), model)
    if scheme := plan.scheme:
        layers = [*linears(model).values(), *[model.head()[1]] * plan.head]
        scheme = scheme.settled(layers)
        for layer in layers:
            scheme.apply("a random weight", layer, layer.matrix, jnp.bfloat16)
    plan.set_up(model)
    return model


def settings(config: LlamaConfig) -> dict[str, object]:
    if config == QWEN3_30B:
        return QWEN3_30B_SETTINGS
    return _settings(config, len(config.windows))


def write(config: LlamaConfig, folder: Path) -> Path:
    """Every tensor repeats the same million random numbers, which changes no timing."""
    parameters = checkpoint.named_parameters(nnx.eval_shape(lambda: build(config)))
    numbers = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(jnp.bfloat16)

    @functools.cache
    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        return np.resize(numbers, shape) if len(shape) > 1 else np.ones(shape, jnp.bfloat16)

    folder.mkdir()
    tensors = {name: tensor(p.shape) for name, p in parameters.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings(config)))
    numbered_words(config.vocabulary).write(folder)
    return folder


def numbered_words(count: int) -> Tokenizer:
    words = {str(i): i for i in range(count)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend)


def random_pieces(count: int) -> Tokenizer:
    """A byte-level vocabulary that can spell JSON: the bytes, then words and 4% punctuation."""
    rng, pieces = random.Random(0), dict.fromkeys(sorted(ByteLevel.alphabet()))
    while len(pieces) < count:
        is_word = rng.random() > 0.04
        letters = string.ascii_lowercase if is_word else string.punctuation + "Ċ"
        length = rng.randint(2, 10 if is_word else 4)
        pieces[rng.choice(["", "Ġ"]) + "".join(rng.choices(letters, k=length))] = None
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(False), tokenizers.decoders.ByteLevel()
    return Tokenizer(backend)
