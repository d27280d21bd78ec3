"""Random shifts and flips, made on the device inside the training step."""

import dataclasses

import jax
import jax.numpy as jnp

from train.trainer.settings import check_range


@dataclasses.dataclass(frozen=True)
class Augment:
    """Random changes to the training images.

    Args:
      shift: Move each image by up to this many pixels on each axis. The mean colour fills the gap.
      flip: Mirror half of the images, left to right.
    """

    shift: int = 0
    flip: bool = False

    def check(self) -> None:
        check_range(self, "augment.", 0, 2**12, "shift")

    def __call__(self, images: jax.Array, key: jax.Array) -> jax.Array:
        """Shifts and flips normalised `images[batch, height, width, channels]`."""
        if not (self.shift or self.flip):
            return images
        sharding = jax.typeof(images).sharding
        batch, height, width, _ = images.shape
        each = (
            sharding.update(spec=jax.P(sharding.spec[0])) if sharding.mesh.explicit_axes else None
        )
        keys = jax.random.split(key, 3)
        span = -self.shift, self.shift + 1
        down, across = (
            jax.random.randint(k, (batch, 1), *span, out_sharding=each) for k in keys[:2]
        )
        mirrored = jax.random.bernoulli(keys[2], self.flip / 2, (batch, 1), out_sharding=each)
        rows = jnp.arange(height)[None] + down
        columns = jnp.arange(width)[None]
        columns = jnp.where(mirrored, columns[:, ::-1], columns) + across

        def moved(image: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
            pixels = image.at[rows[:, None], columns]
            return pixels.get(mode="fill", fill_value=0, wrap_negative_indices=False)

        return jax.vmap(moved)(images, rows, columns)
