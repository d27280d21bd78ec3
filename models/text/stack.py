"""A stack of layers, and the one loop over them."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

import pallas_kernels as pk
from models.nn.dropout import NO_DROPOUT, Dropout
from models.nn.experts import Mixture, Routing
from models.nn.layers import named
from models.nn.linear import linears
from models.text.config import DecoderConfig
from models.text.layouts import AttentionLayout
from models.text.pictures import PictureTokens
from models.text.rope import RopeConfig
from models.text.state import SharedWith, State, States
from models.text.step import Step

_KEEP_ATTENTION = jax.checkpoint_policies.save_only_these_names("pallas_kernels.flash_attention")


def scaled(x: jax.Array, factor: float) -> jax.Array:
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


class LayerOutput(NamedTuple):
    x: jax.Array  # The residual stream.
    state: State
    routing: Routing | None = None


class DecoderLayer(nnx.Module):
    """One layer of a language model: a mixer and an MLP, each in a residual branch."""

    def __call__(self, x: jax.Array, step: Step, state: State) -> LayerOutput:
        raise NotImplementedError


class Forward(NamedTuple):
    hidden: jax.Array  # The last layer's output, before the final norm.
    states: States
    taps: list[jax.Array]  # The outputs of the layers that were asked for.
    routings: list[Routing]  # One for each layer that has experts.


class LayerStack(nnx.Module):
    """The layers of a decoder or an encoder, and the loop over them."""

    config: DecoderConfig

    def forward(
        self,
        x: jax.Array,
        step: Step,
        states: States | None = None,
        taps: Collection[int] = (),
        last_only: bool = False,
        remat: bool = False,
        jit: bool = True,
    ) -> Forward:
        """Runs the layers on embeddings `x[batch, seq, width]`.

        `taps` names the layers whose outputs are wanted too, counting from 1. With `last_only`, the
        `stateless_layers` run only on each row's last token, so `hidden` is `[1, rows, width]`.
        With `remat`, the backward pass stores only each layer's input and its attention's result.
        With `jit`, equal layers are traced and lowered once, but each eager call compiles them.
        """
        layers = self.decoder_layers()
        first_stateless = len(layers) - self.config.stateless_layers
        run = _layer_runner(remat, jit)
        new_states: States = []
        tapped = []
        routings = []
        pairs = zip(layers, states or [()] * len(layers), strict=True)
        for index, (layer, state) in enumerate(pairs):
            if last_only and index == first_stateless:
                x, step = step.of_last_tokens(x)
            state = self.state_for(index, state, new_states)
            x, state, routing = run(layer, x, step.of_layer(index), state)
            new_states.append(state)
            if step.pictures:
                x = step.pictures.after_layer(x, index)
            if index + 1 in taps:
                tapped.append(scaled(x, self.config.branch_scale))
            if routing is not None:
                routings.append(routing)
        return Forward(scaled(x, self.config.branch_scale), new_states, tapped, routings)

    def state_for(self, index: int, own: State, earlier: States) -> State:
        """Returns what a layer starts from: its own state, or one that it shares."""
        spec = self.config.layers[index].mixer.state
        return earlier[spec.layer] if isinstance(spec, SharedWith) else own

    def make_step(
        self,
        positions: jax.Array,
        layout: AttentionLayout,
        rope_lengths: ArrayLike | None = None,
        dropout: Dropout = NO_DROPOUT,
        pictures: PictureTokens | None = None,
    ) -> Step:
        """Returns what `forward` takes. For `rope_lengths`, see `rope.rope_length`."""
        tables = collections.OrderedDict[RopeConfig, pk.Rope]()
        for rope in self.config.ropes:
            offsets = pictures.rope_offsets(rope.size // 2) if pictures else None
            tables[rope] = rope.tables(positions, rope_lengths, offsets)
        return Step(positions, layout, tables, dropout, pictures=pictures)

    def multiplied_weights(self) -> int:
        """Returns how many of the layers' weights each token is multiplied by."""
        count = sum(layer.inputs * layer.outputs for layer in linears(self).values())
        for each in named(self, Mixture).values():
            expert = 3 * each.down.inputs * each.down.outputs
            count += each.router.weight.size + each.spec.chosen * expert
        return count

    def decoder_layers(self) -> Sequence[DecoderLayer]:
        raise NotImplementedError


def _layer_runner(
    remat: bool, jit: bool
) -> Callable[[DecoderLayer, jax.Array, Step, State], LayerOutput]:
    def run(layer: DecoderLayer, x: jax.Array, step: Step, state: State) -> LayerOutput:
        if remat:
            return jax.checkpoint(lambda x: layer(x, step, state), policy=_KEEP_ATTENTION)(x)
        return layer(x, step, state)

    return jax.jit(run) if jit else run
