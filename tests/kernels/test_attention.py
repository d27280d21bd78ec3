import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.attention.tiles import pairs_up
from tests.support import (
    KERNEL,
    TARGET,
    assert_parity,
    full,
    hopper_only,
    normals,
    runs_attention,
    same_on_both_tiers,
)

BOTH = pytest.mark.parametrize(
    "implementation", ["xla", pytest.param(KERNEL, marks=runs_attention)]
)


def qkv(batch, q_len, kv_len, heads, kv_heads, head_dim, dtype=jnp.bfloat16):
    kv_shape = (batch, kv_len, kv_heads, head_dim)
    return normals((batch, q_len, heads, head_dim), kv_shape, kv_shape, dtype=dtype)


def attention(**options):
    return functools.partial(pk.flash_attention, **options)


@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1, 1, 64),
        (1, 127, 127, 4, 1, 64),
        (2, 313, 313, 2, 1, 128),
        (1, 129, 400, 2, 2, 96),
        (1, 300, 70, 1, 1, 20),
        (1, 200, 200, 1, 1, 256),
        full((1, 4096, 4096, 32, 8, 128)),
        full((16, 1024, 1024, 12, 12, 64)),
        full((3, 1000, 2077, 15, 5, 64)),
        full((2, 1500, 1500, 8, 2, 192)),
    ],
    ids=str,
)
def test_shapes(shape, causal):
    assert_parity(attention(causal=causal), *qkv(*shape))


@hopper_only
@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize(
    "shape",
    [
        (1, 200, 300, TARGET.sms // 2 + 1, 1, 64),
        full((1, 4608, 4608, 24, 24, 128)),
        full((3, 1000, 77, 9, 3, 20)),
        full((5, 250, 1100, 16, 4, 256)),
    ],
    ids=str,
)
def test_pairs_of_thread_blocks_share_their_keys(shape):
    assert pairs_up(shape[0] * shape[3], shape[1], TARGET.sms)
    assert_parity(attention(return_lse=True), *qkv(*shape))


@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize(("causal", "window"), [(True, 1), (True, 150), (False, 100)])
@pytest.mark.parametrize("length", [450, full(3001)])
def test_window(causal, window, length):
    operands = qkv(1, length, length, 1, 1, 64, jnp.float16)
    assert_parity(attention(causal=causal, window=window, scale=0.3), *operands)


@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize("head_dim", [24, 64, 96, 128])
def test_rope(head_dim):
    rope = pk.rope_tables(np.arange(2 * 150).reshape(2, 150) + 3796, head_dim)
    assert_parity(attention(causal=True, rope=rope), *qkv(2, 100, 150, 2, 1, head_dim))


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize("length", [300, full(2500)])
def test_nan_past_the_lengths_is_harmless(length):
    lengths = jnp.array([5, 0, length - 100])
    valid = (jnp.arange(length)[None] < lengths[:, None])[:, :, None, None]
    operands = [jnp.where(valid, x, jnp.nan) for x in qkv(3, length, length, 1, 1, 64)]
    out = assert_parity(attention(q_lengths=lengths, kv_lengths=lengths), *operands)
    assert not jnp.where(valid, 0, out).any()


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize("length", [400, full(4000)])
def test_segments(length):
    ids = jnp.stack([jnp.arange(length) // 170, jnp.arange(length) % 3])
    assert_parity(attention(causal=True, segment_ids=ids), *qkv(2, length, length, 1, 1, 64))


@BOTH
def test_editing_one_document_leaves_the_next_alone(implementation):
    ids = jnp.array([[0] * 30 + [1] * 50])
    attend = attention(causal=True, segment_ids=ids, implementation=implementation)
    operands = qkv(1, 80, 80, 1, 1, 64)
    before, after = attend(*operands), attend(*(x.at[:, :30].multiply(-2) for x in operands))
    assert (before[:, 30:] == after[:, 30:]).all()
    assert (before[:, :30] != after[:, :30]).any()


@BOTH
def test_a_query_that_sees_nothing_gives_zeros(implementation):
    ids = jnp.array([[0, 7, 0]]), jnp.zeros((1, 5), int)
    out = pk.flash_attention(
        *qkv(1, 3, 5, 1, 1, 64), segment_ids=ids, implementation=implementation
    )
    assert out[0].any(axis=(1, 2)).tolist() == [True, False, True]


@BOTH
def test_fewer_queries_are_the_last_rows(implementation):
    q, k, v = qkv(1, 5, 5, 2, 1, 64)
    attend = attention(causal=True, implementation=implementation)
    np.testing.assert_allclose(np.float32(attend(q[:, 3:], k, v)), attend(q, k, v)[:, 3:], 1e-2)


@runs_attention
def test_one_key_with_a_very_low_score():
    q = jnp.full((1, 1, 1, 64), 3.5, jnp.float16)
    assert (assert_parity(pk.flash_attention, q, -q, q) == q).all()


@pytest.mark.slow
@runs_attention
def test_vmap():
    q, k, v = qkv(1, 20, 20, 2, 1, 64)
    assert_parity(jax.vmap(attention(causal=True), (0, None, None)), jnp.stack([q, -q]), k, v)


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 4), (4, 0)])
def test_empty(q_len, kv_len):
    out = pk.flash_attention(*qkv(1, q_len, kv_len, 2, 1, 8), implementation=KERNEL)
    np.testing.assert_array_equal(out, np.zeros((1, q_len, 2, 8)))


@same_on_both_tiers
def test_the_reference_agrees_with_jax():
    q, k, v = qkv(2, 9, 9, 4, 2, 8, jnp.float32)
    with jax.default_matmul_precision("highest"):
        ours = pk.flash_attention(q, k, v, causal=True, window=4, implementation="xla")
        theirs = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(3, 0))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@same_on_both_tiers
def test_rope_angles_are_float32():
    cos, sin = pk.rope_tables(np.array([4095]), 64)
    angles = 4095 * 10_000.0 ** -(np.arange(32) / 32)
    np.testing.assert_allclose(
        np.array(cos[0]) + 1j * np.array(sin[0]), np.exp(1j * angles), atol=1e-3
    )


@same_on_both_tiers
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k: pk.flash_attention(q[:, :, :3], k, k), "3 heads are no multiple of 2"),
        (lambda q, k: pk.flash_attention(q, k, q), "v must have shape"),
        (lambda q, k: pk.flash_attention(q, k, k, window=0), "at least 1"),
        (lambda q, k: pk.flash_attention(q, k, k, rope=pk.rope_tables([0], 8)), "rope's cos"),
        (lambda q, k: pk.flash_attention(q, k, k, segment_ids=q[..., 0, 0]), "must be integers"),
        (lambda q, k: pk.decode_attention(q, k, k, [1]), "one a row"),
        (lambda q, k: pk.decode_attention(q[:, 0], k, k, [1, 2]), "lengths must have shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*qkv(1, 5, 5, 4, 2, 8)[:2])
