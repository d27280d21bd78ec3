import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.support import (
    assert_parity,
    full,
    normals,
    precise_xla,
    runs_attention,
    same_on_both_tiers,
)


def operands(lengths, capacity, heads, kv_heads, head_dim, dtype=jnp.bfloat16):
    """Past each row's length the cache holds NaN."""
    lengths = jnp.array(lengths)
    cache = (len(lengths), capacity, kv_heads, head_dim)
    q, *caches = normals((len(lengths), heads, head_dim), cache, cache, dtype=dtype)
    valid = (jnp.arange(capacity)[None] < lengths[:, None])[:, :, None, None]
    return q, *(jnp.where(valid, x, jnp.nan) for x in caches), lengths


@pytest.mark.sample(1)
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


def with_new(q, k, v, lengths):
    """The place of the new entry holds NaN too."""
    shape = (len(q), *k.shape[2:])
    stale = (jnp.arange(k.shape[1])[None] == lengths[:, None] - 1)[:, :, None, None]
    new = tuple(normals(shape, shape, dtype=q.dtype, seed=5))
    return q, jnp.where(stale, jnp.nan, k), jnp.where(stale, jnp.nan, v), lengths, new


def step(q, k, v, lengths, new, **options):
    out, *caches = pk.decode_attention(q, k, v, lengths, new=new, **options)
    return out, [jnp.nan_to_num(cache, nan=0.5) for cache in caches]


@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize(
    "case",
    [
        ([0, 1, 129, 200, 201], 200, 4, 2, 64),
        ([257], 3000, 2, 1, 256, jnp.float16),
        ([3], 16, 1, 1, 20),
        full(([700], 1024, 32, 8, 64)),
        full((list(range(2048, 0, -65)), 2048, 32, 8, 128)),
    ],
    ids=lambda case: str(case[1:5]),
)
def test_writes_the_new_entry_and_nothing_else(case):
    q, k, v, lengths, new = with_new(*operands(*case))
    _, caches = assert_parity(functools.partial(step, window=2000), q, k, v, lengths, new)
    for cache, old, entries in zip(caches, (k, v), new, strict=True):
        expected = np.nan_to_num(np.float32(old), nan=0.5)
        for row, length in enumerate(case[0]):
            if 0 < length <= case[1]:
                expected[row, length - 1] = entries[row]
        np.testing.assert_array_equal(np.float32(cache), expected)


@runs_attention
def test_vmap_with_a_new_entry():
    *rest, (k, v) = with_new(*operands([70], 128, 2, 1, 64))
    mapped = jax.vmap(step, (None, None, None, None, (0, None)))
    assert_parity(mapped, *rest, (jnp.stack([k, -k]), v))


@runs_attention
def test_a_scan_over_stacked_caches():
    q, k, v, lengths, new = with_new(*operands([70], 128, 2, 1, 64))

    def layers(q, ks, vs, new):
        return jax.lax.scan(lambda q, kv: step(q, *kv, lengths, new), q, (ks, vs))

    assert_parity(layers, q, jnp.stack([k, -k]), jnp.stack([v, 2 * v]), new)


@same_on_both_tiers
def test_a_new_entry_of_the_wrong_shape():
    q, *rest = operands([7], 16, 4, 2, 8)
    with pytest.raises(ValueError, match=r"each of new must have shape \(1, 2, 8\)"):
        pk.decode_attention(q, *rest, new=(q, q))


@runs_attention
def test_window():
    decode = functools.partial(pk.decode_attention, window=200, scale=0.2)
    assert_parity(decode, *operands([7, 555], 600, 2, 1, 64))


@pytest.mark.slow
@runs_attention
def test_vmap():
    q, *rest = operands([70], 128, 2, 1, 64)
    assert_parity(jax.vmap(pk.decode_attention, (0, None, None, None)), jnp.stack([q, -q]), *rest)


@same_on_both_tiers
def test_the_reference_is_attention_of_the_last_query():
    q, k, v, lengths = operands([6], 16, 4, 2, 8, jnp.float32)
    with precise_xla():
        decoded = pk.decode_attention(q[:, None], k, v, lengths, window=4)
        attended = pk.flash_attention(q[:, None], k[:, :6], v[:, :6], causal=True, window=4)
    np.testing.assert_allclose(decoded, attended, atol=1e-5)
