"""The vision tower in training, which turns a batch's pictures into the tokens' embeddings.

Its weights keep their stored names and layouts, so those that are tuned are saved as they are.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from models.files import hub
from models.text.pictures import PictureTokens
from models.towers.design import Design
from models.towers.read import BOUNDS, built, read_weights
from models.towers.tower import Patches
from train.language.batch import BatchPictures
from train.trainer.task import Weights

_PREFIX = "tower."  # It sets these weights apart from the language model's.
_CONSTANTS = *BOUNDS, "std_bias", "std_scale"


@dataclasses.dataclass(frozen=True)
class Tower:
    design: Design
    dtype: jnp.dtype
    first: Weights  # The weights that are tuned, before the first step.
    frozen: Weights

    @classmethod
    def open(cls, source: hub.Source, design: Design, dtype: jnp.dtype, tunes: bool) -> "Tower":
        stored = read_weights(source, design)
        jax.eval_shape(lambda weights: built(design, weights, dtype), stored)  # This checks them.
        first: Weights = {}
        frozen: Weights = {}
        for name, weight in stored.items():
            if tunes and not name.endswith(_CONSTANTS):
                first[_PREFIX + name] = weight.astype(np.float32)
            else:
                frozen[_PREFIX + name] = weight
        return cls(design, dtype, first, frozen)

    def tokens(self, weights: Weights, pictures: BatchPictures) -> PictureTokens:
        """Encodes each device's rows on that device, with the whole tower."""
        own = {name: jax.reshard(w, jax.P()) for name, w in apart(weights)[1].items()}
        if self.first:  # The calls' gradients are then summed in float32.
            own = {name: w.astype(jnp.float32) for name, w in own.items()}
        rows = jax.P(*jax.sharding.get_abstract_mesh().axis_names)
        encode = jax.shard_map(
            self._embeddings, in_specs=(jax.P(), rows, rows), out_specs=rows, check_vma=False
        )
        embeddings = encode(own, pictures.patches, pictures.sources)
        is_picture = pictures.sources >= 0
        return PictureTokens(is_picture, pictures.offsets, None, embeddings, self.design.rules)

    def _embeddings(self, stored: Weights, patches: Patches, sources: jax.Array) -> jax.Array:
        def encode(patches: Patches) -> jax.Array:
            return built(self.design, stored, self.dtype)(patches)

        @jax.checkpoint  # The backward pass holds the activations of one call at a time.
        def call(patches: Patches) -> jax.Array:
            nothing = jnp.zeros_like(jax.eval_shape(encode, patches))
            return lax.cond(patches.views[0] >= 0, encode, lambda _: nothing, patches)

        results = lax.map(call, jax.tree.map(lambda x: lax.collapse(x, 0, 2), patches))
        results = results.reshape(len(sources), -1, *results.shape[2:])
        return jnp.take_along_axis(results, sources[:, :, None, None], axis=1)


def apart(weights: Mapping[str, np.ndarray]) -> tuple[Weights, Weights]:
    """Returns the language model's weights, and the tower's under their stored names."""
    text = {name: w for name, w in weights.items() if not name.startswith(_PREFIX)}
    return text, {name.removeprefix(_PREFIX): w for name, w in weights.items() if name not in text}
