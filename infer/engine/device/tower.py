"""Holds the vision tower and its table on the device, and runs what `picture_table` plans."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infer.engine.device.packing import FollowUp
from infer.engine.device.picture_table import StepPictures, TowerSizes
from infer.engine.device.placement import Placement
from models.text.pictures import PictureTokens
from models.towers.read import Vision
from models.towers.tower import Patches


class TowerRunner:
    """Runs the vision tower, whole on each device. It allocates its table at the first picture."""

    def __init__(self, vision: Vision, width: int, placement: Placement) -> None:
        self._placement = placement
        self._config = config = vision.design.config
        self._weights, self._structure = jax.tree.flatten(
            jax.block_until_ready(jax.device_put(vision.tower, placement.whole))
        )
        self._row = 1 + len(config.taps), width
        self._dtype = vision.tower.patches.matrix.dtype
        is_cpu = placement.first_device.platform == "cpu"
        self.sizes = TowerSizes.of(vision.design.rules, config.merge, is_cpu)
        self.forget()

    def forget(self) -> None:
        self._table: jax.Array | None = None
        self._gathered: dict[int, jax.Array] = {}  # By the size of a step.

    def close(self) -> None:
        self._weights = []

    def working_bytes(self, steps: tuple[int, ...]) -> int:
        """Returns a bound on its table, the steps' arrays, and its largest call's temporaries."""
        stack = self._config.stack
        rows = self.sizes.capacity + sum(steps) + 2 * self.sizes.calls[-1]
        patches = self.sizes.calls[-1] * self._config.merge**2
        floats = stack.layers[0].mlp.floats_per_token(stack.width) + 8 * stack.width
        values = rows * self._row[0] * self._row[1] + patches * floats
        return values * self._dtype.itemsize

    def programs(self, steps: tuple[int, ...]) -> list[FollowUp]:
        calls = [FollowUp("the tower", tokens) for tokens in self.sizes.calls]
        return calls + [FollowUp("gathering pictures", tokens) for tokens in steps]

    def call(
        self, program: FollowUp
    ) -> tuple[Callable[..., Any], tuple[Any, ...], tuple[int, ...]]:
        """Returns a program's function, its operands' types, and which of those it overwrites."""
        table = self._embeddings(self.sizes.capacity)
        rows = self._types(np.zeros(program.rows, np.int32))
        if program.name == "gathering pictures":
            return _gathered, (self._embeddings(program.rows), table, rows), (0,)
        structure = self._structure

        def encode(table: jax.Array, weights: Any, patches: Patches, rows: jax.Array) -> jax.Array:
            return table.at[rows].set(jax.tree.unflatten(structure, weights)(patches), mode="drop")

        patches = Patches.empty(self._config, program.rows * self._config.merge**2)
        return encode, (table, self._weights, self._types(patches), rows), (0,)

    def token_types(self, tokens: int) -> PictureTokens:
        empty = self._types(self.sizes.empty_tokens(tokens))
        return dataclasses.replace(empty, embeddings=self._embeddings(tokens))

    def run(self, plan: StepPictures, launch: Callable[..., jax.Array]) -> PictureTokens:
        """Starts the programs before a step, each by `launch(program, *operands)`."""
        size = len(plan.tokens.is_picture)
        table = self._zeros(self.sizes.capacity) if self._table is None else self._table
        own = self._gathered[size] if size in self._gathered else self._zeros(size)
        for encodings, gathered_rows in plan.rounds:
            for views, rows in encodings:
                pixels = [view.pixels() for view in views]
                patches = Patches.of(self._config, pixels, len(rows) * self._config.merge**2)
                table = launch(
                    FollowUp("the tower", len(rows)), table, self._weights, patches, rows
                )
            own = launch(FollowUp("gathering pictures", size), own, table, gathered_rows)
        self._table = table
        self._gathered[size] = own
        return dataclasses.replace(plan.tokens, embeddings=own)

    def _zeros(self, rows: int) -> jax.Array:
        return jnp.zeros((rows, *self._row), self._dtype, device=self._placement.whole)

    def _embeddings(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *self._row), self._dtype, sharding=self._placement.whole)

    def _types(self, arrays: Any) -> Any:
        whole = self._placement.whole
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), arrays
        )


def _gathered(earlier: jax.Array, table: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(rows[:, None, None] >= 0, table[rows], earlier)
