"""Splits a language model's heads, MLPs, experts and vocabulary over a mesh.

A split model has the sizes of one device's share, and each of its arrays is all the devices' shares
end to end. So inside a `shard_map` along the first axes it is an ordinary, narrower model, except
that the last layer of each branch, and the embedding, sum their results over the devices.
"""

import dataclasses
import math
import numbers
import re
from typing import Any

import jax
import numpy as np
from flax import nnx

from models.nn.experts import Mixture, Stack, stacks
from models.nn.layers import TENSOR_AXIS, Embedding, named
from models.nn.linear import Linear, linears
from models.parallel.shares import SMALLEST_GROUP, Cut, Part, end_to_end
from models.text.base import LanguageModel

_AFTER_ATTENTION = "o_proj", "attn.c_proj"


def mesh_of(count: int) -> jax.sharding.Mesh | None:
    """The first `count` devices of this host, or None for one."""
    devices = jax.local_devices()
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"tensor_parallel must be a positive integer, not {count!r}")
    if count > len(devices):
        found = f"{len(devices)} × {devices[0].device_kind}"
        raise ValueError(f"tensor_parallel is {count}, but this host has only {found}")
    return jax.sharding.Mesh(devices[:count], (TENSOR_AXIS,)) if count > 1 else None


def split(model: LanguageModel, mesh: jax.sharding.Mesh | None) -> LanguageModel:
    """A split copy of a whole model, which may be one of shapes alone."""
    if mesh is None:
        return model
    splitter = Splitter(jax.tree.map(lambda leaf: leaf, model), mesh)
    for only in splitter.pieces():
        splitter.place(only)
    return splitter.finish()


class Splitter:
    """Turns a whole model into a split one, a piece at a time, so that no host holds all of it."""

    def __init__(self, model: LanguageModel, mesh: jax.sharding.Mesh) -> None:
        self._model, self._mesh, config, count = model, mesh, model.config, mesh.size
        heads, kv_heads, size = config.heads, config.kv_heads, config.head_dim
        fitting = [n for n in range(1, heads + 1) if heads % n == 0]
        fitting = [n for n in fitting if kv_heads % n == 0 or n % kv_heads == 0]
        if count not in fitting:
            raise ValueError(
                f"tensor_parallel {count} cannot share out {heads} heads over {kv_heads} KV heads; "
                f"these can: {', '.join(map(str, fitting))}"
            )
        if getattr(config, "qk_norm", None) == "token":
            raise ValueError("tensor_parallel cannot split a QK-norm that covers all heads")
        self._q = Part(heads * size, heads // count * size)
        self._kv = Part(
            kv_heads * size, math.ceil(kv_heads / count) * size, math.ceil(count / kv_heads)
        )
        self._tables = [e for name, e in named(model, Embedding).items() if name != "wpe"]

    def pieces(self) -> list[str]:
        """Patterns for the starts of the parameters' names."""
        names = named(self._model, nnx.Param)
        starts = (re.split(r"(?<=\d)\.", name)[0] for name in names)
        return [rf"{re.escape(start)}(\.|$)" for start in dict.fromkeys(starts)]

    def place(self, only: str) -> None:
        """Gives each device its share of these parameters. They are cut on the host."""
        sharding, cuts = jax.NamedSharding(self._mesh, jax.P(TENSOR_AXIS)), self._cuts(only)
        for name, parameter in named(self._model, nnx.Param).items():
            if not re.match(only, name):
                continue
            whole, cut = parameter.get_value(), cuts.get(name, Cut())
            if isinstance(jax.tree.leaves(whole)[0], jax.ShapeDtypeStruct):
                types = end_to_end.eval_shape(whole, cut, self._mesh.size)
                parameter.set_value(jax.tree.map(lambda x: x.update(sharding=sharding), types))
                continue
            shares = end_to_end(jax.device_put(whole, host()), cut, self._mesh.size)
            parameter.set_value(jax.device_put(jax.tree.map(np.asarray, shares), sharding))

    def finish(self) -> LanguageModel:
        """Gives the model the sizes of a share."""
        model, config = self._model, self._model.config
        for name, layer in (linears(model) | stacks(model)).items():
            parts, of_inputs = self._parts(name, layer)
            setattr(layer, "inputs" if of_inputs else "outputs", sum(p.width for p in parts))
            if isinstance(layer, Linear):
                layer.is_partial = of_inputs
        for mixture in named(model, Mixture).values():
            mixture.is_partial = True
        for table in self._tables:
            table.shared_rows = model.vocabulary
        sizes = {
            "heads": self._q.width // config.head_dim,
            "kv_heads": self._kv.width // config.head_dim,
            "mlp_width": self._hidden(config.mlp_width).width,
        }
        share = dataclasses.replace(config, **sizes)
        for _, module in nnx.iter_modules(model):
            if getattr(module, "config", None) == config:
                module.config = share  # type: ignore[attr-defined]
        model.mesh = self._mesh
        return model

    def _hidden(self, size: int) -> Part:
        return Part(size, SMALLEST_GROUP * math.ceil(size / SMALLEST_GROUP / self._mesh.size))

    def _parts(self, name: str, layer: Linear | Stack) -> tuple[tuple[Part, ...], bool]:
        """Of the axis that is split, and whether that is the layer's inputs."""
        if name.endswith(_AFTER_ATTENTION):
            return (self._q,), True
        match name.rpartition(".")[2]:
            case "down_proj" | "c_proj" | "down":
                return (self._hidden(layer.inputs),), True
            case "q_proj":
                return (self._q,), False
            case "k_proj" | "v_proj":
                return (self._kv,), False
            case "qkv_proj" | "c_attn":
                return (self._q, self._kv, self._kv), False
            case "gate_up_proj" | "gate_up":
                return (self._hidden(layer.outputs // 2),) * 2, False
        return (self._hidden(layer.outputs),), False

    def _cuts(self, only: str) -> dict[str, Cut]:
        """By the parameters' names. The others are copied to every device."""
        model, count, cuts = self._model, self._mesh.size, dict[str, Cut]()
        words = Part(model.vocabulary, math.ceil(model.vocabulary / count))
        for name, table in named(model, Embedding).items():
            if table in self._tables:
                cuts[f"{name}.weight"] = Cut((words,), -1 if table.is_quantized else 0)
        heads = Cut((Part(model.config.heads, model.config.heads // count),))
        cuts |= {name: heads for name in named(model, nnx.Param) if name.endswith(".sinks")}
        for name, layer in (linears(model) | stacks(model)).items():
            if not re.match(only, name):
                continue
            parts, of_inputs = self._parts(name, layer)
            is_packed = layer.is_quantized
            has_groups = is_packed and layer.matrix.group_size
            if of_inputs and getattr(layer, "order", None) is not None:
                raise ValueError(
                    f"tensor_parallel cannot split {name}, whose inputs are reordered (desc_act)"
                )
            if of_inputs and has_groups and parts[0].width % SMALLEST_GROUP:
                raise ValueError(
                    f"tensor_parallel {count} leaves {name} with {parts[0].width} inputs, and "
                    f"quantized groups need a multiple of {SMALLEST_GROUP}"
                )
            inputs_last = layer.transposed and not is_packed
            cuts[f"{name}.weight"] = Cut(parts, -1 if of_inputs == inputs_last else -2)
            cuts[f"{name}.bias"] = Cut(once=True) if of_inputs else Cut(parts, -1)
            cuts[f"{name}.lora_{'A' if of_inputs else 'B'}"] = Cut(parts, -1 if of_inputs else -2)
        return cuts


def host() -> Any:
    return jax.local_devices(backend="cpu")[0]
