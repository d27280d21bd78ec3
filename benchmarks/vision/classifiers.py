"""Whole image classifiers, beside the same models through XLA and so cuDNN, at a batch of 256."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from benchmarks.harness.result import Result
from configs.parse import parse
from models.files.json_config import Settings
from models.vision.checkpoint import build, for_inference
from models.vision.layers import Classifier, HeInit
from pallas_kernels.testing import check_parity
from train.cnn import Command
from train.trainer.step import Trainer
from train.vision.dataset import ImageSet
from train.vision.files import Split
from train.vision.task import Model, classification_task

_BATCH = 256
_ROUNDS = 5
_CALLS = 20


def cases() -> dict[str, Callable[[], Result]]:
    runs: dict[str, Callable[[str], Result]] = {
        "cnn AlexNet training, 224×224": functools.partial(_training, 224, 1000, 4096),
        "cnn AlexNet training, 32×32": functools.partial(_training, 32, 10, 1024),
        "cnn ResNet-50 inference, 224×224": _inference,
    }
    return {name: functools.partial(run, name) for name, run in runs.items()}


def _training(size: int, classes: int, width: int, name: str) -> Result:
    """Times the trainer's own step, with augmentation and AdamW, on a batch on the device."""
    command = parse(Command, "cnn", ["--config", "cifar10_alexnet", f"--model.width={width}"])
    _checked(command.model, size, classes)
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(_BATCH, size, size, 3), dtype=np.uint8)
    split = Split(pixels, random.integers(classes, size=_BATCH, dtype=np.int32))
    images = ImageSet(split, split, list(map(str, range(classes))))
    trainer = Trainer(command, classification_task(command, command.model, images, command.augment))
    state = trainer.packed(trainer.first_state())
    batch = trainer.batch(0)

    def step() -> jax.Array:
        nonlocal state
        state, metrics = trainer.update(state, batch, 0)
        return metrics["loss"]

    return _compare(name, step)


def _inference(name: str) -> Result:
    model, images = _checked(Model("resnet50"), 224, 1000)
    weights, structure = jax.tree.flatten(model)
    call = jax.jit(lambda weights, images: jax.tree.unflatten(structure, weights)(images))
    return _compare(name, lambda: call(weights, images))


def _checked(settings: Model, size: int, classes: int) -> tuple[Classifier, jax.Array]:
    """Returns a random model as loading leaves it, and images on which it has parity."""
    config = Settings(settings.config(size, 3, [""] * classes), "model")
    model = for_inference(build(config, HeInit(jnp.float32, nnx.Rngs(0))), jnp.bfloat16)
    images = jax.random.normal(jax.random.key(0), (_BATCH, size, size, 3), jnp.bfloat16)
    check_parity(Classifier.__call__, model, images)
    return model, images


def _compare(name: str, call: Callable[[], Any]) -> Result:
    """Times both paths by the wall clock, in turns. The first round compiles, and is dropped."""

    def rate(implementation: pk.Implementation) -> float:
        with pk.use_implementation(implementation):
            start = time.perf_counter()
            jax.block_until_ready([call() for _ in range(_CALLS)])
            return _BATCH * _CALLS / (time.perf_counter() - start)

    rounds = [(rate("pallas"), rate("xla")) for _ in range(1 + _ROUNDS)]
    ours, peer = map(statistics.median, zip(*rounds[1:], strict=True))
    detail = f"{_BATCH / ours * 1000:.2f} ms a batch"
    return Result(name, "images/s", ours, {"XLA": peer}, ours / peer, detail)
