import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.support import assert_parity, full, normals, runs_attention


def operands(lengths, capacity, heads, kv_heads, head_dim, dtype=jnp.bfloat16):
    """Past each row's length the cache holds NaN."""
    lengths = jnp.array(lengths)
    cache = (len(lengths), capacity, kv_heads, head_dim)
    q, *caches = normals((len(lengths), heads, head_dim), cache, cache, dtype=dtype)
    valid = (jnp.arange(capacity) < lengths[:, None])[:, :, None, None]
    return q, *(jnp.where(valid, x, jnp.nan) for x in caches), lengths


@runs_attention
@pytest.mark.parametrize(
    "case",
    [
        ([5], 128, 9, 3, 64),
        ([0, 1, 313, 400], 400, 8, 2, 128),
        ([2100], 3000, 4, 1, 96),
        ([3], 3000, 1, 1, 20),
        ([0], 3000, 1, 1, 64),
        ([129], 200, 64, 1, 256, jnp.float16),
        full(([32768], 32768, 32, 8, 128)),
        full((list(range(4096, 0, -131)), 4096, 32, 8, 128)),
        full(([700], 1024, 32, 8, 64)),
    ],
    ids=lambda case: str(case[1:5]),
)
def test_reads_only_the_valid_part(case):
    assert_parity(pk.decode_attention, *operands(*case))


@runs_attention
def test_window():
    decode = functools.partial(pk.decode_attention, window=200, scale=0.2)
    assert_parity(decode, *operands([7, 555], 600, 2, 1, 64))


@runs_attention
def test_vmap():
    q, *rest = operands([70], 128, 2, 1, 64)
    assert_parity(jax.vmap(pk.decode_attention, (0, None, None, None)), jnp.stack([q, -q]), *rest)


def test_the_reference_is_attention_of_the_last_query():
    q, k, v, lengths = operands([6], 16, 4, 2, 8, jnp.float32)
    with pk.use_implementation("xla"), jax.default_matmul_precision("highest"):
        decoded = pk.decode_attention(q[:, None], k, v, lengths, window=4)
        attended = pk.flash_attention(q[:, None], k[:, :6], v[:, :6], causal=True, window=4)
    np.testing.assert_allclose(decoded, attended, atol=1e-5)
