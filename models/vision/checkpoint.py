"""Reads and writes image classifiers: transformers' and timm's ResNets, and those trained here."""

import dataclasses
import importlib.resources
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from models.checkpoint.read import FORMAT_KEY, FORMAT_VERSION, check_format, resolve_dtype
from models.files import hub
from models.files.json_config import Settings
from models.files.tensors import Expected, check_tensors, list_tensors, write_tensors
from models.nn.layers import Init, named
from models.vision import resnet
from models.vision.alexnet import AlexNet, AlexNetConfig
from models.vision.layers import Classifier, Conv
from models.vision.preprocessing import Preprocessing

_ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "resnet": (resnet.ResNet, resnet.ResNetConfig),
    **dict.fromkeys(("alexnet", "mlp"), (AlexNet, AlexNetConfig)),
}
_MOST_CLASSES = 2**24
_FROM_STORED = 2, 3, 1, 0  # PyTorch has [out, in, height, width].
_TO_STORED = 3, 2, 0, 1


def is_classifier(settings: Settings) -> bool:
    return _is_timm(settings) or settings.get("model_type", str, "").lower() in _ARCHITECTURES


def build(settings: Settings, init: Init) -> Classifier:
    """Returns a model with new weights, from what a config.json holds."""
    classes = len(labels(settings))
    settings = Settings(architecture(settings), settings.source)
    model_class, config_class = settings.choice("model_type", _ARCHITECTURES)
    return model_class(config_class.parse(settings, classes), init)


def architecture(settings: Settings) -> Mapping[str, Any]:
    """Returns the model's description in the keys of transformers' config.json."""
    if not _is_timm(settings):
        return settings.values
    settings.refuse("model_args")
    settings.choice("global_pool", {"avg": None}, "avg")
    return {"model_type": "resnet", **settings.choice("architecture", resnet.RESNETS)}


def labels(settings: Settings) -> list[str]:
    if not _is_timm(settings):
        by_id = settings.get("id2label", dict, {})
        count = len(by_id) or settings.positive("num_labels", int, 2, most=_MOST_CLASSES)
        return [str(by_id.get(str(index), f"LABEL_{index}")) for index in range(count)]
    count = settings.positive("num_classes", int, most=_MOST_CLASSES)
    names = settings.get("label_names", list, [])
    if not names and count == 1000:  # timm leaves ImageNet's names out, and assumes them too.
        file = importlib.resources.files("models.vision") / "imagenet.json"
        names = json.loads(file.read_bytes())["labels"]
    return [str(name) for name in (names if len(names) == count else range(count))]


@dataclasses.dataclass(frozen=True)
class ImageCheckpoint:
    source: hub.Source
    settings: Settings

    @classmethod
    def open(cls, source: hub.Source) -> "ImageCheckpoint":
        settings = Settings.read(hub.config_file(source))
        if not _is_timm(settings):
            settings.choice("model_type", _ARCHITECTURES)
        check_format(settings, int)
        return cls(source, settings)

    def preprocessing(self) -> Preprocessing:
        if _is_timm(self.settings):
            return Preprocessing.of_timm(self.settings.section("pretrained_cfg"))
        file = hub.folder(self.source, weights=False) / hub.PREPROCESSOR
        return Preprocessing.parse(
            Settings.read(file), self.settings.positive("num_channels", int, 3)
        )

    def read(self, dtype: DTypeLike) -> Classifier:
        dtype = resolve_dtype(dtype)
        return for_inference(self.read_as_trained(), dtype)

    def read_as_trained(self) -> Classifier:
        """Returns the model in float32 on the host, with its BatchNorms."""
        settings = self.settings
        model = nnx.eval_shape(lambda: build(settings, Init(jnp.float32, nnx.Rngs(0))))
        folder = hub.folder(self.source)
        tensors = (t for t in list_tensors(folder) if not t.name.endswith(".num_batches_tracked"))
        stored = {tensor.name: tensor for tensor in tensors}
        own = {_stored_name(settings, name): each for name, each in variables(model).items()}
        expected = {name: Expected(_stored_shape(each.shape)) for name, each in own.items()}
        check_tensors(folder, "config.json", stored, expected)

        for name, variable in own.items():
            array = stored[name].read().astype(np.float32)
            variable.set_value(array.transpose(_FROM_STORED) if array.ndim == 4 else array)
        return model


def for_inference(model: Classifier, dtype: DTypeLike) -> Classifier:
    """Folds each BatchNorm into its convolution before rounding. Biases stay in float32."""
    for conv in named(model, Conv).values():
        conv.fold_norm()
    return jax.tree.map(lambda w: jax.device_put(w.astype(dtype) if w.ndim > 1 else w), model)


def save(
    config: Mapping[str, Any],
    preprocessing: Preprocessing,
    weights: Mapping[str, np.ndarray],
    folder: Path,
) -> None:
    """Writes a classifier.

    `config` is its config.json, and the weights have their names in the model.
    """
    settings = Settings(config, "model")
    tensors = {
        _stored_name(settings, name): w.transpose(_TO_STORED) if w.ndim == 4 else w
        for name, w in weights.items()
    }
    write_tensors(folder / "model.safetensors", tensors)
    for name, values in ("config.json", config), (hub.PREPROCESSOR, preprocessing.config()):
        text = json.dumps({**values, FORMAT_KEY: FORMAT_VERSION}, indent=2)
        (folder / name).write_text(text + "\n")


def variables(model: Classifier) -> dict[str, Any]:
    """Returns the parameters, and any BatchNorm's running statistics."""
    return named(model, nnx.Variable)


def _is_timm(settings: Settings) -> bool:
    return "pretrained_cfg" in settings.values


def _stored_name(settings: Settings, name: str) -> str:
    if _is_timm(settings) or settings.get("model_type", str).lower() == "resnet":
        return resnet.stored_name(name, _is_timm(settings))
    return name


def _stored_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in _TO_STORED) if len(shape) == 4 else shape
