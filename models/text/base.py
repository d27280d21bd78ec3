"""The interface of every language model."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from models.nn.dropout import NO_DROPOUT, Dropout
from models.nn.experts import Routing
from models.nn.layers import Embedding, Norm
from models.text.cache import Cache, LayerCache, Rows, Segments
from models.text.rope import RopeConfig


@dataclasses.dataclass(frozen=True)
class Origin:
    """What `models.save` needs besides the weights. The `folders` have the tokenizer.

    All origins are equal, so that models from two folders have the same pytree structure.
    """

    config: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)  # Of config.json.
    folders: tuple[Path, ...] = dataclasses.field(default=(), compare=False, repr=False)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


class LanguageModel(nnx.Module):
    """A decoder-only transformer.

    `context`, `vocabulary`, calling it, `hidden_states`, `logits` and `loss` are public. The rest
    is for this project's engine, trainer and quantizer, and may change.
    """

    config: Any
    context: int  # The longest sequence.
    vocabulary: int
    origin: Origin | None = None
    mesh: jax.sharding.Mesh | None = None  # If it is split: see `models.parallel.split`.
    ropes: tuple[RopeConfig, ...] = ()
    stream_scale: float = 1  # The residual stream is held divided by this.
    logit_scale: float = 1
    logit_softcap: float | None = None
    cache_dtype: Any = None  # By default that of the weights.

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        """Returns float32 logits `[batch, seq, vocabulary]` for integer `tokens[batch, seq]`."""
        return self.logits(self.hidden_states(tokens))

    def hidden_states(
        self,
        tokens: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> jax.Array:
        """The last layer's output `[batch, seq, width]`, before the final norm.

        With integer `segment_ids[batch, seq]`, each run of equal ids is a sequence of its own: it
        attends to itself alone, and its positions start at 0. With `remat`, the backward pass
        stores only each layer's input, and recomputes the rest.
        """
        return self._through_layers(jnp.asarray(tokens), segment_ids, dropout, remat)[0]

    def _through_layers(
        self, tokens: jax.Array, segment_ids: ArrayLike | None, dropout: Dropout, remat: bool
    ) -> tuple[jax.Array, list[Routing]]:
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"tokens must be integers [batch, seq], not {jax.typeof(tokens)}")
        if tokens.shape[1] > self.context:
            raise ValueError(f"{tokens.shape[1]} tokens exceed the context of {self.context}")
        positions, lengths, segments = jnp.arange(tokens.shape[1]), None, None
        if segment_ids is not None:
            if (ids := jnp.asarray(segment_ids)).shape != tokens.shape:
                raise ValueError(f"segment_ids must have shape {tokens.shape}, not {ids.shape}")
            places = positions[None]
            positions, lengths = Segments(ids).positions()
            segments = Segments(places - positions)  # Runs that share an id stay apart.
        x, shared = self.embed(tokens, positions, lengths)
        x, routings = dropout.at(0)(x), []
        for i, block in enumerate(self.blocks()):
            run = functools.partial(block, cache=segments, dropout=dropout.at(1 + i))
            x, _, *routing = (jax.checkpoint(run) if remat else run)(x, *shared)
            routings += routing
        return scaled(x, self.stream_scale), routings

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Applies the final norm and the head to `hidden[..., rows, width]`, giving float32."""
        norm, head = self.head()
        logits, cap = scaled(head.logits(hidden, norm), self.logit_scale), self.logit_softcap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def loss(
        self,
        tokens: ArrayLike,
        labels: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        reduction: str = "mean",
        z_loss: float = 0.0,
        label_smoothing: float = 0.0,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> jax.Array:
        """The cross-entropy of `labels[batch, seq]`, without storing the logits.

        `labels[i, j]` is the token that should follow `tokens[i, j]`, or -100 to leave it out. The
        options are those of `hidden_states` and `pallas_kernels.linear_cross_entropy`.
        """
        terms = {"reduction": reduction, "z_loss": z_loss, "label_smoothing": label_smoothing}
        return self.loss_and_routings(tokens, labels, segment_ids, dropout, remat, **terms)[0]

    def loss_and_routings(
        self,
        tokens: ArrayLike,
        labels: ArrayLike,
        segment_ids: ArrayLike | None,
        dropout: Dropout,
        remat: bool,
        **terms: Any,
    ) -> tuple[jax.Array, list[Routing]]:
        """With how each layer of experts has shared out the tokens."""
        norm, head = self.head()
        hidden, routings = self._through_layers(jnp.asarray(tokens), segment_ids, dropout, remat)
        rows = scaled(norm(hidden), self.logit_scale)
        return head.loss(rows, jnp.asarray(labels), softcap=self.logit_softcap, **terms), routings

    def new_cache(self, pages: int) -> Cache:
        sizes, dtype = (self.config.kv_heads, self.config.head_dim), self.head()[1].matrix.dtype
        return [LayerCache.empty(pages, *sizes, self.cache_dtype or dtype) for _ in self.blocks()]

    def step(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        cache: Cache,
        rows: Rows,
        horizons: Any = None,
    ) -> tuple[jax.Array, Cache]:
        """As `hidden_states`, for tokens that continue the sequences in a cache.

        Read in order, `tokens[batch, seq]` are the rows' tokens end to end. `horizons` are like
        `positions`: see `rope.horizon`.
        """

        @jax.jit  # So that layers which are alike are traced and lowered once.
        def run(block: Any, x: jax.Array, shared: Any, cache: LayerCache) -> Any:
            return block(x, *shared, cache=cache, dropout=NO_DROPOUT)[:2]

        (x, shared), new_cache = self.embed(tokens, positions, horizons), []
        for block, layer_cache in zip(self.blocks(), cache, strict=True):
            x, layer_cache = run(block, x, shared, layer_cache._replace(rows=rows))
            new_cache.append(layer_cache)
        return scaled(x, self.stream_scale), new_cache

    def embed(
        self, tokens: jax.Array, positions: jax.Array, horizons: Any = None
    ) -> tuple[jax.Array, tuple[Any, ...]]:
        """The embedded tokens, and what each block takes after its input, such as RoPE's tables."""
        raise NotImplementedError

    def blocks(self) -> Sequence[Any]:
        """Modules from `(x, *shared, cache, dropout)` to x, their new cache and any `Routing`."""
        raise NotImplementedError

    def head(self) -> tuple[Norm, Embedding]:
        """The final norm, and the table that gives the logits."""
        raise NotImplementedError
