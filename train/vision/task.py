"""Image classification as a `Task`."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.checkpoint.read import resolve_dtype
from models.files.json_config import Settings
from models.nn.dropout import Dropout
from models.nn.layers import MAX_LAYERS, Init, named
from models.nn.linear import Linear
from models.vision import checkpoint
from models.vision.checkpoint import ImageCheckpoint
from models.vision.layers import Classifier, HeInit
from models.vision.resnet import RESNETS, Block
from train.trainer.settings import Run, check_choice, check_range
from train.trainer.task import Notes, Task, Weights, outline_of, with_weights
from train.vision.augment import Augment
from train.vision.dataset import ImageSet

_LEAST_FOR_IMAGENET = 128  # Pixels on a side, from which AlexNet gets its 11×11 stem.
_HEAD = "fc."
_OUTDATED = "label2id", "num_labels", "dtype", "torch_dtype", "transformers_weights"


@dataclasses.dataclass(frozen=True)
class Model:
    """The model.

    Args:
      family: mlp, alexnet, resnet18, resnet34, resnet50, resnet101 or resnet152.
      layers: Hidden linear layers, for mlp and alexnet.
      width: Of each of those.
      dropout: After each of those, or before a ResNet's last layer.
      pretrained: A ResNet's hub id or folder, to fine-tune. Then the family does not apply.
      head_only: Train only the pretrained model's last layer.
    """

    family: str = "mlp"
    layers: int = 2
    width: int = 512
    dropout: float = 0.0
    pretrained: str = ""
    head_only: bool = False

    def check(self) -> None:
        check_choice("model.family", self.family, ("mlp", "alexnet", *RESNETS))
        check_range(self, "model.", 1, MAX_LAYERS + 1, "layers")
        check_range(self, "model.", 1, 2**17, "width")
        check_range(self, "model.", 0, 1, "dropout")
        if self.head_only and not self.pretrained:
            raise ValueError("model.head_only needs model.pretrained")

    def open(self) -> ImageCheckpoint:
        opened = ImageCheckpoint.open(self.pretrained)
        if str(checkpoint.architecture(opened.settings)["model_type"]).lower() != "resnet":
            raise ValueError(f"model.pretrained must be a ResNet, and {self.pretrained} is none")
        return opened

    def build(self, images: ImageSet, seed: int) -> tuple[Classifier, dict[str, Any]]:
        """Returns the model in float32, and what its config.json holds."""
        _, size, _, channels = images.training.pixels.shape
        if self.pretrained:
            return _with_new_head(self.open(), images.classes)
        config = self.config(size, channels, images.classes)
        init = HeInit(jnp.float32, nnx.Rngs(jax.random.key(seed)))
        model = checkpoint.build(Settings(config, "model"), init)
        for block in named(model, Block).values():  # Each starts as its shortcut alone.
            block.convs[-1].norm.weight[...] *= 0
        return model, config

    def config(self, size: int, channels: int, classes: Sequence[str]) -> dict[str, Any]:
        """Returns what the model's config.json holds."""
        family = self.family.lower()
        names = {str(i): name for i, name in enumerate(classes)}
        shape = {"image_size": size, "num_channels": channels, "id2label": names}
        if family in RESNETS:
            return {"model_type": "resnet", **RESNETS[family], **shape}
        config = {"model_type": family, "num_hidden_layers": self.layers, "hidden_size": self.width}
        if family == "alexnet":
            config["variant"] = "imagenet" if size >= _LEAST_FOR_IMAGENET else "cifar"
        return config | shape


def _with_new_head(
    opened: ImageCheckpoint, classes: Sequence[str]
) -> tuple[Classifier, dict[str, Any]]:
    """Returns the model with a head of zeros, whose first gradients leave the rest alone."""
    model = opened.read_as_trained()
    stored = checkpoint.architecture(opened.settings)
    if checkpoint.labels(opened.settings) != list(classes):
        model.fc = Linear(model.fc.inputs, len(classes), Init(jnp.float32, nnx.Rngs(0)), bias=True)
        model.fc.weight[...] *= 0
    config = {key: value for key, value in stored.items() if key not in _OUTDATED}
    config["architectures"] = ["ResNetForImageClassification"]
    return model, config | {"id2label": {str(i): name for i, name in enumerate(classes)}}


def classification_task(run: Run, settings: Model, images: ImageSet, augment: Augment) -> Task:
    model, config = settings.build(images, run.seed)
    preprocessing = images.preprocessing()
    stored = _values(model)
    frozen = {}
    identity = {"data": images.fingerprint(), "model.head_only": settings.head_only, **config}
    if settings.head_only:  # The body runs as in inference, with its BatchNorms folded.
        model = checkpoint.for_inference(model, resolve_dtype(run.dtype))
        frozen = {name: w for name, w in _values(model).items() if not name.startswith(_HEAD)}
        identity["model.pretrained"] = f"weights of checksum {_checksum(stored):08x}"
    first = {name: w for name, w in stored.items() if not frozen or name.startswith(_HEAD)}
    outline = outline_of(model)

    def loss(weights: Weights, batch: Any, key: jax.Array | None) -> tuple[jax.Array, Notes]:
        pixels, labels = batch
        model = with_weights(outline, checkpoint.variables, weights)
        x = preprocessing.normalized(pixels).astype(model.dtype)
        if key is None:
            logits = model.logits(x, None)
        else:
            keys = jax.random.split(key)
            logits = model.logits(augment(x, keys[0]), Dropout(settings.dropout, keys[1]))
        counted = (labels >= 0).sum()
        right = (logits.argmax(axis=1) == labels).sum()
        statistics = {name: v[...] for name, v in named(model, nnx.BatchStat).items()}
        notes = Notes(
            {"accuracy": right / jnp.maximum(counted, 1)}, counted / len(labels), statistics
        )
        return pk.cross_entropy(logits, labels), notes

    passes = 1 if frozen else 3
    return Task(
        first,
        loss,
        functools.partial(images.training_batch, run.batch_size, run.seed),
        functools.partial(images.validation_batch, run.batch_size),
        min(math.ceil(len(images.validation.labels) / run.batch_size), run.validation_batches),
        len(images.training.labels) / run.batch_size,
        lambda weights, folder: checkpoint.save(
            config, preprocessing, {**stored, **weights}, folder
        ),
        identity,
        "images",
        run.batch_size,
        run.batch_size * passes * _forward_flops(outline, images.training.pixels.shape[1:]),
        frozenset(name for name, w in first.items() if w.ndim > 1 and not name.startswith(_HEAD)),
        frozen,
    )


def _values(model: Classifier) -> Weights:
    return jax.device_get({name: v.get_value() for name, v in checkpoint.variables(model).items()})


def _checksum(weights: Weights) -> int:
    return zlib.crc32(b"".join(weights[name].tobytes() for name in sorted(weights)))


def _forward_flops(outline: Classifier, shape: tuple[int, ...]) -> float:
    """Returns the operations of the matmuls and the convolutions, for one image."""

    def count(jaxpr: Any) -> int:
        total = 0
        for step in jaxpr.eqns:
            if step.primitive.name in ("dot_general", "conv_general_dilated"):
                total += 2 * step.invars[1].aval.size * math.prod(step.outvars[0].aval.shape[:-1])
            elif "jaxpr" in step.params:
                total += count(step.params["jaxpr"])
        return total

    with pk.use_implementation("xla"):
        image = jax.ShapeDtypeStruct((1, *shape), jnp.float32)
        return count(jax.make_jaxpr(Classifier.__call__)(outline, image))
