"""Splits a language model's heads, MLPs, experts and vocabulary over a mesh.

A split model has the sizes of one device's share, and each of its arrays is all the devices' shares
end to end. So inside a `shard_map` along the first axes it is an ordinary, narrower model, except
that the last layer of each branch, and the embedding, sum their results over the devices.
"""

import math
import numbers
import re
from typing import Any

import jax
import numpy as np
from flax import nnx

from models.nn.layers import TENSOR_AXIS, Embedding, Matrix, named
from models.nn.split import SMALLEST_GROUP, AxisRun
from models.parallel.shares import Cut, Part, end_to_end
from models.text.base import LanguageModel


def mesh_of(count: int) -> jax.sharding.Mesh | None:
    """Returns a mesh of this host's first `count` devices, or None for one."""
    devices = jax.local_devices()
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"tensor_parallel must be a positive integer, not {count!r}")
    if count > len(devices):
        found = f"{len(devices)} × {devices[0].device_kind}"
        raise ValueError(f"tensor_parallel is {count}, but this host has only {found}")
    return jax.sharding.Mesh(devices[:count], (TENSOR_AXIS,)) if count > 1 else None


def split(model: LanguageModel, mesh: jax.sharding.Mesh | None) -> LanguageModel:
    """Returns a split copy of a whole model, whose weights may be shapes alone."""
    if mesh is None:
        return model
    splitter = Splitter(jax.tree.map(lambda leaf: leaf, model), mesh)
    for only in splitter.pieces():
        splitter.place(only)
    return splitter.finish()


class Splitter:
    """Turns a whole model into a split one, a piece at a time, so that no host holds all of it."""

    def __init__(self, model: LanguageModel, mesh: jax.sharding.Mesh) -> None:
        self._model = model
        self._mesh = mesh
        self._config = model.config.share(mesh.size)  # This refuses what cannot be split.

    def pieces(self) -> list[str]:
        """Returns a pattern for each layer's parameters, and one for each other parameter."""
        names = named(self._model, nnx.Param)
        starts = (re.split(r"(?<=\d)\.", name)[0] for name in names)
        return [rf"{re.escape(start)}(\.|$)" for start in dict.fromkeys(starts)]

    def place(self, only: str) -> None:
        """Gives each device its share of these parameters. They are cut on the host."""
        sharding = jax.NamedSharding(self._mesh, jax.P(TENSOR_AXIS))
        cuts = self._cuts(only)
        for name, parameter in named(self._model, nnx.Param).items():
            if not re.match(only, name):
                continue
            whole = parameter.get_value()
            cut = cuts.get(name, Cut())
            if isinstance(jax.tree.leaves(whole)[0], jax.ShapeDtypeStruct):
                types = end_to_end.eval_shape(whole, cut, self._mesh.size)
                parameter.set_value(jax.tree.map(lambda x: x.update(sharding=sharding), types))
                continue
            shares = end_to_end(jax.device_put(whole, host()), cut, self._mesh.size)
            parameter.set_value(jax.device_put(jax.tree.map(np.asarray, shares), sharding))

    def finish(self) -> LanguageModel:
        """Gives the model the sizes of a share."""
        model = self._model
        devices = self._mesh.size
        for layer in named(model, Matrix).values():
            if layer.split:
                layer.split = layer.split.share(devices)
                layer.is_partial = layer.ends_a_branch
                setattr(layer, layer.split.axis, layer.split.size)
        for table in named(model, Embedding).values():
            if table.splits:
                table.shared_rows = table.outputs
        for _, module in nnx.iter_modules(model):
            if hasattr(module, "spec"):
                module.spec = module.spec.share(devices)
        model.config = self._config
        model.mesh = self._mesh
        return model

    def _cuts(self, only: str) -> dict[str, Cut]:
        """Maps parameters' names to their cuts. The others are copied to every device."""
        cuts = {}
        for name, table in named(self._model, Embedding).items():
            if table.splits:
                rows = Part(table.outputs, math.ceil(table.outputs / self._mesh.size))
                cuts[f"{name}.weight"] = Cut((rows,), -1 if table.is_quantized else 0)
        for name, parameter in named(self._model, nnx.Param).items():
            if runs := parameter.get_metadata().get("runs"):
                cuts[name] = Cut(tuple(map(self._part, runs)))
        for name, layer in named(self._model, Matrix).items():
            if layer.split and re.match(only, name):
                parts = tuple(map(self._part, layer.split.runs))
                cuts |= self._matmul_cuts(name, layer, parts)
        return cuts

    def _matmul_cuts(self, name: str, layer: Matrix, parts: tuple[Part, ...]) -> dict[str, Cut]:
        inputs_axis = -2
        outputs_axis = -1
        if layer.transposed and not layer.is_quantized:
            inputs_axis = -1
            outputs_axis = -2
        if not layer.ends_a_branch:
            return {
                f"{name}.weight": Cut(parts, outputs_axis),
                f"{name}.bias": Cut(parts, -1),
                f"{name}.lora_B": Cut(parts, -2),
            }
        if getattr(layer, "order", None) is not None:
            raise ValueError(
                f"tensor_parallel cannot split {name}, whose inputs are reordered (desc_act)"
            )
        if layer.is_quantized and layer.matrix.group_size and parts[0].width % SMALLEST_GROUP:
            raise ValueError(
                f"tensor_parallel {self._mesh.size} leaves {name} with {parts[0].width} inputs, "
                f"and quantized groups need a multiple of {SMALLEST_GROUP}"
            )
        return {
            f"{name}.weight": Cut(parts, inputs_axis),
            f"{name}.bias": Cut(once=True),
            f"{name}.lora_A": Cut(parts, -1),
        }

    def _part(self, run: AxisRun) -> Part:
        return Part(run.size, run.share(self._mesh.size).size, run.copies(self._mesh.size))


def host() -> Any:
    return jax.local_devices(backend="cpu")[0]
