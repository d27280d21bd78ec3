"""BERT, and the encoders that differ from it only in how they tell positions."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from models.nn.layers import Embedding, Init, LayerNorm
from models.nn.linear import Linear
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig, LayerSpec
from models.text.layouts import BidirectionalLayout, segment_positions
from models.text.mixers.attention import AttentionSpec
from models.text.stack import DecoderLayer, LayerOutput, LayerStack
from models.text.state import State
from models.text.step import Step

DISTANCE_BUCKETS = 32
_FARTHEST = 128  # Greater distances share a bucket.


@dataclasses.dataclass(frozen=True)
class BertConfig:
    stack: DecoderConfig
    token_types: int  # The rows of the table of token types. MPNet has none.
    # RoBERTa and MPNet count positions from the id after this one, and skip tokens that have it.
    padding_id: int | None = None
    has_distance_bias: bool = False  # MPNet adds a learned bias to the scores of attention.

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1


class BertLayer(DecoderLayer):
    """Attention and an MLP with no gate, each with a LayerNorm after its residual sum."""

    def __init__(self, spec: LayerSpec, config: DecoderConfig, init: Init) -> None:
        assert isinstance(spec.mixer, AttentionSpec) and isinstance(spec.mlp, MLPSpec)
        width = config.width
        self.attention = spec.mixer
        self.activation = spec.mlp.activation
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(width, width, init, bias=True) for _ in "qkvo"
        )
        self.attention_norm = LayerNorm(width, config.eps, init)
        self.up_proj = Linear(width, spec.mlp.width, init, bias=True)
        self.down_proj = Linear(spec.mlp.width, width, init, bias=True)
        self.mlp_norm = LayerNorm(width, config.eps, init)

    def __call__(self, x: jax.Array, step: Step, state: State) -> LayerOutput:
        layers = self.q_proj, self.k_proj, self.v_proj
        weights = [layer.matrix for layer in layers]
        biases = [layer.bias_or_none for layer in layers]
        q, k, v = pk.qkv_projection(x, weights, self.attention.head_dim, biases, transpose_w=True)
        heads, state = self.attention.attend((q, k, v), step, state)
        x = self.attention_norm(self.o_proj(heads, residual=x))
        hidden = self.up_proj(x, self.activation)
        return LayerOutput(self.mlp_norm(self.down_proj(hidden, residual=x)), state)


class Bert(LayerStack):
    def __init__(self, config: BertConfig, init: Init) -> None:
        stack = self.config = config.stack
        width = stack.width
        self.padding_id = config.padding_id
        self.words = Embedding(stack.vocabulary, width, init)
        self.positions = Embedding(config.first_position + stack.context, width, init)
        self.types = Embedding(config.token_types, width, init) if config.token_types else None
        self.embedding_norm = LayerNorm(width, stack.eps, init)
        self.layers = nnx.List(BertLayer(spec, stack, init) for spec in stack.layers)
        heads = self.layers[0].attention.heads
        has_bias = config.has_distance_bias
        self.distances = Embedding(DISTANCE_BUCKETS, heads, init) if has_bias else None

    def __call__(self, tokens: jax.Array, types: jax.Array, segment_ids: jax.Array) -> jax.Array:
        """Returns `[batch, seq, width]`. Each run of equal `segment_ids` is a text of its own."""
        positions, _ = segment_positions(segment_ids)
        x = self.words(tokens) + self.positions(self._table_rows(tokens, positions))
        if self.types:
            x += self.types(types)
        bias = None
        if self.distances:  # One bias serves every text, wherever it lies in its row.
            bias = self.distances(jnp.asarray(_buckets(tokens.shape[1]))).transpose(2, 0, 1)
        step = self.make_step(positions, BidirectionalLayout(segment_ids, bias))
        return self.forward(self.embedding_norm(x), step).hidden

    def decoder_layers(self) -> Sequence[DecoderLayer]:
        return self.layers

    def _table_rows(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        """Returns each token's row in the table of positions."""
        rows = positions
        if self.padding_id is not None:
            counts = (tokens != self.padding_id).astype(jnp.int32)
            before = jnp.cumsum(counts, axis=1) - counts
            starts = jnp.arange(tokens.shape[1])[None] - positions
            own = before - jnp.take_along_axis(before, starts, axis=1)
            rows = self.padding_id + counts * (own + 1)
        return jnp.minimum(rows, self.positions.outputs - 1)  # A row's padding may be longer.


def _buckets(length: int) -> np.ndarray:
    """Returns the bucket `[queries, keys]` of each distance, as in T5.

    Keys after the query take the upper half. In each half, near distances have a bucket each, and
    the others share buckets that widen logarithmically.
    """
    half = DISTANCE_BUCKETS // 2
    exact = half // 2
    ahead = np.arange(length) - np.arange(length)[:, None]
    distance = abs(ahead)
    growth = np.log2(np.maximum(distance, exact) / exact) / math.log2(_FARTHEST / exact)
    shared = np.minimum(exact + (growth * exact).astype(int), half - 1)
    return (half * (ahead > 0) + np.where(distance < exact, distance, shared)).astype(np.int32)
