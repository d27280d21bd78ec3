"""Reads checkpoints of BERT, RoBERTa, XLM-RoBERTa and MPNet, and their heads that score."""

import functools
import re
from pathlib import Path

from jax.typing import DTypeLike

from models.encoder.bert import DISTANCE_BUCKETS, Bert, BertConfig
from models.encoder.stages import ACTIVATIONS, Dense
from models.encoder.weights import filled
from models.files.json_config import Settings
from models.files.tensors import StoredTensor, list_tensors
from models.nn import layers
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig, LayerSpec
from models.text.mixers.attention import AttentionSpec

MODEL_TYPES = "bert", "roberta", "xlm-roberta", "camembert", "mpnet"
# Patterns in the stored names, and what replaces each. They apply in this order.
_RENAMES = {
    r"^(bert|roberta|mpnet)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.(?:token_)?(word|position|type)_embeddings": r"\1s",
    r"^embeddings\.LayerNorm": "embedding_norm",
    r"^encoder\.relative_attention_bias": "distances",
    r"^encoder\.layer": "layers",
    r"attention\.(?:self|attn)\.([qkvo])\w*": r"\1_proj",
    r"attention\.output\.dense": "o_proj",
    r"attention\.(output\.)?LayerNorm": "attention_norm",
    r"intermediate\.dense": "up_proj",
    r"output\.dense": "down_proj",
    r"output\.LayerNorm": "mlp_norm",
}
_HEADS = re.compile(r"(pooler|classifier|cls|lm_head|qa_outputs)\.")
_BUFFERS = "embeddings.position_ids", "embeddings.token_type_ids"


def is_bert(settings: Settings) -> bool:
    return _model_type(settings) in MODEL_TYPES


def read_bert(folder: Path, settings: Settings, dtype: DTypeLike) -> Bert:
    """Reads the embeddings and the layers, and leaves out any head."""
    config = bert_config(settings)
    stored = _stored(folder).items()
    own = {name: t for name, t in stored if not _HEADS.match(name) and name not in _BUFFERS}
    return filled(functools.partial(Bert, config), folder, own, dtype)


def read_classifier(folder: Path, settings: Settings, dtype: DTypeLike) -> list[Dense]:
    """Reads the two layers that turn the first token's vector into a score for each label."""
    stored = _stored(folder)
    width = settings.positive("hidden_size", int)
    labels = len(settings.get("id2label", dict, {})) or settings.positive("num_labels", int, 2)

    def dense(name: str, outputs: int, activation: str) -> Dense:
        if f"{name}.weight" not in stored:
            raise ValueError(f"{folder}: the weights lack {name}.weight")
        own = {f"linear{n.removeprefix(name)}": t for n, t in stored.items() if n.startswith(name)}
        build = functools.partial(Dense, width, outputs, ACTIVATIONS[activation])
        return filled(build, folder, own, dtype)

    if _model_type(settings) == "bert":
        return [dense("pooler.dense", width, "tanh"), dense("classifier", labels, "identity")]
    return [
        dense("classifier.dense", width, "tanh"),
        dense("classifier.out_proj", labels, "identity"),
    ]


def bert_config(settings: Settings) -> BertConfig:
    settings.require(position_embedding_type="absolute")
    settings.refuse("is_decoder", "add_cross_attention", "quantization_config")
    width = settings.positive("hidden_size", int)
    heads = settings.positive("num_attention_heads", int)
    if width % heads:
        raise settings.error(f"hidden_size {width} is no multiple of {heads} attention heads")
    activation = settings.choice("hidden_act", layers.ACTIVATIONS, "gelu")
    layer = LayerSpec(
        AttentionSpec(heads, heads, width // heads),
        MLPSpec(settings.positive("intermediate_size", int), activation),
    )
    is_mpnet = _model_type(settings) == "mpnet"
    if is_mpnet:
        settings.require(relative_attention_num_buckets=DISTANCE_BUCKETS)
        padding_id = 1  # transformers' MPNet does not read pad_token_id.
    else:
        padding_id = settings.get("pad_token_id", int, 1)
    skips_padding = _model_type(settings) != "bert"
    positions = settings.positive("max_position_embeddings", int, 512)
    stack = DecoderConfig(
        vocabulary=settings.positive("vocab_size", int),
        context=positions - (padding_id + 1) * skips_padding,
        width=width,
        layers=(layer,) * settings.positive("num_hidden_layers", int, most=layers.MAX_LAYERS),
        eps=settings.positive("layer_norm_eps", float, 1e-12),
    )
    types = 0 if is_mpnet else settings.positive("type_vocab_size", int, 2)
    return BertConfig(stack, types, padding_id if skips_padding else None, is_mpnet)


def _model_type(settings: Settings) -> str:
    return settings.get("model_type", str, "").lower()


def _stored(folder: Path) -> dict[str, StoredTensor]:
    return {_own_name(tensor.name): tensor for tensor in list_tensors(folder)}


def _own_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
