"""The blocks of FLUX.2's denoiser, for one picture: `x[1, tokens, width]`.

A block's modulation is part of its norm, its QK-norm and RoPE of its QKV projection, and its gates
of the matmuls that end its branches.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from models.nn.layers import Init
from models.nn.linear import Linear


@dataclasses.dataclass(frozen=True)
class Sizes:
    width: int
    head_dim: int
    mlp_width: int
    eps: float


class Modulation(NamedTuple):
    """The shift, scale and gate of one branch. Each is float32 `[width]`."""

    shift: jax.Array
    scale: jax.Array  # 1 has been added to it.
    gate: jax.Array

    def norm(self, eps: float) -> tuple[jax.Array, jax.Array, float]:
        return self.scale, self.shift, eps


class Attention(nnx.Module):
    """One stream's projections. RoPE pairs the halves of a head, so loading reorders q and k."""

    def __init__(self, sizes: Sizes, init: Init) -> None:
        self.sizes = sizes
        self.q, self.k, self.v, self.out = (Linear(sizes.width, sizes.width, init) for _ in "qkvo")
        self.q_scale, self.k_scale = (init.full(sizes.head_dim, 1) for _ in "qk")

    def project(self, x: jax.Array, rope: pk.Rope, norm: Any = None) -> tuple[jax.Array, ...]:
        weights = [y.matrix for y in (self.q, self.k, self.v)]
        options = self.q.fusion(x)
        options["qk_norm"] = self.q_scale[...], self.k_scale[...], self.sizes.eps
        return pk.qkv_projection(x, weights, self.sizes.head_dim, rope=rope, norm=norm, **options)


class MLP(nnx.Module):
    def __init__(self, sizes: Sizes, init: Init) -> None:
        self.gate, self.up = (Linear(sizes.width, sizes.mlp_width, init) for _ in range(2))
        self.down = Linear(sizes.mlp_width, sizes.width, init)

    def __call__(self, x: jax.Array, gate: jax.Array, skip: jax.Array, norm: Any = None) -> Any:
        hidden = pk.gated_matmul(
            x, self.gate.matrix, self.up.matrix, norm=norm, **self.up.fusion(x)
        )
        y = self.down.gated(hidden, gate, skip)
        largest = float(jnp.finfo(jnp.float16).max)  # The stream can pass it.
        return y.clip(-largest, largest) if y.dtype == jnp.float16 else y


class Stream(nnx.Module):
    def __init__(self, sizes: Sizes, init: Init) -> None:
        self.eps = sizes.eps
        self.attention = Attention(sizes, init)
        self.mlp = MLP(sizes, init)


class SingleStreamBlock(Stream):
    """A block with attention and the MLP side by side, on the text's and the image's tokens."""

    def __call__(
        self, x: jax.Array, modulation: Modulation, rope: pk.Rope, wanted: slice = np.s_[:]
    ) -> jax.Array:
        """Returns results for the `wanted` tokens only. The others are just attended to."""
        rows = pk.layer_norm(x, *modulation.norm(self.eps))
        q, k, v = self.attention.project(rows, rope)
        x, rows, q = (each[:, wanted] for each in (x, rows, q))
        attended = pk.flash_attention(q, k, v).reshape(x.shape)
        x = self.attention.out.gated(attended, modulation.gate, x)
        return self.mlp(rows, modulation.gate, x)


class DoubleStreamBlock(nnx.Module):
    """A block in which the text and the image have their own weights, and attend together."""

    def __init__(self, sizes: Sizes, init: Init) -> None:
        self.text = Stream(sizes, init)
        self.image = Stream(sizes, init)

    def __call__(self, xs: Any, modulations: Any, ropes: Any) -> list[jax.Array]:
        """Takes and returns pairs, for the text and the image.

        Each of those has two modulations.
        """
        streams = list(zip((self.text, self.image), xs, modulations, ropes, strict=True))
        heads = (s.attention.project(x, rope, m[0].norm(s.eps)) for s, x, m, rope in streams)
        q, k, v = (jnp.concatenate(pair, axis=1) for pair in zip(*heads, strict=True))
        attended = jnp.split(pk.flash_attention(q, k, v), [xs[0].shape[1]], axis=1)
        results = []
        for (stream, x, (first, second), _), own in zip(streams, attended, strict=True):
            x = stream.attention.out.gated(own.reshape(x.shape), first.gate, x)
            results.append(stream.mlp(x, second.gate, x, second.norm(stream.eps)))
        return results
