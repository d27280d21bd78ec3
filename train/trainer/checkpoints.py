"""Saves and restores the state of training with Orbax, which commits each save atomically."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from train.trainer.step import State

FORMAT_VERSION = 1


@dataclasses.dataclass
class Progress:
    step: int = 0
    best_loss: float = math.inf  # In validation.


class Checkpoints:
    """Only the newest is kept. The one before it goes once it is complete."""

    def __init__(self, folder: Path, identity: Mapping[str, Any]) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
        self._folder, self._identity = folder, dict(identity)

    def save(self, state: State, progress: Progress) -> None:
        facts = {"version": FORMAT_VERSION, "identity": self._identity, **vars(progress)}
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)), progress=ocp.args.JsonSave(facts)
        )
        self._manager.save(progress.step, args=items)
        self._manager.wait_until_finished()

    def restore(self, first: State) -> tuple[State, Progress]:
        """Gives up `first` for the newest state, laid out in the same way, if there is one."""
        if (step := self._manager.latest_step()) is None:
            return first, Progress()
        facts = self._read(step, progress=ocp.args.JsonRestore())
        if (version := facts.get("version")) != FORMAT_VERSION:
            raise ValueError(
                f"{self._folder} has format {version}, but this release reads {FORMAT_VERSION}"
            )
        for name, saved in facts["identity"].items():
            if (now := self._identity.get(name)) != saved:
                raise ValueError(
                    f"cannot resume: the run's {name} was {saved!r}, and is now {now!r}"
                )
        types = jax.tree.map(ocp.utils.to_shape_dtype_struct, _by_name(first))
        jax.tree.map(lambda array: array.delete(), first)  # Two states might not fit.
        arrays = self._read(step, state=ocp.args.StandardRestore(types))
        state = jax.tree.unflatten(
            jax.tree.structure(first), [arrays[name] for name in _by_name(first)]
        )
        return state, Progress(facts["step"], facts["best_loss"])

    def _read(self, step: int, **item: Any) -> Any:
        try:
            [value] = self._manager.restore(step, args=ocp.args.Composite(**item)).values()
        except Exception as error:  # Orbax raises nothing more specific.
            cause = str(error.__cause__ or error).partition("\n")[0][:300]
            raise ValueError(
                f"the checkpoint {self._folder / str(step)} is damaged: {cause}"
            ) from None
        return value


def _by_name(state: State) -> dict[str, jax.Array]:
    """With names such as `weights:wte.weight`."""

    def name(path: tuple[Any, ...]) -> str:
        return ":".join(jax.tree_util.keystr((key,), simple=True) for key in path)

    return {name(path): array for path, array in jax.tree.leaves_with_path(state)}
