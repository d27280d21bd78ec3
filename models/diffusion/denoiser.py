"""FLUX.2's transformer, which predicts how a noisy picture's tokens move with the noise level."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from models.diffusion.blocks import DoubleStreamBlock, Modulation, SingleStreamBlock, Sizes
from models.files.json_config import Settings
from models.nn.layers import MAX_LAYERS, Init
from models.nn.linear import Linear

# This is a distance on RoPE's first axis, where the picture that is being made is at 0.
_TIME_BETWEEN_PICTURES = 10


@dataclasses.dataclass(frozen=True)
class DenoiserConfig:
    sizes: Sizes
    double_blocks: int
    single_blocks: int
    channels: int  # The channels of a picture's token.
    text_width: int
    time_width: int
    rope_axes: tuple[int, ...]  # Each one's share of a head: picture, row, column and text.
    rope_theta: float

    @classmethod
    def parse(cls, settings: Settings) -> "DenoiserConfig":
        """Reads a config.json, with the defaults of diffusers."""
        channels = settings.positive("in_channels", int, 128)
        settings.require(patch_size=1, out_channels=channels)
        head_dim = settings.positive("attention_head_dim", int, 128)
        axes = settings.sizes("axes_dims_rope", [32] * 4)
        if len(axes) != 4 or sum(axes) != head_dim or any(size % 2 for size in axes):
            raise settings.error(f"axes_dims_rope must be 4 even sizes that add up to {head_dim}")
        width = head_dim * settings.positive("num_attention_heads", int, 48)
        mlp_width = int(width * settings.positive("mlp_ratio", float, 3.0))
        return cls(
            Sizes(width, head_dim, mlp_width, settings.positive("eps", float, 1e-6)),
            settings.positive("num_layers", int, 8, MAX_LAYERS),
            settings.positive("num_single_layers", int, 48, MAX_LAYERS),
            channels,
            settings.positive("joint_attention_dim", int, 15360),
            settings.positive("timestep_guidance_channels", int, 256),
            axes,
            settings.positive("rope_theta", float, 2000),
        )


class Denoiser(nnx.Module):
    def __init__(self, config: DenoiserConfig, init: Init) -> None:
        self.config = config
        sizes = config.sizes
        width = sizes.width
        self.time_in, self.time_out = (Linear(n, width, init) for n in (config.time_width, width))
        # All blocks of a kind share their modulations.
        self.text_modulation = Linear(width, 6 * width, init)
        self.image_modulation = Linear(width, 6 * width, init)
        self.single_modulation = Linear(width, 3 * width, init)
        self.last_modulation = Linear(width, 2 * width, init)
        self.context_embedder = Linear(config.text_width, width, init)
        self.x_embedder = Linear(config.channels, width, init)
        self.double = nnx.List(DoubleStreamBlock(sizes, init) for _ in range(config.double_blocks))
        self.single = nnx.List(SingleStreamBlock(sizes, init) for _ in range(config.single_blocks))
        self.proj_out = Linear(width, config.channels, init)

    def __call__(self, pictures: Sequence[jax.Array], text: jax.Array, time: Any) -> jax.Array:
        """Returns the float32 velocity of the first picture. Any others are references.

        Args:
          pictures: each `[rows, columns, channels]`.
          text: `[tokens, text_width]`.
          time: the noise level, from 1000 down to 0.
        """

        @jax.jit  # Blocks that are alike are then traced and lowered once.
        def run(block: Any, *operands: Any) -> Any:
            return block(*operands)

        config = self.config
        dtype = self.x_embedder.matrix.dtype
        count = len(text)
        places = _places(count, [each.shape[:2] for each in pictures])
        rope = pk.rope_tables(places, config.rope_axes, config.rope_theta)
        ropes = [tuple(t[:count] for t in rope), tuple(t[count:] for t in rope)]
        condition = self._condition(time, dtype)

        def vectors(layer: Linear) -> jax.Array:
            y = pk.matmul(condition, layer.matrix, transpose_b=True, out_dtype=jnp.float32)
            return y.reshape(-1, config.sizes.width)

        def modulations(layer: Linear) -> list[Modulation]:
            branches = vectors(layer).reshape(-1, 3, config.sizes.width)
            return [Modulation(shift, 1 + scale, gate) for shift, scale, gate in branches]

        tokens = jnp.concatenate([x.reshape(-1, config.channels).astype(dtype) for x in pictures])
        xs = [self.context_embedder(text[None].astype(dtype)), self.x_embedder(tokens[None])]
        both = modulations(self.text_modulation), modulations(self.image_modulation)
        for double in self.double:
            xs = run(double, xs, both, ropes)
        x = jnp.concatenate(xs, axis=1)
        [modulation] = modulations(self.single_modulation)
        *earlier, last = self.single
        for single in earlier:
            x = run(single, x, modulation, rope)
        x = last(x, modulation, rope, wanted=slice(count, count + pictures[0][..., 0].size))

        scale, shift = vectors(self.last_modulation)
        options: Any = {"out_dtype": jnp.float32, "norm": (1 + scale, shift, config.sizes.eps)}
        velocity = pk.matmul(x, self.proj_out.matrix, transpose_b=True, **options)
        return velocity.reshape(pictures[0].shape)

    def _condition(self, time: Any, dtype: Any) -> jax.Array:
        """Returns the vector `[1, width]` of which each modulation is a linear function."""
        waves = pk.rope_tables(jnp.reshape(time, 1), self.config.time_width)
        return self.time_out(self.time_in(jnp.concatenate(waves, 1).astype(dtype), "silu"), "silu")


def _places(text_tokens: int, grids: Sequence[tuple[int, ...]]) -> jax.Array:
    """Returns each token's position on RoPE's four axes."""
    parts = [jnp.indices((1, 1, 1, text_tokens), jnp.int32).reshape(4, -1).T]
    for i, grid in enumerate(grids):
        origin = np.array([[i * _TIME_BETWEEN_PICTURES, 0, 0, 0]], np.int32)
        parts.append(jnp.indices((1, *grid, 1), jnp.int32).reshape(4, -1).T + origin)
    return jnp.concatenate(parts)
