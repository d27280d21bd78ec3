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
from models.nn.layers import Init, Matrix
from models.nn.linear import linears
from models.quantization.plan import Plan
from models.text.base import LanguageModel
from models.text.families import family_of
from pallas_kernels.presets import MODELS, Sizes

ROPE_THETA = 500_000.0
LLAMA_1B = MODELS["llama-3.2-1b"]
LLAMA_8B = MODELS["llama-3.1-8b"]
GEMMA_4B = MODELS["gemma-3-4b"]
QWEN3_06B = Sizes(28, 1024, 3072, 16, 8, 128, 151_936, 40_960, family="qwen3")
LLAMA_70B = dataclasses.replace(LLAMA_8B, layers=80, width=8192, mlp_width=28672, heads=64)
QWEN3_30B = Sizes(48, 2048, 6144, 32, 4, 128, 151_936, 40_960, tied=False, family="qwen3_moe")
QWEN35_9B = Sizes(32, 4096, 12288, 16, 4, 256, 248_320, 262_144, tied=False, family="qwen3_5_text")
QWEN35_35B = dataclasses.replace(
    QWEN35_9B, layers=40, width=2048, kv_heads=2, family="qwen3_5_moe_text"
)
GEMMA4_E4B = Sizes(42, 2560, 10240, 8, 2, 256, 262_144, 131_072, family="gemma4_text")
GEMMA4_26B = Sizes(30, 2816, 2112, 16, 8, 256, 262_144, 262_144, family="gemma4_text")
GEMMA4_31B = Sizes(60, 5376, 21504, 32, 16, 256, 262_144, 262_144, family="gemma4_text")
GLM_FLASH = Sizes(47, 2048, 10240, 20, 20, 64, 154_880, 202_752, tied=False, family="glm4_moe_lite")

_LARGE_GEMMA4 = {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_GEMMA4_BY_WIDTH: dict[int, dict[str, object]] = {
    GEMMA4_E4B.width: {"num_kv_shared_layers": 18},
    GEMMA4_26B.width: {**_LARGE_GEMMA4, "num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    GEMMA4_31B.width: {**_LARGE_GEMMA4, "num_global_key_value_heads": 4},
}
_FAMILY_SETTINGS: dict[str, dict[str, object]] = {
    "gemma3_text": {"sliding_window": 1024},
    "gemma4_text": {"global_head_dim": 512, "final_logit_softcapping": 30.0},
    # transformers has no default for these, and vLLM needs them.
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "qwen3_moe": {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}


def settings(sizes: Sizes) -> dict[str, object]:
    """Returns what the model's config.json holds."""
    return {
        "model_type": sizes.family,
        "vocab_size": sizes.vocabulary,
        "max_position_embeddings": sizes.context,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp_width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "rope_theta": ROPE_THETA,
        "tie_word_embeddings": sizes.tied,
        **_FAMILY_SETTINGS.get(sizes.family, {}),
        **(_GEMMA4_BY_WIDTH.get(sizes.width, {}) if sizes.family == "gemma4_text" else {}),
    }


def published_settings(sizes: Sizes) -> dict[str, object]:
    """Returns the same with the published keys that vLLM needs, and for which we have defaults."""
    values = settings(sizes)
    if sizes.family.startswith("qwen3_5"):
        values["mamba_ssm_dtype"] = "float32"  # Or vLLM would keep the states in bfloat16.
        rope = {"rope_type": "default", "partial_rotary_factor": 0.25}
        rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
        values["rope_parameters"] = rope | {"rope_theta": values.pop("rope_theta")}
    return values


def resized(layers: int, **sizes: Any) -> Sizes:
    return dataclasses.replace(LLAMA_1B, layers=layers, **sizes)


def build(sizes: Sizes, quantize: str | None = None, drafting_head: bool = False) -> LanguageModel:
    plan = Plan.parse(quantize)
    sizes = dataclasses.replace(sizes, tied=sizes.tied and not plan.head)
    family = family_of(stored := Settings(settings(sizes), "a random model"))
    config = family.config(stored)
    if drafting_head:
        config = family.with_drafting_head(config)
    model = family.model(config, Init(jnp.bfloat16, nnx.Rngs(jax.random.key(0, impl="rbg"))))
    if family.norm_offset:  # Loading leaves such norms in float32.
        model = jax.tree.map(lambda w: w if w.ndim > 1 else w.astype(jnp.float32), model)
    if scheme := plan.scheme:
        layers: list[Matrix] = [y for y in linears(model).values() if not y.stays_dense]
        layers += [model.head()[1]] * plan.head
        scheme = scheme.settled(layers)
        for layer in layers:
            scheme.apply("a random weight", layer, layer.matrix, jnp.bfloat16)
    plan.set_up(model)
    return model


def write(sizes: Sizes, folder: Path) -> Path:
    """Writes a checkpoint. Its tensors repeat the same numbers, which changes no timing."""
    parameters = checkpoint.named_parameters(nnx.eval_shape(lambda: build(sizes)))
    numbers = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(jnp.bfloat16)

    @functools.cache
    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        return np.resize(numbers, shape) if len(shape) > 1 else np.ones(shape, jnp.bfloat16)

    folder.mkdir()
    family = family_of(Settings(settings(sizes), "a random model"))
    tensors = {family.stored_name(name): tensor(p.shape) for name, p in parameters.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings(sizes)))
    numbered_words(sizes.vocabulary).write(folder)
    return folder


def numbered_words(count: int) -> Tokenizer:
    words = {str(i): i for i in range(count)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend)


def random_pieces(count: int) -> Tokenizer:
    """Returns a byte-level vocabulary that can spell JSON: bytes, then words and 4% punctuation."""
    rng = random.Random(0)
    pieces = dict.fromkeys(sorted(ByteLevel.alphabet()))
    while len(pieces) < count:
        is_word = rng.random() > 0.04
        letters = string.ascii_lowercase if is_word else string.punctuation + "Ċ"
        length = rng.randint(2, 10 if is_word else 4)
        pieces[rng.choice(["", "Ġ"]) + "".join(rng.choices(letters, k=length))] = None
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    backend.pre_tokenizer = ByteLevel(False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(backend)
