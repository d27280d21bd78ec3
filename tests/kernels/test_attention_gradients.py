import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.attention import vjp
from pallas_kernels.attention.sm90 import backward_fused
from tests.kernels.test_attention import attention, qkv
from tests.support import (
    KERNEL,
    assert_gradient_parity,
    full,
    hopper_only,
    runs_attention,
    same_on_both_tiers,
)


@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize(
    ("shape", "causal"),
    [
        ((1, 1, 5, 2, 2, 64), True),
        ((1, 127, 127, 4, 1, 64), True),
        ((1, 313, 313, 1, 1, 64), True),
        ((1, 129, 200, 1, 1, 96), False),
        ((2, 150, 70, 1, 1, 20), True),
        ((1, 70, 70, 1, 1, 256), True),
        full((1, 4096, 4096, 32, 8, 128), True),
        full((16, 1024, 1024, 12, 12, 64), True),
        full((3, 1000, 2077, 15, 5, 64), True),
        full((3, 2077, 1000, 8, 2, 96), False),
        full((2, 1500, 1500, 8, 2, 192), True),
        full((2, 1500, 1500, 8, 2, 256), False),
    ],
    ids=str,
)
def test_shapes(shape, causal):
    assert_gradient_parity(attention(causal=causal), *qkv(*shape))


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(("causal", "window"), [(True, 90), (False, 50)])
@pytest.mark.parametrize("length", [270, full(3001)])
def test_window(causal, window, length):
    operands = qkv(1, length, length, 1, 1, 64, jnp.float16)
    assert_gradient_parity(attention(causal=causal, window=window, scale=0.3), *operands)


@pytest.mark.slow
@runs_attention
def test_rope_with_its_tables():
    rope = pk.rope_tables(np.arange(90) + 4000, 64)
    assert_gradient_parity(
        lambda q, k, v, rope: pk.flash_attention(q, k, v, True, rope=rope),
        *(*qkv(1, 60, 90, 2, 1, 64), rope),
    )


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize("length", [120, full(2500)])
def test_nan_past_the_lengths_is_harmless(length):
    lengths = jnp.array([5, 0, length - 50])
    valid = (jnp.arange(length)[None] < lengths[:, None])[:, :, None, None]
    operands = [jnp.where(valid, x, jnp.nan) for x in qkv(3, length, length, 1, 1, 64)]
    gradients = assert_gradient_parity(attention(q_lengths=lengths, kv_lengths=lengths), *operands)
    assert not any(jnp.where(valid, 0, each).any() for each in gradients)


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize("length", [260, full(4000)])
def test_segments_with_a_query_that_sees_nothing(length):
    ids = jnp.arange(length)[None] // 110
    attend = attention(causal=True, segment_ids=(ids.at[0, 3].set(-1), ids))
    d_q, _, _ = assert_gradient_parity(attend, *qkv(1, length, length, 1, 1, 64))
    assert not d_q[0, 3].any()


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 4), (4, 0)])
def test_empty(q_len, kv_len):
    gradients = assert_gradient_parity(pk.flash_attention, *qkv(1, q_len, kv_len, 2, 1, 8))
    assert not any(each.any() for each in gradients)


@pytest.mark.slow
@runs_attention
def test_one_key_with_a_very_low_score():
    q = jnp.full((1, 1, 1, 64), 3.5, jnp.float16)
    d_q, d_k, d_v = jax.vjp(attention(implementation=KERNEL), q, -q, q)[1](q)
    np.testing.assert_allclose(np.float32([d_q, d_k, d_v - q]), 0, atol=1e-3)


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(
    "shape",
    [(1, 100, 150, 2, 1, 64), full((64, 256, 256, 6, 6, 64)), full((2, 999, 999, 8, 2, 128))],
    ids=str,
)
def test_dropout_has_the_same_mask_everywhere(shape):
    attend = attention(causal=True, dropout_rate=0.2, dropout_key=jax.random.key(1))
    assert_gradient_parity(attend, *qkv(*shape))


@pytest.fixture
def one_pass(monkeypatch):
    """Lets the one-pass kernel take short sequences, and checks that it ran."""
    calls, kernel = [], backward_fused.gradients
    monkeypatch.setattr(backward_fused, "_FEWEST_KEYS", 1)
    monkeypatch.setattr(
        backward_fused, "gradients", lambda *a, **k: calls.append(0) or kernel(*a, **k)
    )
    vjp.backward.clear_cache()
    yield functools.partial(attention, deterministic=False)
    assert calls


@pytest.mark.sample(1)
@hopper_only
@runs_attention
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 313, 313, 2, 1, 64), {"causal": True}),
        ((1, 70, 256, 1, 1, 20), {}),
        ((1, 270, 200, 1, 1, 64), {"window": 50, "scale": 0.3}),
        ((1, 260, 260, 1, 1, 64), {"segment_ids": np.arange(260)[None] // 110}),
        full((2, 4096, 4096, 32, 8, 64), {"causal": True}),
        full((3, 1000, 5077, 15, 5, 40), {"causal": True, "window": 4500}),
    ],
)
def test_one_pass(one_pass, shape, options):
    assert_gradient_parity(one_pass(**options), *qkv(*shape))


@pytest.mark.slow
@hopper_only
@runs_attention
@pytest.mark.parametrize("lengths", [None, np.array([70, 0, 2])], ids=["ragged", "padded"])
def test_one_pass_gives_no_weight_to_keys_past_the_end(one_pass, lengths):
    q, k, v = qkv(3, 9, 70, 1, 1, 64, jnp.float16)
    ours, two_passes = (
        jax.vjp(attend(kv_lengths=lengths, implementation=KERNEL), q / 4 + 2, k / 4 - 2, v)[1](q)
        for attend in (one_pass, attention)
    )
    for given, expected in zip(ours, two_passes, strict=True):
        np.testing.assert_allclose(given, expected, rtol=2e-3, atol=1e-4, equal_nan=False)


@same_on_both_tiers
def test_dropout_is_unbiased_and_uncorrelated():
    def kept(seed):
        zeros, v = (
            jnp.zeros((2, 256, 2, 256)),
            jnp.eye(256)[None, :, None].repeat(2, 0).repeat(2, 2),
        )
        options = {"dropout_rate": 0.2, "dropout_key": jax.random.key(seed)}
        return np.asarray(
            pk.flash_attention(zeros, zeros, v, implementation="xla", **options) * 256
        )

    mask = kept(0)
    np.testing.assert_allclose(np.unique(mask), [0, 1.25], 1e-3)
    assert mask.mean() == pytest.approx(1, abs=0.005)
    for other in kept(1), *(np.roll(mask, 1, axis) for axis in range(4)):
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 0.01
    corners = (mask - 1) * np.roll(mask - 1, 1, 1)
    assert abs((corners * np.roll(corners, 1, 3)).mean()) < 0.001


@same_on_both_tiers
@pytest.mark.parametrize(
    ("options", "message"),
    [({"dropout_rate": 0.1}, "needs a dropout_key"), ({"dropout_rate": 1}, "below 1, not 1")],
)
def test_bad_dropout(options, message):
    with pytest.raises(ValueError, match=message):
        pk.flash_attention(*qkv(1, 2, 2, 1, 1, 8), **options)


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(
    ("lengths", "causal"),
    [([260, 9, 130], True), ([128, 128, 130], False), full([1500, 700, 1900, 1], False)],
    ids=str,
)
def test_segments_that_fill_whole_blocks(lengths, causal):
    """Those blocks need no mask. The first id comes back, so its blocks have a gap."""
    ids = np.repeat(np.arange(len(lengths)) % 2, lengths)[None]
    attend = attention(causal=causal, segment_ids=ids)
    assert_gradient_parity(attend, *qkv(1, ids.size, ids.size, 1, 1, 72))
