"""Multi-head latent attention, as in DeepSeek-V3 and GLM-4.7-Flash.

A token's keys and values for all heads are linear maps of one *latent*, and the cache holds only
that and a rotated key which all heads share. There are two ways to attend. *Expanding* applies the
maps to the latents. *Absorbing* applies them to the queries and to the result instead, so that all
heads read the latents as they are. That takes two to three times the operations for each pair of
tokens, and nothing for each key. So whole sequences and long prompts expand, and the rest absorbs.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as pk
from models.nn.branch import Branch
from models.nn.layers import Init, RMSNorm
from models.nn.linear import Linear
from models.nn.split import AxisRun, TensorSplit, shared_heads
from models.text.layouts import PagedLayout
from models.text.rope import RopeConfig
from models.text.state import Paged, State
from models.text.step import Step

_EPS = 1e-6  # The two inner norms have this, whatever the config's is.


@dataclasses.dataclass(frozen=True)
class LatentSpec:
    heads: int
    rank: int  # The latent's size.
    key_dim: int  # The part of each key that is not rotated.
    value_dim: int
    rope: RopeConfig
    scale: float
    query_rank: int | None = None  # The queries pass through a latent of their own, if given.
    interleaved: bool = True  # Whether RoPE pairs neighbouring values.
    bias: bool = False

    name: ClassVar[str] = "self_attn"

    @property
    def state(self) -> Paged:
        return Paged(((1, self.rank + self.rope.size),), value_dim=self.rank)

    @property
    def floats_per_token(self) -> int:
        """A bound on a step's temporaries, in float32s."""
        return (
            3 * self.heads * max(self.rank + self.rope.size, 2 * self.key_dim, 2 * self.value_dim)
        )

    def build(self, width: int, init: Init) -> "LatentAttention":
        return LatentAttention(self, width, init)

    def share(self, devices: int) -> "LatentSpec":
        """Shares out the heads. Each device keeps all latents."""
        return dataclasses.replace(self, heads=shared_heads(self.heads, 1, devices)[0])

    def flops_per_token(self, context: int) -> int:
        return 2 * context * self.heads * (self.key_dim + self.rope.size + self.value_dim)


class LatentAttention(nnx.Module):
    def __init__(self, spec: LatentSpec, width: int, init: Init) -> None:
        def to_heads(inputs: int, size: int, stays_dense: bool = False) -> Linear:
            split = TensorSplit.outputs(AxisRun("heads", spec.heads, size))
            return Linear(inputs, split.size, init, split=split, stays_dense=stays_dense)

        self.spec = spec
        if spec.query_rank:
            self.q_a_proj = Linear(width, spec.query_rank, init, spec.bias)
            self.q_a_layernorm = RMSNorm(spec.query_rank, _EPS, init)
            self.q_b_proj = to_heads(spec.query_rank, spec.key_dim + spec.rope.size)
        else:
            self.q_proj = to_heads(width, spec.key_dim + spec.rope.size)
        self.kv_a_proj_with_mqa = Linear(width, spec.rank + spec.rope.size, init, spec.bias)
        self.kv_a_layernorm = RMSNorm(spec.rank, _EPS, init)
        # Absorbing multiplies by it in both directions, which a quantized weight cannot do.
        self.kv_b_proj = to_heads(spec.rank, spec.key_dim + spec.value_dim, stays_dense=True)
        values = AxisRun("heads", spec.heads, spec.value_dim)
        self.o_proj = Linear(values.size, width, init, spec.bias, split=TensorSplit.inputs(values))

    def __call__(
        self, x: jax.Array, branch: Branch, step: Step, state: State
    ) -> tuple[jax.Array, State]:
        spec = self.spec
        rows, skip = branch.normalized(x)
        if spec.query_rank:
            q = self.q_b_proj(self.q_a_proj(rows), norm=self.q_a_layernorm)
        else:
            q = self.q_proj(rows)
        q = self._rotated(q.reshape(*x.shape[:2], spec.heads, -1), step)
        entries = self._rotated(self.kv_a_proj_with_mqa(rows)[:, :, None], step)
        latents, shared_key = jnp.split(entries, [spec.rank], axis=3)
        latents = self.kv_a_layernorm(latents)

        layout = step.layout
        if isinstance(layout, PagedLayout):
            entries = jnp.concatenate([latents, shared_key], axis=3)
            q, entries = (jax.lax.collapse(each, 0, 2) for each in (q, entries))
            attend = self._expanding if layout.prompt_pages else self._absorbing
            out, state = attend(q, entries, layout, state)
        else:
            both = self.kv_b_proj(latents[:, :, 0]).reshape(*q.shape[:3], -1)
            k, v = jnp.split(both, [spec.key_dim], axis=3)
            k = jnp.concatenate([k, shared_key.repeat(spec.heads, axis=2)], axis=3)
            out, _ = layout.attend((q, k, v), spec.state, state, step.dropout, scale=spec.scale)
        return branch.end(self.o_proj, out.reshape(*x.shape[:2], -1), skip), state

    def _rotated(self, heads: jax.Array, step: Step) -> jax.Array:
        """Applies RoPE to the end of each head."""
        rope = self.spec.rope
        start, end = jnp.split(heads, [heads.shape[3] - rope.size], axis=3)
        end = pk.apply_rope(end, step.ropes[rope], interleaved=self.spec.interleaved)
        return jnp.concatenate([start, end], axis=3)

    def _maps(self) -> jax.Array:
        """Returns each head's maps from a latent, `[heads, key_dim + value_dim, rank]`."""
        return self.kv_b_proj.merged_weight().reshape(self.spec.heads, -1, self.spec.rank)

    def _absorbing(
        self, q: jax.Array, entries: jax.Array | None, layout: PagedLayout, state: State
    ) -> tuple[jax.Array, State]:
        """Attends for `q[tokens, heads, size]`, after it stores any new entries.

        Both matmuls take the whole of the maps, since either part of them would be a copy.
        """
        spec = self.spec
        maps = self._maps()
        plain, rotated = jnp.split(q, [spec.key_dim], axis=2)
        plain = jnp.pad(plain.swapaxes(0, 1), ((0, 0), (0, 0), (0, spec.value_dim)))
        q = jnp.concatenate([pk.matmul(plain, maps).swapaxes(0, 1), rotated], axis=2)
        out, state = layout.attend_to_latents(q, entries, spec.state, state, spec.scale)
        out = pk.matmul(out.swapaxes(0, 1), maps, transpose_b=True)
        return out[..., spec.key_dim :].swapaxes(0, 1), state

    def _expanding(
        self, q: jax.Array, entries: jax.Array, layout: PagedLayout, state: State
    ) -> tuple[jax.Array, State]:
        """Expands all pages of the rows with prompts, and absorbs for the rows that decode."""
        spec = self.spec
        state = layout.stored(entries, spec.state, state)
        prompts = layout.prompts(spec.state)
        latents = state[0][prompts.pages]

        # One matmul makes each key with its shared part, and one makes values of the same width.
        size = max(spec.key_dim + spec.rope.size, spec.value_dim)
        to_keys, to_values = jnp.split(self._maps(), [spec.key_dim], axis=1)
        copying = jnp.eye(size, latents.shape[3], spec.rank - spec.key_dim, q.dtype)
        copying = jnp.where(jnp.arange(size)[:, None] >= spec.key_dim, copying, 0)

        def expanded(maps: jax.Array, *more: jax.Array) -> jax.Array:
            missing = size - maps.shape[1], latents.shape[3] - spec.rank
            w = sum(more, jnp.pad(maps, ((0, 0), (0, missing[0]), (0, missing[1]))))
            rows = latents.reshape(-1, latents.shape[3])
            used = prompts.used[None] * latents.shape[1]
            flat = pk.grouped_matmul(rows, w.reshape(1, -1, w.shape[2]), used, transpose_w=True)
            return flat.reshape(*latents.shape[:2], spec.heads, size)

        padded = jnp.pad(q, ((0, 0), (0, 0), (0, size - q.shape[2])))
        pages = expanded(to_keys, copying[None]), expanded(to_values)
        out = pk.paged_attention(padded, *pages, *prompts.table, layout.q_lengths, scale=spec.scale)

        tokens, decoding = layout.decoding_rows(len(q))
        of_rows, _ = self._absorbing(q[tokens], None, decoding, state)
        return out[..., : spec.value_dim].at[tokens].set(of_rows, mode="drop"), state
