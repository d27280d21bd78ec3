"""FLUX.2's VAE, between a picture's pixels and its tokens. Its parameters have diffusers' names."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.files.json_config import Settings
from models.nn.layers import Init
from models.nn.linear import Linear
from models.vision.layers import Conv

PATCH = 2  # A token holds this many rows and columns of the latent picture.
_EPS = 1e-6
_SCORES_AT_ONCE = 2**26


@dataclasses.dataclass(frozen=True)
class AutoencoderConfig:
    encoder_widths: tuple[int, ...]  # They run from the largest resolution down.
    decoder_widths: tuple[int, ...]
    depth: int  # The encoder's residual blocks at each resolution. The decoder has one more.
    channels: int  # The channels of the latent picture.
    groups: int
    statistics_eps: float

    @classmethod
    def parse(cls, settings: Settings) -> "AutoencoderConfig":
        """Reads a config.json, with the defaults of diffusers."""
        widths = settings.sizes("block_out_channels", [128, 256, 512, 512], most=8)
        decoder_widths = settings.sizes("decoder_block_out_channels", list(widths))
        if len(decoder_widths) != len(widths):
            raise settings.error(f"decoder_block_out_channels must have {len(widths)} entries")
        settings.require(in_channels=3, out_channels=3, act_fn="silu", patch_size=[PATCH] * 2)
        settings.require(
            use_quant_conv=True, use_post_quant_conv=True, mid_block_add_attention=True
        )
        settings.require(down_block_types=["DownEncoderBlock2D"] * len(widths))
        settings.require(up_block_types=["UpDecoderBlock2D"] * len(widths))
        return cls(
            widths,
            decoder_widths,
            settings.positive("layers_per_block", int, 2, 64),
            settings.positive("latent_channels", int, 32),
            settings.positive("norm_num_groups", int, 32),
            settings.positive("batch_norm_eps", float, 1e-4),
        )

    @property
    def token_pixels(self) -> int:
        """The side of the square of pixels that one token stands for."""
        return PATCH * 2 ** (len(self.encoder_widths) - 1)


class GroupNorm(nnx.Module):
    def __init__(self, width: int, groups: int, init: Init) -> None:
        self.weight = init.full(width, 1)
        self.bias = init.full(width, 0)
        self.groups = groups

    def __call__(self, x: jax.Array, activation: pk.Activation | None = "silu") -> jax.Array:
        return pk.group_norm(x, self.groups, self.weight[...], self.bias[...], _EPS, activation)


class Residual(nnx.Module):
    def __init__(self, inputs: int, outputs: int, groups: int, init: Init) -> None:
        self.norm1 = GroupNorm(inputs, groups, init)
        self.conv1 = Conv(inputs, outputs, 3, init)
        self.norm2 = GroupNorm(outputs, groups, init)
        self.conv2 = Conv(outputs, outputs, 3, init)
        self.conv_shortcut = None if inputs == outputs else Conv(inputs, outputs, 1, init)

    def __call__(self, x: jax.Array) -> jax.Array:
        skip = self.conv_shortcut(x, relu=False) if self.conv_shortcut else x
        return self.conv2(self.norm2(self.conv1(self.norm1(x), relu=False)), False, skip)


class Attention(nnx.Module):
    """Attention with one head of all channels, which is too wide for flash attention."""

    def __init__(self, width: int, groups: int, init: Init) -> None:
        self.group_norm = GroupNorm(width, groups, init)
        self.to_q, self.to_k, self.to_v = (Linear(width, width, init, bias=True) for _ in "qkv")
        self.to_out = nnx.List([Linear(width, width, init, bias=True)])

    def __call__(self, x: jax.Array) -> jax.Array:
        rows = self.group_norm(x, None).reshape(-1, width := x.shape[-1])
        q = self.to_q(rows)
        k = self.to_k(rows)
        v = self.to_v(rows)
        scale = jnp.full(len(k), width**-0.5, jnp.float32)

        def attend(q: jax.Array) -> jax.Array:
            scores = pk.matmul(q, k, transpose_b=True, out_dtype=jnp.float32, gate=scale)
            return pk.matmul(pk.softmax(scores).astype(v.dtype), v)

        size = min(len(q), max(_SCORES_AT_ONCE // len(k) // 128, 1) * 128)
        parts = jnp.pad(q, ((0, -len(q) % size), (0, 0))).reshape(-1, size, width)
        attended = jax.lax.map(attend, parts).reshape(-1, width)[: len(q)]
        return self.to_out[0](attended.reshape(x.shape), residual=x)


class Middle(nnx.Module):
    def __init__(self, width: int, groups: int, init: Init) -> None:
        self.resnets = nnx.List(Residual(width, width, groups, init) for _ in range(2))
        self.attentions = nnx.List([Attention(width, groups, init)])

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.resnets[1](self.attentions[0](self.resnets[0](x)))


class Downsample(nnx.Module):
    def __init__(self, width: int, init: Init) -> None:
        self.conv = Conv(width, width, 3, init, stride=2, padding=((0, 1), (0, 1)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x, relu=False)


class Upsample(nnx.Module):
    """Nearest-neighbour upsampling by 2, and then a 3 × 3 convolution.

    A 3 × 3 window of the upsampled picture covers just 2 × 2 of the input's pixels, in one of four
    ways. So the input itself is convolved with four 2 × 2 filters, each a sum of the taps that
    fall on the same pixel, and their results are interleaved. That is 4/9 of the work.
    """

    def __init__(self, width: int, init: Init) -> None:
        self.conv = Conv(width, width, 3, init)

    def __call__(self, x: jax.Array) -> jax.Array:
        count, height, width, channels = x.shape
        w = self.conv.weight[...].astype(jnp.float32)
        ways = [each for rows in _joined_taps(w, 0) for each in _joined_taps(rows, 1)]
        weights = jnp.concatenate(ways, axis=3).astype(x.dtype)
        y = pk.conv2d(x, weights, padding=1, bias=jnp.tile(self.conv.bias[...], 4))
        # The window between two pixels gives the first's second copy, and the second's first.
        y = y.reshape(count, height + 1, width + 1, 2, 2, channels).swapaxes(2, 3)
        return y.reshape(count, 2 * height + 2, 2 * width + 2, channels)[:, 1:-1, 1:-1]


def _joined_taps(w: jax.Array, axis: int) -> list[jax.Array]:
    """Returns both ways to join three taps into two: the middle joins the first or the last."""
    first, middle, last = jnp.split(w, 3, axis)
    return [jnp.concatenate(x, axis) for x in ((first + middle, last), (first, middle + last))]


class Level(nnx.Module):
    """The residual blocks of one resolution, and then any step to the next."""

    def __init__(self, widths: list[int], groups: int, init: Init, change: int) -> None:
        pairs = itertools.pairwise(widths)
        self.resnets = nnx.List(Residual(*pair, groups, init) for pair in pairs)
        self.downsamplers = nnx.List([Downsample(widths[-1], init)] if change < 0 else [])
        self.upsamplers = nnx.List([Upsample(widths[-1], init)] if change > 0 else [])

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in *self.resnets, *self.downsamplers, *self.upsamplers:
            x = layer(x)
        return x


def _levels(widths: tuple[int, ...], depth: int, groups: int, init: Init, change: int) -> Any:
    return nnx.List(
        Level([widths[max(i - 1, 0)], *[n] * depth], groups, init, change * (i + 1 < len(widths)))
        for i, n in enumerate(widths)
    )


class Encoder(nnx.Module):
    def __init__(self, config: AutoencoderConfig, init: Init) -> None:
        widths = config.encoder_widths
        groups = config.groups
        self.conv_in = Conv(3, widths[0], 3, init)
        self.down_blocks = _levels(widths, config.depth, groups, init, -1)
        self.mid_block = Middle(widths[-1], groups, init)
        self.conv_norm_out = GroupNorm(widths[-1], groups, init)
        self.conv_out = Conv(widths[-1], 2 * config.channels, 3, init)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.conv_in(x, relu=False)
        for layer in *self.down_blocks, self.mid_block, self.conv_norm_out:
            x = layer(x)
        return self.conv_out(x, relu=False)


class Decoder(nnx.Module):
    def __init__(self, config: AutoencoderConfig, init: Init) -> None:
        widths = config.decoder_widths[::-1]
        groups = config.groups
        self.conv_in = Conv(config.channels, widths[0], 3, init)
        self.mid_block = Middle(widths[0], groups, init)
        self.up_blocks = _levels(widths, config.depth + 1, groups, init, 1)
        self.conv_norm_out = GroupNorm(widths[-1], groups, init)
        self.conv_out = Conv(widths[-1], 3, 3, init)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.conv_in(x, relu=False)
        for layer in self.mid_block, *self.up_blocks, self.conv_norm_out:
            x = layer(x)
        return self.conv_out(x, relu=False)


class RunningStatistics(nnx.Module):
    def __init__(self, width: int, init: Init) -> None:
        self.running_mean = init.full(width, 0)
        self.running_var = init.full(width, 1)


class Autoencoder(nnx.Module):
    """The VAE.

    Pixels are `[height, width, 3]` within ±1, and tokens float32 `[rows, columns, channels]`.
    """

    def __init__(self, config: AutoencoderConfig, init: Init) -> None:
        self.config = config
        channels = config.channels
        self.encoder = Encoder(config, init)
        self.decoder = Decoder(config, init)
        self.quant_conv = Conv(2 * channels, 2 * channels, 1, init)
        self.post_quant_conv = Conv(channels, channels, 1, init)
        self.bn = RunningStatistics(PATCH**2 * channels, init)

    def encode(self, pixels: jax.Array) -> jax.Array:
        """Returns the mean of the latent distribution, as tokens."""
        x = self.encoder(pixels[None].astype(self.quant_conv.weight.dtype))
        x = self.quant_conv(x, relu=False)[0, ..., : self.config.channels].astype(jnp.float32)
        rows, columns = (size // PATCH for size in x.shape[:2])
        patches = x.reshape(rows, PATCH, columns, PATCH, -1).transpose(0, 2, 4, 1, 3)
        mean, deviation = self._statistics()
        return (patches.reshape(rows, columns, -1) - mean) / deviation

    def decode(self, tokens: jax.Array) -> jax.Array:
        rows, columns, _ = tokens.shape
        mean, deviation = self._statistics()
        patches = (tokens * deviation + mean).reshape(rows, columns, -1, PATCH, PATCH)
        x = patches.transpose(0, 3, 1, 4, 2).reshape(1, PATCH * rows, PATCH * columns, -1)
        x = self.post_quant_conv(x.astype(self.post_quant_conv.weight.dtype), relu=False)
        return self.decoder(x)[0]

    def _statistics(self) -> tuple[jax.Array, jax.Array]:
        stored = self.bn.running_mean, self.bn.running_var
        mean, variance = (each[...].astype(jnp.float32)[None, None] for each in stored)
        return mean, jnp.sqrt(variance + self.config.statistics_eps)
