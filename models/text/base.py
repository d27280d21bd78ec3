"""The interface of every language model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from models.files.other_parts import StoredParts
from models.nn.dropout import NO_DROPOUT, Dropout
from models.nn.experts import Routing
from models.nn.layers import Embedding, Norm
from models.text.drafting import DraftingHead
from models.text.layouts import AttentionLayout, PagedLayout, WholeLayout, segment_positions
from models.text.pictures import BidirectionalRows, BidirectionalViews, PictureTokens
from models.text.stack import Forward, LayerStack, scaled
from models.text.state import Paged, PerSlot, SharedWith, State, States, StateSpec
from models.text.step import Step


@dataclasses.dataclass(frozen=True)
class Origin:
    """What `models.save` needs besides the weights. The `folders` have the tokenizer.

    All origins are equal, so that models from two folders have the same pytree structure.
    """

    config: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)  # config.json
    folders: tuple[Path, ...] = dataclasses.field(default=(), compare=False, repr=False)
    other_parts: StoredParts | None = dataclasses.field(default=None, compare=False, repr=False)


class LanguageModel(LayerStack):
    """A decoder-only transformer.

    `context`, `vocabulary`, calling it, `hidden_states`, `logits` and `loss` are public. The rest
    is for this project's engine, trainer and quantizer, and may change.
    """

    origin: Origin | None = None
    mesh: jax.sharding.Mesh | None = None  # Set if the model is split: see `models.parallel.split`.
    cache_dtype: DTypeLike | None = None  # The default is the dtype of the weights.
    jits_layers = False  # For whole sequences. The trainer sets it: see `LayerStack.forward`.
    mtp: DraftingHead  # It is there if the config has a `drafting_head`.

    @property
    def context(self) -> int:
        """The length of the longest sequence."""
        return self.config.context

    @property
    def vocabulary(self) -> int:
        """The number of embeddings."""
        return self.config.vocabulary

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the activations."""
        return self.head()[1].matrix.dtype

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
        """Returns the last layer's output `[batch, seq, width]`, before the final norm.

        With integer `segment_ids[batch, seq]`, each run of equal ids is a sequence of its own: it
        attends to itself alone, and its positions start at 0. With `remat`, the backward pass
        stores only each layer's input and its attention's result, and recomputes the rest.
        """
        return self._forward_whole(jnp.asarray(tokens), segment_ids, dropout, remat).hidden

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Applies the final norm and the head to `hidden[..., rows, width]`, giving float32."""
        return self._logits(*self.head(), hidden)

    def draft_logits(self, output: jax.Array) -> jax.Array:
        """Returns float32 logits from the output of the drafting head."""
        return self._logits(self.mtp.norm, self.mtp.lm_head or self.head()[1], output)

    def _logits(self, norm: Norm, head: Embedding, hidden: jax.Array) -> jax.Array:
        logits = scaled(head.logits(hidden, norm), self.config.logit_scale)
        cap = self.config.logit_softcap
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
        """Returns the cross-entropy of `labels[batch, seq]`, without storing the logits.

        `labels[i, j]` is the token that should follow `tokens[i, j]`, or -100 to leave it out. The
        options are those of `hidden_states` and `pallas_kernels.linear_cross_entropy`.
        """
        terms: Any = {"reduction": reduction, "z_loss": z_loss, "label_smoothing": label_smoothing}
        return self.loss_and_routings(tokens, labels, segment_ids, dropout, remat, **terms)[0]

    def loss_and_routings(
        self,
        tokens: ArrayLike,
        labels: ArrayLike,
        segment_ids: ArrayLike | None,
        dropout: Dropout,
        remat: bool,
        pictures: PictureTokens | None = None,
        **terms: Any,
    ) -> tuple[jax.Array, list[Routing]]:
        """Returns the loss, and how each layer of experts has shared out the tokens."""
        result = self._forward_whole(jnp.asarray(tokens), segment_ids, dropout, remat, pictures)
        return self.head_loss(result.hidden, jnp.asarray(labels), **terms), result.routings

    def head_loss(self, hidden: jax.Array, labels: jax.Array, **terms: Any) -> jax.Array:
        """Returns the cross-entropy of `logits(hidden)`, without storing them."""
        norm, head = self.head()
        rows = scaled(norm(hidden), self.config.logit_scale)
        return head.loss(rows, labels, softcap=self.config.logit_softcap, **terms)

    def new_states(self, pages: int | Mapping[Paged, int], slots: int = 0) -> States:
        """Returns an empty cache. `pages` is the size of every pool, or of each.

        A drafting head's state follows the layers'.
        """

        def empty(spec: StateSpec) -> State:
            if isinstance(spec, PerSlot):
                return spec.empty(slots, self.dtype)
            if isinstance(spec, SharedWith):
                return ()
            count = pages if isinstance(pages, int) else pages[spec]
            return spec.empty(count, (spec.takes_fp8 and self.cache_dtype) or self.dtype)

        layers = *self.config.layers, self.config.drafting_head
        return [empty(layer.mixer.state) for layer in layers if layer]

    def extend(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        states: States,
        layout: AttentionLayout,
        rope_lengths: ArrayLike | None = None,
        last_only: bool = False,
        pictures: PictureTokens | None = None,
    ) -> tuple[jax.Array, States]:
        """Returns the hidden states of tokens that continue cached sequences, and the new cache."""
        if pictures and pictures.rules.bidirectional:
            assert isinstance(layout, PagedLayout)
            layout = BidirectionalViews(layout, pictures.runs, pictures.rules)
        step = self.make_step(positions, layout, rope_lengths, pictures=pictures)
        x, step = self.start(tokens, step)
        count = len(self.config.layers)
        result = self.forward(x, step, states[:count], last_only=last_only)
        return result.hidden, [*result.states, *states[count:]]

    def start(self, tokens: jax.Array, step: Step) -> tuple[jax.Array, Step]:
        """Returns the first layer's input, and the step with any inputs for the later layers."""
        return self.embed(tokens, step.positions), step

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        """Returns the tokens' embeddings."""
        raise NotImplementedError

    def head(self) -> tuple[Norm, Embedding]:
        """Returns the final norm, and the table that gives the logits."""
        raise NotImplementedError

    def _forward_whole(
        self,
        tokens: jax.Array,
        segment_ids: ArrayLike | None,
        dropout: Dropout,
        remat: bool,
        pictures: PictureTokens | None = None,
    ) -> Forward:
        """Runs whole sequences, with no cache."""
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"tokens must be integers [batch, seq], not {jax.typeof(tokens)}")
        if tokens.shape[1] > self.context:
            raise ValueError(f"{tokens.shape[1]} tokens exceed the context of {self.context}")
        positions = jnp.arange(tokens.shape[1])
        lengths = None
        causal = WholeLayout()
        if segment_ids is not None:
            if (ids := jnp.asarray(segment_ids)).shape != tokens.shape:
                raise ValueError(f"segment_ids must have shape {tokens.shape}, not {ids.shape}")
            places = positions[None]
            positions, lengths = segment_positions(ids)
            causal = WholeLayout(places - positions)  # Runs that share an id stay apart.
        layout: AttentionLayout = causal
        if pictures and pictures.rules.bidirectional:
            layout = BidirectionalRows(causal, pictures.is_picture, pictures.rules)
        x, step = self.start(tokens, self.make_step(positions, layout, lengths, dropout, pictures))
        return self.forward(dropout.at(0)(x), step, remat=remat, jit=self.jits_layers)
