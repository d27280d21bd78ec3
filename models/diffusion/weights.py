"""Where diffusers stores the parameters of the denoiser and of the autoencoder."""

import concurrent.futures
import dataclasses
import itertools
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from models.checkpoint.read import named_parameters
from models.diffusion.denoiser import Denoiser
from models.files.tensors import Expected, StoredTensor, check_tensors, list_tensors
from models.nn.linear import linears
from models.quantization.scheme import Scheme

_READERS = 4
# The pipeline gives the denoiser no guidance to embed.
_UNUSED = re.compile(r"time_guidance_embed\.guidance_embedder\.|bn\.num_batches_tracked$")
_REORDERED = re.compile(r"\.attention\.[qk](\.weight|_scale)$")

# Each stored tensor, and the parameters that lie in it side by side.
_OUTER = {
    "time_guidance_embed.timestep_embedder.linear_1": "time_in",
    "time_guidance_embed.timestep_embedder.linear_2": "time_out",
    "double_stream_modulation_txt.linear": "text_modulation",
    "double_stream_modulation_img.linear": "image_modulation",
    "single_stream_modulation.linear": "single_modulation",
    "norm_out.linear": "last_modulation",
    **{name: name for name in ("context_embedder", "x_embedder", "proj_out")},
}
_DOUBLE = {
    **{f"attn.to_{x}": f"image.attention.{x}" for x in "qkv"},
    **{f"attn.add_{x}_proj": f"text.attention.{x}" for x in "qkv"},
    **{f"attn.norm_{x}": f"image.attention.{x}_scale" for x in "qk"},
    **{f"attn.norm_added_{x}": f"text.attention.{x}_scale" for x in "qk"},
    "attn.to_out.0": "image.attention.out",
    "attn.to_add_out": "text.attention.out",
    "ff.linear_in": "image.mlp.gate image.mlp.up",
    "ff.linear_out": "image.mlp.down",
    "ff_context.linear_in": "text.mlp.gate text.mlp.up",
    "ff_context.linear_out": "text.mlp.down",
}
_SINGLE = {
    "attn.to_qkv_mlp_proj": "attention.q attention.k attention.v mlp.gate mlp.up",
    **{f"attn.norm_{x}": f"attention.{x}_scale" for x in "qk"},
    "attn.to_out": "attention.out mlp.down",
}


@dataclasses.dataclass(frozen=True)
class Weights:
    """A model of shapes alone, and its files, which have been checked against it."""

    model: nnx.Module
    stored: dict[str, StoredTensor]

    @classmethod
    def open(cls, folder: Path, model: nnx.Module) -> "Weights":
        tensors = list_tensors(folder, stem="diffusion_pytorch_model")
        stored = {each.name: each for each in tensors if not _UNUSED.match(each.name)}
        expected = {name: Expected(shape) for name, shape in stored_shapes(model).items()}
        check_tensors(folder, "config.json", stored, expected)
        return cls(model, stored)

    def read(self, scheme: Scheme | None = None) -> Any:
        """Fills the model.

        Of the denoiser's linear layers, only those of its blocks are quantized.
        """
        model = self.model
        parameters = named_parameters(model)
        layers = {
            f"{name}.weight": layer
            for name, layer in linears(model).items()
            if name.startswith(("double.", "single."))
        }
        scheme = scheme and scheme.settled(layers.values())
        device = jax.default_device.value

        def fill(source: str, names: list[str]) -> None:
            whole = self.stored[source].read()
            axis = _joined_axis(source)
            whole = whole.transpose(2, 3, 1, 0) if whole.ndim == 4 else whole
            ends = list(itertools.accumulate(parameters[name].shape[axis] for name in names))
            for name, part in zip(names, np.split(whole, ends[:-1], axis), strict=True):
                if isinstance(model, Denoiser) and _REORDERED.search(name):
                    part = _halves_from_pairs(part, model.config.sizes.head_dim)
                dtype = parameters[name].dtype
                with jax.default_device(device):  # Other threads do not see the caller's setting.
                    if scheme and name in layers:
                        scheme.apply(source, layers[name], part, dtype)
                    else:
                        parameters[name].set_value(jax.device_put(part.astype(dtype, copy=False)))

        with concurrent.futures.ThreadPoolExecutor(1 if scheme else _READERS) as pool:
            list(pool.map(fill, *zip(*_sources(model).items(), strict=True)))
        return model


def stored_shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    parameters = named_parameters(model)
    shapes = {}
    for source, names in _sources(model).items():
        shape = list(parameters[names[0]].shape)
        axis = _joined_axis(source)
        shape[axis] = sum(parameters[name].shape[axis] for name in names)
        shapes[source] = tuple(shape if len(shape) < 4 else (shape[3], shape[2], *shape[:2]))
    return shapes


def _sources(model: nnx.Module) -> dict[str, list[str]]:
    if not isinstance(model, Denoiser):
        return {name: [name] for name in named_parameters(model)}
    double = range(model.config.double_blocks)
    single = range(model.config.single_blocks)
    places = [
        ("", "", _OUTER),
        *((f"transformer_blocks.{i}.", f"double.{i}.", _DOUBLE) for i in double),
        *((f"single_transformer_blocks.{i}.", f"single.{i}.", _SINGLE) for i in single),
    ]
    return {
        f"{theirs}{source}.weight": [
            ours + name + ("" if name.endswith("_scale") else ".weight") for name in names.split()
        ]
        for theirs, ours, table in places
        for source, names in table.items()
    }


def _joined_axis(source: str) -> int:
    """Returns the axis along which a stored tensor holds several parameters.

    That is the inputs for a single-stream block's last layer, which takes the attention's and the
    MLP's results together.
    """
    return int(source.endswith("attn.to_out.weight"))


def _halves_from_pairs(x: np.ndarray, head_dim: int) -> np.ndarray:
    """Moves each head's even rows before its odd ones.

    Done to both q and k, it changes no score.
    """
    return x.reshape(-1, head_dim // 2, 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
