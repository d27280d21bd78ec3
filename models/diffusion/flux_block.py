"""The single-stream block of FLUX.2, which shows the ops of diffusion transformers together.

Its parameters have the names and layouts of `Flux2SingleTransformerBlock` in diffusers.
"""

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.layers import Init, RMSNorm
from models.nn.linear import Linear


class ParallelAttention(nnx.Module):
    """Attention and an MLP side by side, sharing one projection in and one out."""

    def __init__(self, width: int, head_dim: int, mlp_width: int, eps: float, init: Init) -> None:
        self.head_dim, self.mlp_width = head_dim, mlp_width
        self.to_qkv_mlp_proj = Linear(width, 3 * width + 2 * mlp_width, init)
        self.norm_q, self.norm_k = RMSNorm(head_dim, eps, init), RMSNorm(head_dim, eps, init)
        self.to_out = Linear(width + mlp_width, width, init)

    def __call__(self, x: jax.Array, rope: pk.Rope) -> jax.Array:
        # Runs of the weight's rows are read in place, where slices of the result would be copied.
        width = x.shape[-1]
        ends = width, 2 * width, 3 * width, 3 * width + self.mlp_width
        *qkv, gate, up = jnp.split(self.to_qkv_mlp_proj.matrix, ends)
        q, k, v = pk.qkv_projection(x, qkv, self.head_dim, transpose_w=True)
        q, k = (
            pk.rms_norm(heads, norm.weight[...], norm.eps, rope=rope, interleaved=True)
            for heads, norm in ((q, self.norm_q), (k, self.norm_k))
        )
        attended = pk.flash_attention(q, k, v).reshape(x.shape)
        hidden = pk.gated_matmul(x, gate, up, transpose_w=True)
        return self.to_out(jnp.concatenate([attended, hidden], axis=-1))


class SingleStreamBlock(nnx.Module):
    def __init__(
        self, width: int, head_dim: int, init: Init, mlp_ratio: float = 3, eps: float = 1e-6
    ) -> None:
        self.attn = ParallelAttention(width, head_dim, int(width * mlp_ratio), eps, init)
        self.eps = eps

    def __call__(self, x: jax.Array, modulation: jax.Array, rope: pk.Rope) -> jax.Array:
        """Updates `x[batch, seq, width]`, which holds the text's tokens and then the image's.

        Args:
          modulation: `[batch, 3 * width]`: each sample's shift, scale and gate.
          rope: from `pk.rope_tables`, with a position on each of several axes for every token.
        """
        shift, scale, gate = jnp.split(modulation[:, None].astype(jnp.float32), 3, axis=-1)
        change = self.attn(pk.layer_norm(x, 1 + scale, shift, self.eps), rope)
        y = x.astype(jnp.float32) + gate * change.astype(jnp.float32)
        largest = float(jnp.finfo(x.dtype).max)
        return y.clip(-largest, largest).astype(x.dtype)
