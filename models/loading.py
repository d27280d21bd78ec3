"""Opens a model as a user names it: perhaps quantized on the way, perhaps with an adapter."""

import re
from pathlib import Path
from typing import Literal

import jax
from jax.typing import DTypeLike

from models.checkpoint.lora import Adapter, has_adapter
from models.checkpoint.read import Checkpoint
from models.encoder.bert_checkpoint import is_bert
from models.files import hub
from models.files.json_config import Settings
from models.nn.linear import linears
from models.parallel.split import Splitter, host
from models.quantization.plan import Plan
from models.text.base import LanguageModel, Origin
from models.vision.checkpoint import ImageCheckpoint, is_classifier
from models.vision.layers import Classifier


def load(
    source: hub.Source,
    dtype: DTypeLike = "auto",
    quantize: str | None = None,
    *,
    adapter: hub.Source | None = None,
    drafting_head: bool = False,
) -> LanguageModel | Classifier:
    """Opens a checkpoint, from a hub id or a folder. Calling the model gives float32 logits.

    A language model, of any family in `docs/models.md`, takes `tokens[batch, seq]`. Its weights are
    read one at a time, and may be quantized already, by GPTQ, AWQ or compressed-tensors. A folder
    with a LoRA adapter opens on the base that it holds, or else on the one that it names.

    A ResNet, or an AlexNet or MLP from `train.cnn`, takes normalised
    `images[batch, height, width, channels]`. Its BatchNorms are folded into the convolutions.

    Only safetensors are read. A checkpoint that cannot be used raises ValueError or OSError.

    Args:
      dtype: "bfloat16", "float16" or "float32". "auto" is bfloat16, but float32 on a CPU. On a GPU
        before Ampere it is float16 for a language model that is stored so, and else float32.
      quantize: "int8", "int4" or "fp8" rounds each linear layer's weight as it is read. Join
        "activations", "cache" or "head" to it with "+", or give those alone, to round them too.
      adapter: a LoRA adapter in PEFT's format, to put on this model.
      drafting_head: also read the checkpoint's drafting head, for an engine that speculates.
    """
    if drafting_head or not _classifies(source):
        return load_with_folders(source, dtype, quantize, adapter, drafting_head=drafting_head)[0]
    if Plan.parse(quantize) not in (Plan(), Plan("none")) or adapter:
        raise ValueError(
            f"{source} classifies images; quantize and adapter are for language models"
        )
    return ImageCheckpoint.open(source).read(dtype)


def load_with_folders(
    source: hub.Source,
    dtype: DTypeLike,
    quantize: str | None = None,
    adapter: hub.Source | None = None,
    mesh: jax.sharding.Mesh | None = None,
    drafting_head: bool | Literal["if stored"] = False,
) -> tuple[LanguageModel, tuple[Path, ...]]:
    """Returns a language model, and the folders that have its tokenizer's files.

    Any adapter's folder comes before the model's.
    With a `mesh` the model is split over it. Its layers pass through the host, one at a time.
    """
    plan = Plan.parse(quantize)
    lora = None
    scheme = plan.scheme
    if _classifies(source):
        raise ValueError(f"{source} classifies images, so it is for infer.classify")
    if has_adapter(source):
        if adapter:
            raise ValueError(f"{source} holds an adapter itself, so it cannot take another")
        lora = Adapter.open(source)
        source = lora.base
        scheme = scheme if plan.weights else lora.scheme
    elif adapter:
        lora = Adapter.open(adapter)
    if is_bert(Settings.read(hub.config_file(source))):
        raise ValueError(f"{source} is an encoder, so it is for infer.embed and infer.Encoder")
    checkpoint = Checkpoint.open(
        source, dtype, scheme is not None, plan.head, with_drafting_head=bool(drafting_head)
    )
    if drafting_head is True and not checkpoint.model.config.drafting_head:
        raise ValueError(
            f"{source} has no drafting head, which checkpoints of Qwen3.5, GLM and DeepSeek have; "
            'speculate "ngram" needs none'
        )
    if lora:
        lora = lora.named_for(checkpoint.family)
        lora.check(checkpoint.model)
    model = checkpoint.model

    def read(only: str) -> None:
        checkpoint.read(scheme, only)
        if lora:
            lora.install(model, checkpoint.dtype, only)
        for name, layer in linears(model).items():
            if not layer.transposed and re.match(only, name):
                layer.transpose()  # The GEMV of decoding reads each output's weights together.

    if mesh is None:
        read("")
    else:
        splitter = Splitter(model, mesh)
        for only in splitter.pieces():
            with jax.default_device(host()):
                read(only)
            splitter.place(only)
        splitter.finish()
    plan.set_up(model)
    folders = [each.folder.absolute() for each in (lora, checkpoint) if each]
    model.origin = Origin(checkpoint.settings.values, tuple(folders), checkpoint.other_parts)
    return model, model.origin.folders


def base_of(source: hub.Source) -> hub.Source:
    """Returns the checkpoint under an adapter, or else the source itself."""
    return Adapter.open(source).base if has_adapter(source) else source


def _classifies(source: hub.Source) -> bool:
    return not has_adapter(source) and is_classifier(Settings.read(hub.config_file(source)))
