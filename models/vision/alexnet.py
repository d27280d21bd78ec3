"""AlexNet, and the MLP, which is the same stack without its convolutions."""

import dataclasses
from typing import NamedTuple

import jax
from flax import nnx

import pallas_kernels as pk
from models.files.json_config import Settings
from models.nn.dropout import NO_DROPOUT, Dropout
from models.nn.layers import MAX_LAYERS, Init
from models.nn.linear import Linear
from models.vision.layers import Classifier, Conv


class _Stage(NamedTuple):
    outputs: int
    window: int
    stride: int = 1
    padding: int = 1
    pool: int = 0  # The window of a max pooling with a stride of 2.


def _alexnet(first: _Stage, second: _Stage) -> tuple[_Stage, ...]:
    return first, second, _Stage(384, 3), _Stage(256, 3), _Stage(256, 3, pool=first.pool)


ALEXNETS = {
    "imagenet": _alexnet(_Stage(64, 11, 4, 2, pool=3), _Stage(192, 5, 1, 2, pool=3)),
    "cifar": _alexnet(_Stage(64, 3, pool=2), _Stage(192, 3, pool=2)),
}


@dataclasses.dataclass(frozen=True)
class AlexNetConfig:
    size: int
    channels: int
    classes: int
    stages: tuple[_Stage, ...]
    layers: int  # The number of hidden linear layers.
    width: int

    @classmethod
    def parse(cls, settings: Settings, classes: int) -> "AlexNetConfig":
        convolves = settings.get("model_type", str).lower() == "alexnet"
        config = cls(
            settings.positive("image_size", int),
            settings.positive("num_channels", int),
            classes,
            settings.choice("variant", ALEXNETS) if convolves else (),
            settings.positive("num_hidden_layers", int, most=MAX_LAYERS),
            settings.positive("hidden_size", int),
        )
        if config.last_side < 1:
            raise settings.error(f"images of {config.size} pixels are too small for this AlexNet")
        return config

    @property
    def last_side(self) -> int:
        side = self.size
        for stage in self.stages:
            side = (side + 2 * stage.padding - stage.window) // stage.stride + 1
            side = (side - stage.pool) // 2 + 1 if stage.pool else side
        return side


class AlexNet(Classifier):
    def __init__(self, config: AlexNetConfig, init: Init) -> None:
        self.config = config
        self.channels = config.channels
        depths = config.channels, *(stage.outputs for stage in config.stages)
        self.convs = nnx.List(
            Conv(inputs, stage.outputs, stage.window, init, stage.stride, stage.padding)
            for inputs, stage in zip(depths, config.stages, strict=False)
        )
        widths = config.last_side**2 * depths[-1], *[config.width] * (config.layers - 1)
        self.hidden = nnx.List(Linear(inputs, config.width, init, bias=True) for inputs in widths)
        self.fc = Linear(config.width, config.classes, init, bias=True)

    def _features(self, x: jax.Array, dropout: Dropout | None) -> jax.Array:
        if x.shape[1:3] != (size := self.config.size, size):
            raise ValueError(f"this model takes images of {size}×{size}, not {x.shape[1:3]}")
        for conv, stage in zip(self.convs, self.config.stages, strict=True):
            x = pk.max_pool(conv(x), stage.pool, 2) if stage.pool else conv(x)
        x = x.reshape(len(x), self.hidden[0].inputs)
        for index, layer in enumerate(self.hidden):
            x = (dropout or NO_DROPOUT).at(index)(layer(x, "relu"))
        return x
