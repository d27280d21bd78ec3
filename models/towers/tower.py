"""The one vision transformer. Each family gives it a config and a connector."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from models.nn.layers import Embedding, Init, LayerNorm
from models.nn.linear import Linear
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig, LayerSpec
from models.text.layouts import BidirectionalLayout
from models.text.llama import LlamaLayer
from models.text.mixers.attention import AttentionSpec
from models.text.stack import DecoderLayer, LayerOutput, LayerStack
from models.text.state import State
from models.text.step import Step


@dataclasses.dataclass(frozen=True)
class TowerConfig:
    stack: DecoderConfig  # Its `vocabulary` is the size of the table of positions.
    patch: int  # The pixels on a patch's side.
    merge: int  # The patches on the side of the square that becomes one token.
    # How a patch reads that table: the entry at its place in a square grid, a blend of the four
    # around that place, or the sum of an entry for its column and one for its row.
    positions: Literal["nearest", "bilinear", "sum"]
    # A channel's input is `byte * gain + bias`.
    gains: tuple[float, ...]
    biases: tuple[float, ...]
    taps: tuple[int, ...] = ()  # Layers, counted from 1, whose outputs the connector also takes.


class Patches(NamedTuple):
    """Views of pictures, end to end. The patches of each token are neighbours."""

    pixels: Any  # Bytes [patches, patch * patch * 3].
    places: Any  # [patches, 2]: its row and its column.
    grids: Any  # [patches, 2]: how many of each its view has.
    views: Any  # [patches]: the number of its view, or -1 for padding.

    @classmethod
    def empty(cls, config: TowerConfig, count: int) -> "Patches":
        pixels = np.zeros((count, 3 * config.patch**2), np.uint8)
        places = np.zeros((count, 2), np.int32)
        return cls(pixels, places, places + 1, np.full(count, -1, np.int32))

    @classmethod
    def of(cls, config: TowerConfig, views: Sequence[np.ndarray], count: int) -> "Patches":
        """Cuts up views, each bytes `[height, width, 3]`, and pads them to `count` patches."""
        result = cls.empty(config, count)
        end = 0
        for number, view in enumerate(views):
            grid = view.shape[0] // config.patch, view.shape[1] // config.patch
            own = slice(end, end := end + grid[0] * grid[1])
            result.pixels[own] = _by_token(view, config.merge, config.patch)
            result.places[own] = _by_token(np.indices(grid).transpose(1, 2, 0), config.merge, 1)
            result.grids[own] = grid
            result.views[own] = number
        return result


def _by_token(image: np.ndarray, merge: int, patch: int) -> np.ndarray:
    rows, columns = (side // (merge * patch) for side in image.shape[:2])
    parts = image.reshape(rows, merge, patch, columns, merge, patch, -1)
    return parts.transpose(0, 3, 1, 4, 2, 5, 6).reshape(rows * columns * merge**2, -1)


class Connector(nnx.Module):
    """Maps the tower's outputs to the language model's width."""

    def __call__(self, x: jax.Array, taps: list[jax.Array]) -> list[jax.Array]:
        """Returns the embeddings, and then what to add after each of the model's first layers.

        Each operand is `[tokens, merge * merge, width]`.
        """
        raise NotImplementedError


class VisionLayer(DecoderLayer):
    """Attention and an MLP with no gate, each after a LayerNorm."""

    def __init__(self, spec: LayerSpec, config: DecoderConfig, init: Init) -> None:
        assert isinstance(spec.mixer, AttentionSpec) and isinstance(spec.mlp, MLPSpec)
        width = config.width
        self.attention = spec.mixer
        self.activation = spec.mlp.activation
        self.attention_norm = LayerNorm(width, config.eps, init)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(width, width, init, bias=True) for _ in "qkvo"
        )
        self.mlp_norm = LayerNorm(width, config.eps, init)
        self.up_proj = Linear(width, spec.mlp.width, init, bias=True)
        self.down_proj = Linear(spec.mlp.width, width, init, bias=True)

    def __call__(self, x: jax.Array, step: Step, state: State) -> LayerOutput:
        spec = self.attention
        layers = self.q_proj, self.k_proj, self.v_proj
        q, k, v = pk.qkv_projection(
            self.attention_norm(x),
            [layer.matrix for layer in layers],
            spec.head_dim,
            [layer.bias_or_none for layer in layers],
            step.ropes[spec.rope] if spec.rope else None,
            transpose_w=True,
        )
        heads, state = spec.attend((q, k, v), step, state)
        x = self.o_proj(heads, residual=x)
        hidden = self.up_proj(self.mlp_norm(x), self.activation)
        return LayerOutput(self.down_proj(hidden, residual=x), state)


class VisionTower(LayerStack):
    def __init__(self, config: TowerConfig, connector: Connector, init: Init) -> None:
        stack = self.config = config.stack
        self.spec = config
        is_gemmas = stack.layers[0].norms == "both"  # Gemma 4's layers are like its decoder's.
        layer = LlamaLayer if is_gemmas else VisionLayer
        self.patches = Linear(3 * config.patch**2, stack.width, init, bias=not is_gemmas)
        self.positions = Embedding(stack.vocabulary, stack.width, init)
        self.layers = nnx.List(layer(spec, stack, init) for spec in stack.layers)
        self.connector = connector

    def __call__(self, patches: Patches) -> jax.Array:
        """Returns `[tokens, 1 + taps, width]`. See `Connector`."""
        spec = self.spec
        gains, biases = (
            np.tile(np.float32(x), (1, spec.patch**2)) for x in (spec.gains, spec.biases)
        )
        pixels = patches.pixels.astype(jnp.float32) * gains + biases
        x = self.patches(pixels.astype(self.patches.matrix.dtype), residual=self._placed(patches))
        ropes = collections.OrderedDict(
            (rope, pk.rope_tables(patches.places, [rope.size // 2] * 2, rope.theta))
            for rope in self.config.ropes
        )
        step = Step(patches.places, BidirectionalLayout(patches.views[None]), ropes)
        result = self.forward(x[None], step, taps=spec.taps)
        shape = -1, spec.merge**2, self.config.width
        taps = [each.reshape(shape) for each in result.taps]
        return jnp.stack(self.connector(result.hidden.reshape(shape), taps), axis=1)

    def decoder_layers(self) -> Sequence[DecoderLayer]:
        return self.layers

    def _placed(self, patches: Patches) -> jax.Array:
        """Returns the embedding of each patch's position."""
        table = self.positions.matrix
        if self.spec.positions == "sum":
            return table[patches.places[:, 1]] + table[len(table) // 2 + patches.places[:, 0]]
        side = int(len(table) ** 0.5)
        square = table.reshape(side, side, -1)
        if self.spec.positions == "nearest":
            return square[*(patches.places * side // patches.grids).T]
        # The corners of the view lie on those of the table.
        gaps = jnp.maximum(patches.grids - 1, 1)
        before, remainders = jnp.divmod(patches.places * (side - 1), gaps)
        shares = remainders.astype(jnp.float32) / gaps.astype(jnp.float32)
        total = jnp.zeros((len(before), table.shape[1]))
        for corner in np.array([[[0, 0]], [[0, 1]], [[1, 0]], [[1, 1]]], np.int32):
            weight = jnp.where(corner > 0, shares, 1 - shares).prod(axis=1, keepdims=True)
            total += weight * square[*jnp.minimum(before + corner, side - 1).T].astype(jnp.float32)
        return total.astype(table.dtype)
