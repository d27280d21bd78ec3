"""Biases, masks, soft caps, ALiBi, sinks and the log-sum-exp, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_kernels as pk
from pallas_kernels.promotion import standard_promotion
from tests.kernels.test_attention import qkv
from tests.kernels.test_paged_attention import MIXED, SERVING, paged, step
from tests.support import (
    KERNEL,
    assert_gradient_parity,
    assert_parity,
    full,
    full_size,
    normals,
    precise_xla,
    runs_attention,
    same_on_both_tiers,
)

LARGE = (2, 1000, 1077, 4, 2, 128)


def blocky(*shape):
    """A random mask in which whole blocks are visible or hidden, and some rows see nothing."""
    random = np.random.default_rng(0)
    coarse = random.integers(3, size=(*shape[:-2], 9, 9)).repeat(128, -1).repeat(128, -2)
    mask = random.integers(2, size=shape) < coarse[..., : shape[-2], : shape[-1]]
    mask[..., 5:6, :] = False
    return mask


def per_head(heads):
    return {"alibi_slopes": jnp.linspace(0.01, 0.3, heads), "sinks": jnp.linspace(-1, 3, heads)}


def assert_all_gradients(shape, arrays=None, dtype=jnp.bfloat16, v_dim=None, **options):
    def attend(q, k, v, arrays):
        result = pk.flash_attention(q, k, v, **arrays, **options)
        if not options.get("return_lse"):
            return result
        return result[0], jnp.where(result[1] == -jnp.inf, 9, result[1]).astype(q.dtype)

    q, k, v = qkv(*shape, dtype)
    v = normals((*v.shape[:3], v_dim), dtype=dtype, seed=1)[0] if v_dim else v
    return assert_gradient_parity(attend, q, k, v, arrays or {})


@runs_attention
def test_everything_at_once():
    arrays, options = {"bias": normals((2, 70, 90), seed=2)[0]}, per_head(2)
    options |= {"mask": blocky(2, 70, 90), "softcap": 3, "return_lse": True, "causal": True}
    assert_all_gradients((1, 70, 90, 2, 1, 32), arrays, v_dim=24, **options)


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((2, 70, 75, 2, 1, 32), "..qk", jnp.float32),
        ((2, 70, 75, 2, 1, 32), "b..k", jnp.bfloat16),
        *(full(LARGE, axes, jnp.bfloat16) for axes in (".hqk", "b.qk", "bhqk", "bhq.", ".h..")),
        full(LARGE, ".h.k", jnp.float32),
        full((2, 1077, 1000, 4, 2, 64), "..qk", jnp.float32),
        full((2, 1, 1000, 4, 2, 256), "bhqk", jnp.bfloat16),
        full((2, 500, 500, 4, 2, 256), ".hqk", jnp.bfloat16),
    ],
)
def test_a_bias_that_broadcasts(shape, axes, dtype):
    sizes = {"b": shape[0], "h": shape[3], "q": shape[1], "k": shape[2], ".": 1}
    [bias] = normals(tuple(map(sizes.get, axes)), dtype=dtype, seed=2)
    # Without a sink, a bias that is the same for all keys would have a gradient of zero.
    assert_all_gradients(shape, {"bias": bias}, causal=True, sinks=jnp.full(shape[3], 5.0))


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(
    ("shape", "mask", "options"),
    [
        ((1, 270, 400, 1, 1, 32), (270, 400), {}),
        ((2, 70, 150, 2, 1, 32), (2, 1, 1, 150), {"causal": True}),
        full(LARGE, (1000, 1077), {"window": 500}),
        full(LARGE, (2, 4, 1000, 1077), {"causal": True}),
        full(LARGE, (2, 1, 1, 1077), {"kv_lengths": np.int32([1077, 300])}),
        full(LARGE, (4, 1000, 1), {}),
        full((2, 1077, 1000, 4, 2, 256), (4, 1077, 1000), {"causal": True}),
    ],
)
def test_a_mask_that_broadcasts(shape, mask, options):
    assert_all_gradients(shape, mask=blocky(*mask), return_lse=True, **options)


@pytest.mark.slow
@runs_attention
def test_blocks_that_a_mask_hides_are_not_read():
    (q, k, v), hidden = qkv(1, 9, 384, 1, 1, 32), np.arange(384) // 128 == 1
    out = pk.flash_attention(
        q, k, v.at[:, hidden].set(jnp.nan), mask=~hidden, implementation=KERNEL
    )
    assert jnp.isfinite(out).all()


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(
    "shape",
    [(1, 20, 30, 8, 2, 32), full((2, 500, 577, 32, 8, 128)), full((1, 300, 200, 32, 8, 256))],
    ids=str,
)
def test_slopes_and_sinks(shape):
    """With many heads of similar weight, since the worst of a few errors is a matter of luck."""
    arrays = per_head(shape[3]) | {"sinks": jnp.linspace(2, 3, shape[3])}
    assert_all_gradients(shape, arrays, return_lse=True)


@full_size
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("softcap", "scale"), [(50, None), (2, 0.3)])
def test_soft_caps(softcap, scale, dtype):
    assert_all_gradients(LARGE, dtype=dtype, softcap=softcap, scale=scale, causal=True)


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(
    ("shape", "v_dim"),
    [((1, 70, 70, 1, 1, 192), 128), full((*LARGE[:5], 192), 128), full((*LARGE[:5], 40), 256)],
)
def test_values_of_another_size(shape, v_dim):
    assert_all_gradients(shape, v_dim=v_dim, causal=True)


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize("shape", [(1, 140, 140, 1, 1, 64), full(LARGE)], ids=str)
def test_a_traced_window_and_rope_on_part_of_a_head(shape):
    rope = pk.rope_tables(np.arange(shape[2]), 48)

    def layers(q, k, v):
        def layer(q, window):
            return pk.flash_attention(q, k, v, True, rope=rope, window=window), None

        return jax.lax.scan(layer, q, jnp.array([9999, 30]))[0]

    assert_gradient_parity(layers, *qkv(*shape))


@pytest.mark.slow
@runs_attention
def test_rows_that_a_bias_hides_stay_finite():
    bias = jnp.float32([0, -1e9, -1e20, jnp.finfo(jnp.float32).min, -jnp.inf])[:, None] + np.zeros(
        (5, 8), "f"
    )
    out, pull_back = jax.vjp(
        lambda q, k, v, bias: pk.flash_attention(q, k, v, bias=bias, implementation=KERNEL),
        *(*qkv(1, 5, 8, 1, 1, 32), bias),
    )
    assert all(jnp.isfinite(x).all() for x in (out, *pull_back(out)))
    assert not out[0, 3:].any()


@pytest.mark.slow
@runs_attention
@pytest.mark.parametrize(
    "case",
    [
        (MIXED, 5, 4, 2, 32),
        ([(1, 300), (1, 0)], 0, 4, 2, 32),
        full((SERVING, 77, 32, 8, 128)),
        full(([(1, 3000), (1, 70)], 0, 8, 4, 256)),
    ],
    ids=lambda case: str(case[1:]),
)
def test_paged(case):
    *operands, q_lengths, new = paged(*case)[0]
    q_lengths, options = None if (q_lengths == 1).all() else q_lengths, per_head(case[2])
    assert_parity(lambda *x: step(*x[:-1], q_lengths, x[-1], softcap=3, **options), *operands, new)


@same_on_both_tiers
def test_the_references_are_the_formula():
    (q, k, v), [bias] = map(np.float64, qkv(2, 5, 7, 4, 2, 8)), normals((4, 5, 7), dtype="f")
    mask, terms = blocky(2, 1, 5, 7) | np.eye(5, 7, dtype=bool), per_head(4) | {"softcap": 2}
    slopes, sinks = (np.array(terms[name])[:, None, None] for name in ("alibi_slopes", "sinks"))
    distances = np.arange(2, 7)[:, None] - np.arange(7)

    def formula(bias, mask):
        scores = 2 * np.tanh(np.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2)) / 8**0.5 / 2)
        weights = np.exp(scores + np.array(bias) - slopes * abs(distances)) * mask
        total = weights.sum(3, keepdims=True) + np.exp(sinks)
        out = np.einsum("bhqk,bkhd->bqhd", weights / total, v.repeat(2, 2))
        return out, np.log(total[..., 0]).swapaxes(1, 2)

    x, keys, values = map(jnp.float32, (q, k, v))
    with precise_xla():
        flash = pk.flash_attention(x, keys, values, bias=bias, mask=mask, return_lse=True, **terms)
        last = pk.decode_attention(x[:, -1], keys, values, [7, 7], **terms)
        rows = [[0], [1]], [7, 7], [5, 5]
        chunks = pk.paged_attention(x.reshape(10, 4, 8), keys, values, *rows, **terms)
    causal = formula(0, distances >= 0)[0]
    expected = *formula(bias, mask), causal[:, -1], causal.reshape(10, 4, 8)
    for result, value in zip((*flash, last, chunks), expected, strict=True):
        np.testing.assert_allclose(result, value, atol=1e-5)


@same_on_both_tiers
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((6, 6), {"is_causal": True, "local_window_size": 2, "return_residual": True}),
        ((4, 6), {"is_causal": True, "bias": np.arange(6, dtype="f"), "scale": 0.2}),
        ((6, 6), {"local_window_size": (1, 3), "mask": np.tri(6, k=2, dtype=bool)}),
        (
            (4, 6),
            {"key_value_seq_lengths": np.int32([6, 2]), "query_seq_lengths": np.int32([3, 4])},
        ),
    ],
)
def test_in_place_of_jax_s_own(lengths, options):
    operands = qkv(2, *lengths, 4, 2, 8, jnp.float32)
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        ours, theirs = (
            jax.jit(lambda *x, f=f: f(*x, implementation="xla", **options))(*operands)
            for f in (pk.dot_product_attention, jax.nn.dot_product_attention)
        )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


@same_on_both_tiers
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_as_flax_s_attention_fn(batch):
    [x] = normals((*batch, 5, 16), dtype=jnp.float32)
    with (
        pk.use_implementation("xla"),
        jax.default_matmul_precision("highest"),
        standard_promotion(),
    ):
        ours, theirs = (
            nnx.MultiHeadAttention(2, 16, dropout_rate=0.5, decode=False, rngs=nnx.Rngs(0), **own)
            for own in ({"attention_fn": pk.dot_product_attention}, {})
        )
        options = {"mask": nnx.make_causal_mask(x[..., 0]), "deterministic": True}
        np.testing.assert_allclose(ours(x, **options), theirs(x, **options), atol=1e-5)
        assert (ours(x, deterministic=False) != ours(x, deterministic=True)).any()


@same_on_both_tiers
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": np.zeros((2, 5, 5))}, r"bias must broadcast to .* \(1, 4, 5, 5\)"),
        ({"mask": np.zeros((5, 5))}, "mask must be bool, not float32; a mask that is added"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"sinks": np.zeros(2)}, r"sinks must have shape \(4,\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.flash_attention(*qkv(1, 5, 5, 4, 2, 8), **options)
