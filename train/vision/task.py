"""Image classification as a `Task`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.files.json_config import Settings
from models.nn.dropout import Dropout
from models.nn.layers import MAX_LAYERS, named
from models.vision import checkpoint
from models.vision.layers import Classifier, HeInit
from models.vision.resnet import RESNETS, Block
from train.trainer.settings import Run, check_choice, check_range
from train.trainer.task import Notes, Task, Weights, outline_of, with_weights
from train.vision.augment import Augment
from train.vision.dataset import ImageSet

_LEAST_FOR_IMAGENET = 128  # Pixels on a side, from which AlexNet gets its 11×11 stem.


@dataclasses.dataclass(frozen=True)
class Model:
    """The model.

    Args:
      family: mlp, alexnet, resnet18, resnet34, resnet50, resnet101 or resnet152.
      layers: Hidden linear layers, for mlp and alexnet.
      width: Of each of those.
      dropout: After each of those, or before a ResNet's last layer.
    """

    family: str = "mlp"
    layers: int = 2
    width: int = 512
    dropout: float = 0.0

    def check(self) -> None:
        check_choice("model.family", self.family, ("mlp", "alexnet", *RESNETS))
        check_range(self, "model.", 1, MAX_LAYERS + 1, "layers")
        check_range(self, "model.", 1, 2**17, "width")
        check_range(self, "model.", 0, 1, "dropout")

    def config(self, size: int, channels: int, classes: Sequence[str]) -> dict[str, Any]:
        """What its config.json holds."""
        family, names = self.family.lower(), {str(i): name for i, name in enumerate(classes)}
        shape = {"image_size": size, "num_channels": channels, "id2label": names}
        if family in RESNETS:
            return {"model_type": "resnet", **RESNETS[family], **shape}
        config = {"model_type": family, "num_hidden_layers": self.layers, "hidden_size": self.width}
        if family == "alexnet":
            config["variant"] = "imagenet" if size >= _LEAST_FOR_IMAGENET else "cifar"
        return config | shape


def classification_task(run: Run, settings: Model, images: ImageSet, augment: Augment) -> Task:
    shape = images.training.pixels.shape[1:]
    config, preprocessing = (
        settings.config(shape[0], shape[2], images.classes),
        images.preprocessing(),
    )
    init = HeInit(jnp.float32, nnx.Rngs(jax.random.key(run.seed)))
    model = checkpoint.build(Settings(config, "model"), init)
    for block in named(model, Block).values():  # Each starts as its shortcut alone.
        block.convs[-1].norm.weight[...] *= 0
    first = jax.device_get({name: v.get_value() for name, v in checkpoint.variables(model).items()})
    outline = outline_of(model)

    def loss(weights: Weights, batch: Any, key: jax.Array | None) -> tuple[jax.Array, Notes]:
        (pixels, labels), model = batch, with_weights(outline, checkpoint.variables, weights)
        x = preprocessing.normalized(pixels).astype(model._dtype)
        if key is None:
            logits = model.logits(x, None)
        else:
            keys = jax.random.split(key)
            logits = model.logits(augment(x, keys[0]), Dropout(settings.dropout, keys[1]))
        counted, right = (labels >= 0).sum(), (logits.argmax(axis=1) == labels).sum()
        statistics = {name: v[...] for name, v in named(model, nnx.BatchStat).items()}
        notes = Notes(
            {"accuracy": right / jnp.maximum(counted, 1)}, counted / len(labels), statistics
        )
        return pk.cross_entropy(logits, labels), notes

    return Task(
        first,
        loss,
        functools.partial(images.training_batch, run.batch_size, run.seed),
        functools.partial(images.validation_batch, run.batch_size),
        min(math.ceil(len(images.validation.labels) / run.batch_size), run.validation_batches),
        functools.partial(checkpoint.save, config, preprocessing),
        {"data": images.fingerprint(), **config},
        "images",
        run.batch_size,
        run.batch_size * 3 * _forward_flops(outline, shape),
    )


def _forward_flops(outline: Classifier, shape: tuple[int, ...]) -> float:
    """Of the matmuls and the convolutions, for one image."""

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
