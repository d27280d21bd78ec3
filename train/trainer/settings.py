"""The settings that every training command has."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any


def check_range(settings: Any, prefix: str, least: float, below: float, *names: str) -> None:
    """Checks that each named field is None, or at least `least` and below `below`."""
    for name in names:
        if (value := getattr(settings, name)) is not None and not least <= value < below:
            upper = f" and below {below}" if below < math.inf else ""
            raise ValueError(f"{prefix}{name} must be at least {least}{upper}, not {value}")


def changed(settings: Any, prefix: str, *names: str) -> list[str]:
    """Returns the flags of those named fields that are not at their defaults."""
    return [prefix + x for x in names if getattr(settings, x) != getattr(type(settings), x)]


def check_choice(name: str, value: str, options: Collection[str]) -> None:
    if value.lower() not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, not {value!r}")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The optimizer and its schedule.

    Args:
      name: adamw, sgd or muon. Muon takes the hidden matrices, and AdamW with Nesterov's momentum
        the other weights.
      learning_rate: The peak, reached after the warm-up. Fine-tuning has a lower default.
      min_learning_rate: Where the cosine decay ends; by default a tenth of the peak.
      warmup_steps: Steps over which the rate rises linearly.
      decay_steps: The step at which the decay ends; by default the last.
      weight_decay: Applies to matrices only.
      beta1: AdamW's first decay rate, and SGD's momentum.
      beta2: AdamW's second decay rate.
      clip: The largest global norm of the gradient; 0 is off.
    """

    name: str = "adamw"
    learning_rate: float = 3e-3
    min_learning_rate: float | None = None
    warmup_steps: int = 100
    decay_steps: int | None = None
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.99
    clip: float = 1.0

    def check(self) -> None:
        check_choice("optimizer.name", self.name, ("adamw", "sgd", "muon"))
        amounts = "learning_rate", "min_learning_rate", "weight_decay", "clip"
        check_range(self, "optimizer.", 0, math.inf, *amounts)
        check_range(self, "optimizer.", 0, 2**31, "warmup_steps", "decay_steps")
        check_range(self, "optimizer.", 0, 1, "beta1", "beta2")
        if (self.min_learning_rate or 0) > self.learning_rate:
            raise ValueError("optimizer.min_learning_rate must not exceed optimizer.learning_rate")


@dataclasses.dataclass(frozen=True)
class Hosts:
    """For a run of several processes, which all see `out_dir`.

    Args:
      coordinator: HOST:PORT of process 0, or auto under Slurm or Open MPI.
      count: How many processes there are.
      index: Which of them this is, from 0.
    """

    coordinator: str = ""
    count: int | None = None
    index: int | None = None

    def check(self) -> None:
        check_range(self, "hosts.", 1, 2**31, "count")
        check_range(self, "hosts.", 0, self.count or 2**31, "index")
        if not self.coordinator and (self.count or 1) > 1:
            raise ValueError("hosts.count needs hosts.coordinator")


@dataclasses.dataclass(frozen=True)
class Run:
    """A training run.

    Args:
      out_dir: The folder for metrics, checkpoints and the model.
      resume: Continue the run in out_dir. Its own settings are then the defaults.
      overwrite: Replace the run in out_dir.
      steps: Updates of the weights.
      epochs: Passes over the training data. It sets the steps, unless the flag --steps is given.
      batch_size: Examples in each update, over all devices and slices.
      accumulation: Slices in which a batch is computed, to save memory.
      remat: Recompute each layer but its attention in the backward pass, to save memory.
      fsdp: Split the weights and the optimizer's state over the devices.
      seed: For the first weights, the order of the data, and dropout.
      validate_every: Steps between validations; there is also one at the end.
      validation_batches: Batches in each validation, always the same ones.
      save_every: Steps between checkpoints; there is also one at the end.
      keep: Which weights the model folder gets: last, or best in validation.
      dtype: Of the computation, bfloat16 or float32; auto suits the device.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
      peak_tflops: One device's dense 16-bit peak, for MFU. Known for the A100, H100 and H200.
      curves: tensorboard or wandb, to send the metrics there too.
      optimizer: The optimizer and its schedule.
      hosts: For a run of several processes.
    """

    out_dir: str = "runs/default"
    resume: bool = False
    overwrite: bool = False
    steps: int = 1000
    epochs: float | None = None
    batch_size: int = 16
    accumulation: int = 1
    remat: bool = False
    fsdp: bool = False
    seed: int = 0
    validate_every: int = 250
    validation_batches: int = 20
    save_every: int = 500
    keep: str = "last"
    dtype: str = "auto"
    implementation: str = "auto"
    peak_tflops: float | None = None
    optimizer: Optimizer = Optimizer()
    hosts: Hosts = Hosts()
    curves: str = ""

    def unused(self) -> list[str]:
        """Returns the settings that were changed, but have no effect beside the others."""
        is_sgd = self.optimizer.name.lower() == "sgd"
        return changed(self.optimizer, "optimizer.", "beta2") if is_sgd else []

    def fitting_defaults(self) -> dict[str, Any]:
        """Returns the defaults that suit these settings better than the fields' own."""
        return {}

    def check(self) -> None:
        counts = "steps", "batch_size", "accumulation", "validation_batches"
        check_range(self, "", 1, 2**31, *counts, "validate_every", "save_every")
        check_range(self, "", 0, 2**31, "seed")
        check_range(self, "", 1e-9, 2**31, "epochs")
        check_range(self, "", 0.001, math.inf, "peak_tflops")
        check_choice("keep", self.keep, ("last", "best"))
        check_choice("dtype", self.dtype, ("auto", "bfloat16", "float32"))
        check_choice("curves", self.curves or "wandb", ("tensorboard", "wandb"))
        if self.resume and self.overwrite:
            raise ValueError("choose one of --resume and --overwrite")
        self.optimizer.check()
        self.hosts.check()
