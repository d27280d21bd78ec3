"""ResNet, as transformers and timm define it."""

import dataclasses
import itertools
import re

import jax
from flax import nnx

import pallas_kernels as pk
from models.files.json_config import Settings
from models.nn.dropout import NO_DROPOUT, Dropout
from models.nn.layers import MAX_LAYERS, Init
from models.nn.linear import Linear
from models.vision.layers import Classifier, Conv


def _standard(layer_type: str, *depths: int) -> dict[str, object]:
    widths = [(256 if layer_type == "bottleneck" else 64) << stage for stage in range(4)]
    return {"layer_type": layer_type, "depths": list(depths), "hidden_sizes": widths}


# What transformers' config.json would hold, by timm's names.
RESNETS = {
    "resnet18": _standard("basic", 2, 2, 2, 2),
    "resnet34": _standard("basic", 3, 4, 6, 3),
    "resnet50": _standard("bottleneck", 3, 4, 6, 3),
    "resnet101": _standard("bottleneck", 3, 4, 23, 3),
    "resnet152": _standard("bottleneck", 3, 8, 36, 3),
}


@dataclasses.dataclass(frozen=True)
class ResNetConfig:
    channels: int
    classes: int
    stem: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    bottleneck: bool
    first_stage_strides: bool
    # Whether a bottleneck's first convolution strides, as in the paper. Later models stride its
    # 3×3.
    first_conv_strides: bool

    @classmethod
    def parse(cls, settings: Settings, classes: int) -> "ResNetConfig":
        settings.choice("hidden_act", {"relu": None}, "relu")
        widths, depths = (tuple(settings.get(key, list)) for key in ("hidden_sizes", "depths"))
        whole = all(type(n) is int and n > 0 for n in widths + depths)
        if not whole or len(widths) != len(depths) or not 0 < sum(depths) <= MAX_LAYERS:
            raise settings.error(
                "hidden_sizes and depths must be equally many positive integers, with at most "
                f"{MAX_LAYERS} blocks in all"
            )
        return cls(
            settings.positive("num_channels", int, 3),
            classes,
            settings.positive("embedding_size", int, 64),
            widths,
            depths,
            settings.choice("layer_type", {"basic": False, "bottleneck": True}, "bottleneck"),
            settings.get("downsample_in_first_stage", bool, False),
            settings.get("downsample_in_bottleneck", bool, False),
        )


class Block(nnx.Module):
    def __init__(
        self, config: ResNetConfig, inputs: int, outputs: int, stride: int, init: Init
    ) -> None:
        def conv(inputs: int, outputs: int, window: int, stride: int = 1) -> Conv:
            return Conv(inputs, outputs, window, init, stride, normalized=True)

        if config.bottleneck:
            inner = max(outputs // 4, 1)
            first, second = (stride, 1) if config.first_conv_strides else (1, stride)
            convs = [
                conv(inputs, inner, 1, first),
                conv(inner, inner, 3, second),
                conv(inner, outputs, 1),
            ]
        else:
            convs = [conv(inputs, outputs, 3, stride), conv(outputs, outputs, 3)]
        self.convs = nnx.List(convs)
        reshapes = inputs != outputs or stride > 1
        self.shortcut = conv(inputs, outputs, 1, stride) if reshapes else None

    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        residual = x if self.shortcut is None else self.shortcut(x, relu=False, training=training)
        *others, last = self.convs
        for conv in others:
            x = conv(x, training=training)
        return last(x, residual=residual, training=training)


class ResNet(Classifier):
    def __init__(self, config: ResNetConfig, init: Init) -> None:
        self.channels = config.channels
        self.stem = Conv(config.channels, config.stem, 7, init, stride=2, normalized=True)
        self.stages: nnx.List[nnx.List[Block]] = nnx.List()
        sizes = itertools.pairwise((config.stem, *config.widths))
        for index, ((inputs, width), depth) in enumerate(zip(sizes, config.depths, strict=True)):
            first = Block(
                config, inputs, width, 2 if index or config.first_stage_strides else 1, init
            )
            others = (Block(config, width, width, 1, init) for _ in range(depth - 1))
            self.stages.append(nnx.List([first, *others]))
        self.fc = Linear(config.widths[-1], config.classes, init, bias=True)

    def _features(self, x: jax.Array, dropout: Dropout | None) -> jax.Array:
        training = dropout is not None
        x = pk.max_pool(self.stem(x, training=training), 3, 2, padding=1)
        for block in itertools.chain.from_iterable(self.stages):
            x = block(x, training)
        return (dropout or NO_DROPOUT)(pk.avg_pool(x, x.shape[1:3])[:, 0, 0])


def stored_name(name: str, timm: bool) -> str:
    """Returns a tensor's name in a checkpoint of timm's, or else of transformers'."""
    if name.startswith("fc."):
        return name if timm else name.replace("fc", "classifier.1")
    owner, _, tensor = name.rpartition(".")
    normalizes = owner.endswith(".norm")
    numbers = [int(n) for n in re.findall(r"\d+", owner)]
    if not timm:
        block = "encoder.stages.{}.layers.{}"
        places = {0: "embedder.embedder", 2: f"{block}.shortcut", 3: block + ".layer.{}"}
        kind = "normalization" if normalizes else "convolution"
        return f"resnet.{places[len(numbers)].format(*numbers)}.{kind}.{tensor}"
    kind = "bn" if normalizes else "conv"
    if not numbers:
        return f"{kind}1.{tensor}"
    stage, index, *conv = numbers
    part = f"{kind}{conv[0] + 1}" if conv else f"downsample.{int(normalizes)}"
    return f"layer{stage + 1}.{index}.{part}.{tensor}"
