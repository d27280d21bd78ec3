"""Prepares a model's weights for the engine, and checks that new ones suit its programs."""

import dataclasses
import functools
from typing import Any

import jax

import pallas_kernels as pk
from models.nn.layers import TENSOR_AXIS, Embedding
from models.nn.linear import linears
from models.text.base import LanguageModel


def with_cheap_drafts(model: LanguageModel) -> LanguageModel:
    """Returns a model whose drafting head gets its logits from an int8 copy of `lm_head`.

    Reading that table is most of a draft's cost.
    """
    table = model.head()[1]
    if table.is_quantized:
        return model
    model = jax.tree.map(lambda leaf: leaf, model)
    model.mtp.lm_head = _in_int8(table, model.mesh)
    return model


@functools.partial(jax.jit, static_argnums=1)
def _in_int8(table: Embedding, mesh: jax.sharding.Mesh | None) -> Embedding:
    def quantize(w: jax.Array) -> pk.Quantized:
        return pk.quantize(w.T, 8)

    if mesh:
        share = jax.P(TENSOR_AXIS)
        quantize = jax.shard_map(
            quantize, mesh=mesh, in_specs=share, out_specs=share, check_vma=False
        )
    table.weight.set_value(quantize(table.matrix))
    return table


def check_interchangeable(model: LanguageModel, ours: LanguageModel) -> None:
    if type(model) is not type(ours):
        raise TypeError(f"the model must be a {type(ours).__name__}, not {type(model).__name__}")
    _check_equal("config", model.config, ours.config)
    new, old = (_described(each) for each in (model, ours))
    for name in old | new:
        if new.get(name) != old.get(name):
            given, wanted = (each.get(name, "absent") for each in (new, old))
            raise ValueError(f"the model's {name} is {given}, and the engine's is {wanted}")
    if _schemes(model) != _schemes(ours):
        raise ValueError("the model is quantized or adapted otherwise than the engine's")


def _check_equal(name: str, given: Any, wanted: Any) -> None:
    """Raises an error that names the innermost field in which two configs differ."""
    if given == wanted:
        return
    if dataclasses.is_dataclass(wanted) and type(given) is type(wanted):
        for field, value in vars(wanted).items():
            _check_equal(f"{name}.{field}", getattr(given, field), value)
    elif isinstance(wanted, tuple) and isinstance(given, tuple):
        _check_equal(f"number of {name}", len(given), len(wanted))
        for index, pair in enumerate(zip(given, wanted, strict=True)):
            _check_equal(f"{name}[{index}]", *pair)
    raise ValueError(f"the model's {name} is {given}, and the engine's is {wanted}")


def _described(model: LanguageModel) -> dict[str, str]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): f"{x.dtype}{list(x.shape)}"
        for path, x in jax.tree.leaves_with_path(model)
    }


def _schemes(model: LanguageModel) -> list[Any]:
    return [(jax.tree.structure(y.matrix), y.lora_scale) for y in linears(model).values()]
