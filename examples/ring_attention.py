"""Causal attention over a sequence that is split among devices, from `return_lse`.

    JAX_NUM_CPU_DEVICES=4 python examples/ring_attention.py

Each device keeps its queries while the keys and values go round the ring. Two results over
different keys merge exactly, each weighted by its share of the softmax's total.
"""

import jax
import jax.numpy as jnp

import pallas_kernels as pk

AXIS = "sequence"
SPLIT = jax.P(None, AXIS)


@jax.jit
@jax.shard_map(in_specs=SPLIT, out_specs=SPLIT)
def ring_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    count = jax.lax.axis_size(AXIS)
    index = jax.lax.axis_index(AXIS)
    out, lse = pk.flash_attention(q, k, v, causal=True, return_lse=True)
    out = out.astype(jnp.float32)
    for distance in range(1, count):
        k, v = jax.lax.ppermute((k, v), AXIS, [(i, (i + 1) % count) for i in range(count)])
        # Keys that have come round from later in the sequence are hidden, and so are skipped.
        visible = jnp.full(len(k), jnp.where(distance <= index, k.shape[1], 0))
        part, part_lse = pk.flash_attention(q, k, v, kv_lengths=visible, return_lse=True)
        share = jax.nn.sigmoid(part_lse - lse)[..., None]
        out = out + share * (part.astype(jnp.float32) - out)
        lse = jnp.logaddexp(lse, part_lse)
    return out.astype(q.dtype)


if __name__ == "__main__":
    shape = 3, 1, 256 * jax.device_count(), 4, 64
    q, k, v = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    plain = pk.flash_attention(q, k, v, causal=True)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), (AXIS,))):
        result = jax.device_get(ring_attention(*jax.device_put((q, k, v), SPLIT)))
    print(f"The largest difference from plain attention is {float(abs(plain - result).max()):.3f}")
