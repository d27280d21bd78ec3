"""Sends the metrics to TensorBoard or to Weights & Biases."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from configs.command import extra
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run

type Send = Callable[[int, Mapping[str, float]], object]  # It takes a step and its values.

_INITIAL = "initial_"


@contextlib.contextmanager
def curves(run: Run, folder: RunFolder, step: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that takes each line of metrics after `step`."""
    opened = {"tensorboard": _tensorboard, "wandb": _wandb}[run.curves.lower()]
    with opened(run, folder, step) as send:

        def add(row: Mapping[str, Any]) -> None:
            values = {key: x for key, x in row.items() if x is not None and key != "step"}
            if initial := [key for key in values if key.startswith(_INITIAL)]:
                send(0, {key.removeprefix(_INITIAL): values.pop(key) for key in initial})
            send(row["step"], values)

        yield add


def library(run: Run) -> Any:
    """Imports the library that `run.curves` names, or says how to install it."""
    name = run.curves.lower()
    return extra({"tensorboard": "tensorboardX"}.get(name, name), name)


@contextlib.contextmanager
def _tensorboard(run: Run, folder: RunFolder, step: int) -> Iterator[Send]:
    # A resumed run hides what an earlier one wrote after its last checkpoint.
    with library(run).SummaryWriter(str(folder.events), purge_step=step and step + 1) as writer:
        yield lambda step, values: [writer.add_scalar(k, x, step) for k, x in values.items()]


@contextlib.contextmanager
def _wandb(run: Run, folder: RunFolder, _: int) -> Iterator[Send]:
    wandb = library(run)
    group = folder.path.absolute().name  # Each start is a run of this group.
    try:
        remote = wandb.init(dir=folder.path, group=group, config=dataclasses.asdict(run))
    except wandb.Error as error:
        raise OSError(f"cannot start Weights & Biases: {error}") from None
    with remote:
        yield lambda step, values: remote.log(values, step=step)
