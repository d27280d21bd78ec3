"""Fills a module that has no quantized form from its stored tensors."""

from collections.abc import Callable, Mapping
from pathlib import Path

import jax
from flax import nnx
from jax.typing import DTypeLike

from models.checkpoint.read import named_parameters
from models.files.tensors import Expected, StoredTensor, check_tensors
from models.nn.layers import Init


def filled[M: nnx.Module](
    build: Callable[[Init], M], folder: Path, stored: Mapping[str, StoredTensor], dtype: DTypeLike
) -> M:
    """Builds a module, and reads its weights. The keys of `stored` are their names in it."""
    module = nnx.eval_shape(lambda: build(Init(dtype, nnx.Rngs(0))))
    parameters = named_parameters(module)
    expected = {name: Expected(each.shape) for name, each in parameters.items()}
    check_tensors(folder, "config.json", stored, expected)
    for name, each in parameters.items():
        each.set_value(jax.device_put(stored[name].read().astype(each.dtype, copy=False)))
    return module
