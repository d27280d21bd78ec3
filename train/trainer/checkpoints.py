"""Saves and restores the state of training with Orbax, which commits each save atomically."""

import contextlib
import dataclasses
import logging
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from models.files.json_config import Settings
from train.trainer.step import State

FORMAT_VERSION = 2


@dataclasses.dataclass
class Progress:
    step: int = 0
    best_loss: float = math.inf  # The lowest validation loss.
    model_step: int = 0  # The step whose weights the model folder has.
    model_loss: float | None = None  # Their validation loss, if they had one.
    # The metrics of the validation before the first step, and of that of the model folder.
    initial: dict[str, float] = dataclasses.field(default_factory=dict)
    model_metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class Checkpoints:
    """A run's checkpoints. Only the newest is kept: the one before goes once it is complete."""

    def __init__(self, folder: Path, identity: Mapping[str, Any]) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
        self._folder = folder
        self._identity = dict(identity)

    def save(self, state: State, progress: Progress) -> None:
        facts = {"version": FORMAT_VERSION, "identity": self._identity, **vars(progress)}
        facts["checksum"] = int(checksum(state))
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)), progress=ocp.args.JsonSave(facts)
        )
        with one_error(f"cannot save step {progress.step} in {self._folder}"):
            self._manager.save(progress.step, args=items)
            self._manager.wait_until_finished()

    def restore(self, first: State) -> tuple[State, Progress]:
        """Gives up `first` for the newest state, laid out in the same way, if there is one."""
        if (step := self._manager.latest_step()) is None:
            return first, Progress()
        damaged = f"the checkpoint {self._folder / str(step)} is damaged"

        def read(**item: Any) -> Any:
            with one_error(damaged):
                [value] = self._manager.restore(step, args=ocp.args.Composite(**item)).values()
            return value

        facts = Settings(read(progress=ocp.args.JsonRestore()), damaged)
        if (version := facts.get("version", int)) != FORMAT_VERSION:
            raise ValueError(
                f"{self._folder} has format {version}, but this release reads {FORMAT_VERSION}"
            )
        for name, saved in facts.get("identity", dict).items():
            if (now := self._identity.get(name)) != saved:
                raise ValueError(
                    f"cannot resume: the run's {name} was {saved!r}, and is now {now!r}"
                )
        types = jax.tree.map(ocp.utils.to_shape_dtype_struct, _by_name(first))
        jax.tree.map(lambda array: array.delete(), first)  # Two states might not fit.
        arrays = read(state=ocp.args.StandardRestore(types))
        state = jax.tree.unflatten(
            jax.tree.structure(first), [arrays[name] for name in _by_name(first)]
        )
        if facts.get("checksum", int) != int(checksum(state)):
            raise facts.error("its arrays do not match their checksum")
        exported = facts.get("model_step", int), facts.values.get("model_loss")
        metrics = (facts.get(key, dict, {}) for key in ("initial", "model_metrics"))
        return state, Progress(step, facts.get("best_loss", float), *exported, *metrics)


@jax.jit
def checksum(state: Any) -> jax.Array:
    """Returns the sum of all 32-bit words, which does not depend on how the devices share them."""
    return jnp.stack([array.view(jnp.uint32).sum() for array in jax.tree.leaves(state)]).sum()


@contextlib.contextmanager
def one_error(what: str) -> Iterator[None]:
    """Turns any failure of Orbax into one OSError, and silences its tracebacks.

    It raises no specific exception, and logs each write that fails.

    Some of those come later, from other threads, so after a failure they stay silenced.
    """
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    hook = sys.unraisablehook
    sys.unraisablehook = lambda _: None
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    except Exception as error:
        # These are the writes that Orbax abandons.
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")
        cause = str(error.__cause__ or error).partition("\n")[0].partition(" [os_error")[0]
        raise OSError(f"{what}: {cause.rpartition('": ')[2][:300]}") from None
    sys.unraisablehook = hook
    for logger in loggers:
        logger.disabled = False


def _by_name(state: State) -> dict[str, jax.Array]:
    """Returns the state's arrays by names such as `weights:wte.weight`."""

    def name(path: tuple[Any, ...]) -> str:
        return ":".join(jax.tree_util.keystr((key,), simple=True) for key in path)

    return {name(path): array for path, array in jax.tree.leaves_with_path(state)}
