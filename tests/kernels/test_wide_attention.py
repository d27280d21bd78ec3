"""Heads above 256, and latent pages."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.attention.common import cascade
from pallas_kernels.testing import with_gradients
from tests.kernels.test_paged_attention import MIXED, SERVING, assert_written, paged, step
from tests.support import (
    assert_gradient_parity,
    assert_parity,
    full,
    hopper_only,
    lower_for_cuda,
    normals,
    runs_attention,
    same_on_both_tiers,
)


def qkv(batch, q_len, kv_len, heads, kv_heads, head_dim, v_dim):
    keys = batch, kv_len, kv_heads
    return normals((batch, q_len, heads, head_dim), (*keys, head_dim), (*keys, v_dim))


@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 70, 70, 1, 1, 264, 264), {"causal": True}),
        ((1, 130, 130, 2, 1, 512, 512), {"causal": True}),
        ((1, 70, 200, 1, 1, 320, 100), {"window": 50, "softcap": 5.0, "sinks": np.float32([2])}),
        ((1, 70, 70, 1, 1, 192, 128), {"causal": True}),
        full((1, 4096, 4096, 32, 4, 512, 512), {"causal": True}),
        full(
            (3, 1000, 2077, 6, 2, 512, 512), {"segment_ids": np.arange(6231).reshape(3, -1) // 700}
        ),
        full((2, 1500, 999, 8, 1, 384, 448), {"dropout_rate": 0.1}),
        full((2, 2000, 2000, 16, 16, 192, 128), {"causal": True}),
    ],
    ids=lambda value: str(value if isinstance(value, tuple) else list(value)),
)
def test_flash_attention_with_gradients(shape, options):
    attend = functools.partial(pk.flash_attention, dropout_key=jax.random.key(1), **options)
    assert_gradient_parity(attend, *qkv(*shape))


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize("length", [80, full(1500)])
def test_nan_past_the_lengths_with_rope_and_a_bias(length):
    lengths = jnp.array([5, length - 10])
    valid = (jnp.arange(length)[None] < lengths[:, None])[:, :, None, None]
    operands = [jnp.where(valid, x, jnp.nan) for x in qkv(2, length, length, 1, 1, 320, 320)]
    options = {"q_lengths": lengths, "kv_lengths": lengths}
    options["rope"] = pk.rope_tables(np.arange(length), 64)

    def attend(q, k, v, bias):
        return pk.flash_attention(q, k, v, bias=bias, **options)

    assert_gradient_parity(attend, *operands, *normals((length, length)))


@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize(
    ("case", "value_dim"),
    [
        (([(1, 200), (1, 0)], 0, 128, 1, 576), 512),
        (([(1, 70), (70, 131)], 3, 2, 1, 512), None),
        (([(1, 70), (9, 66)], 2, 1, 1, 320), 256),  # The sampled case: it decodes and prefills.
        (([(4, 70), (1, 3)], 1, 3, 1, 48), 32),
        full((MIXED, 200, 20, 1, 576), 512),
        full((SERVING, 77, 20, 1, 576), 512),
        full((SERVING, 0, 16, 2, 512, 128, jnp.float16), None),
        full(([(1, 8192)] * 3 + [(1, 777)], 0, 128, 1, 576), 512),
        full(([(1, 30_000)], 0, 32, 4, 512), None),
    ],
    ids=lambda case: str(case[1:5] if isinstance(case, tuple) else case),
)
def test_pages(case, value_dim):
    (q, k, v, table, kv_lengths, q_lengths, new), _, after = paged(*case)
    lengths = kv_lengths, None if q_lengths.max() == 1 else q_lengths
    if value_dim:
        v, new, after = None, (new[0], None), after[:1]

    def attend(q, k, v, new):
        return step(q, k, v, table, *lengths, new, value_dim=value_dim)

    out, pages = assert_parity(attend, q, k, v, new)
    assert_written(pages, after)
    assert out.shape == (*q.shape[:2], value_dim or q.shape[2])
    assert not np.float32(out[len(out) - case[1] :]).any()


@pytest.mark.slow
@hopper_only
@runs_attention
@pytest.mark.parametrize(
    ("case", "value_dim"),
    [
        (([(1, 400), (7, 9), (1, 70)], 1, 3, 1, 320), 256),
        (([(1, 330), (9, 9)], 0, 4, 2, 264), None),
        full(([(1, 9000), (1, 0), (700, 900), *SERVING[:99], (1, 20_001)], 5, 20, 1, 576), 512),
        full(([(1, 5000), *[(1, 70), (1, 0)] * 40], 0, 128, 1, 576), 512),
        full(([(1, 9000), (300, 300), (1, 3000)], 0, 16, 2, 512), None),
    ],
    ids=lambda case: str(case[1:5] if isinstance(case, tuple) else case),
)
def test_a_cascade_spreads_long_rows(case, value_dim, monkeypatch):
    monkeypatch.setattr(cascade, "_LEAST_KEYS", 128)
    (q, k, v, table, kv_lengths, q_lengths, new), _, after = paged(*case)
    lengths = kv_lengths, None if q_lengths.max() == 1 else q_lengths
    if value_dim:
        v, new, after = None, (new[0], None), after[:1]
    options = {"value_dim": value_dim, "sinks": np.linspace(0, 6, q.shape[1], dtype=np.float32)}

    def attend(q, k, v, new):
        return step(q, k, v, table, *lengths, new, cascade=True, **options)

    assert_written(assert_parity(attend, q, k, v, new)[1], after)


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(("heads", "head_dim"), [(2, 512), (96, 64)])
def test_a_contiguous_cache_with_a_window_and_sinks(heads, head_dim):
    q, k, v, new = normals((2, heads, head_dim), *[(2, 200, 1, head_dim)] * 2, (2, 1, head_dim))
    options = {"window": 90, "sinks": np.linspace(0, 6, heads, dtype=np.float32)}

    def attend(q, k, v, new):
        return pk.decode_attention(q, k, v, np.int32([170, 9]), new=(new, -new), **options)

    assert_parity(attend, q, k, v, new)


@same_on_both_tiers
def test_latent_values_are_the_start_of_the_keys():
    (q, _, _, *rows, _), _, after = paged(MIXED, 3, 4, 1, 24, 64, jnp.float32)
    with pk.use_implementation("xla"):
        latent = pk.paged_attention(q, jnp.asarray(after[0]), None, *rows, value_dim=16)
        whole = pk.paged_attention(q, *jnp.asarray(after[[0, 0]]), *rows)
    np.testing.assert_allclose(latent, whole[..., :16], atol=1e-6)


@same_on_both_tiers
@pytest.mark.parametrize(
    ("has_values", "value_dim", "message"),
    [
        (True, 8, "either v_pages or value_dim"),
        (False, None, "either v_pages or value_dim"),
        (False, 24, "1 to the keys' 16"),
        (False, 8, "None for its values"),
    ],
)
def test_bad_latent_arguments(has_values, value_dim, message):
    q, k, v, *others = paged([(4, 9)], 0, 2, 1, 16)[0]
    with pytest.raises(ValueError, match=message):
        step(q, k, v if has_values else None, *others, value_dim=value_dim)


@pytest.mark.slow
@same_on_both_tiers
def test_a_small_shared_memory_leaves_the_gradient_to_xla():
    q, k, v = qkv(1, 70, 70, 1, 1, 512, 512)
    with pytest.warns(UserWarning, match="heads of 512 need more than this GPU's 99 KiB"):
        text = lower_for_cuda(with_gradients(pk.flash_attention), q, q, k, v, capability=8.9)
    assert "mma_flash_attention" in text and "attention_dq" not in text
