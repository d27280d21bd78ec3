import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.experts.order import order_of
from tests.support import (
    KERNEL,
    assert_gradient_parity,
    assert_parity,
    full,
    normals,
    same_on_both_tiers,
)


def layer(tokens, width, hidden, experts, k, dtype=jnp.bfloat16):
    """The last expert gets no token, and the first gets every one."""
    shapes = (tokens, width), (experts, 2 * hidden, width), (experts, width, hidden)
    x, gate_up, down = normals(*shapes, dtype=dtype)
    random = np.random.default_rng(0)
    chosen = np.argsort(random.random((tokens, experts - 1)) * np.arange(experts - 1).clip(0, 1))
    shares = random.dirichlet([1] * k, tokens).astype(np.float32)
    return chosen[:, :k], (x, jnp.asarray(shares), gate_up * width**-0.5, down * hidden**-0.5)


def with_everything(chosen, x, shares, gate_up, down, scale, *biases):
    options = {"biases": biases, "swiglu_limit": 1.5, "residual": x, "norm": (scale, 1e-5)}
    return pk.expert_mlp(x, chosen, shares, gate_up, down, **options)


def extras(x, gate_up):
    return normals(x.shape[1:], (len(gate_up), gate_up.shape[1]), (len(gate_up), x.shape[1]))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 64, 32, 4, 2),
        (70, 72, 40, 4, 2),
        (9, 64, 64, 9, 1),
        full((1000, 2048, 768, 32, 8)),
        full((4500, 576, 1024, 4, 2)),
        full((32, 2880, 2880, 8, 4)),
    ],
    ids=str,
)
def test_result_and_gradients(sizes):
    chosen, operands = layer(*sizes)
    gradients = assert_gradient_parity(lambda x, *rest: pk.expert_mlp(x, chosen, *rest), *operands)
    assert not any(np.asarray(each)[-1].any() for each in gradients[2:])


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(20, 64, 72, 4, 3), full((700, 576, 320, 16, 4))], ids=str)
def test_gpt_oss_with_ids_out_of_range(sizes):
    chosen, (x, shares, gate_up, down) = layer(*sizes)
    chosen[3], chosen[4, 1], chosen[5, 0] = -1, 99, chosen[5, 1]
    # No gate lies near its clamp, where rounding would decide whether it has a gradient.
    scale, bias, other = extras(x, gate_up)
    operands = (
        x,
        shares,
        gate_up / 16,
        down,
        scale,
        jnp.where(bias > 1, 3, bias.clip(-0.5, 0.5)),
        other,
    )
    assert_gradient_parity(functools.partial(with_everything, chosen), *operands)


SCHEMES = [None, (4, 32), ("fp4", 32), (8, None), ("fp8", None)]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "sizes",
    [
        (11, 96, 64, 4, 2),
        pytest.param((1, 96, 32, 4, 3), marks=same_on_both_tiers),
        pytest.param((1, 64, 96, 4, 2), marks=same_on_both_tiers),
        full((1, 2048, 768, 16, 8)),
        full((300, 2880, 2880, 5, 4)),
    ],
    ids=str,
)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_inference(scheme, sizes):
    chosen, (x, shares, *weights) = layer(*sizes)
    others = extras(x, weights[0])
    weights[1] = weights[1].at[-1].set(jnp.nan)
    if scheme:
        weights = [pk.quantize(w.mT, *scheme, symmetric=scheme[0] != 4) for w in weights]
    assert_parity(functools.partial(with_everything, chosen), x, shares, *weights, *others)


@pytest.mark.slow
def test_the_gradient_through_packed_weights():
    chosen, (x, shares, *weights) = layer(9, 64, 32, 3, 2)
    weights = [pk.quantize(w.mT, 4, 32) for w in weights]

    def mix(x, shares):
        return pk.expert_mlp(x, chosen, shares, *(w.astype(x.dtype) for w in weights))

    assert_gradient_parity(mix, x, shares)


@same_on_both_tiers
def test_the_reference_is_the_definition():
    chosen, (x, shares, gate_up, down) = layer(5, 6, 3, 4, 2, jnp.float32)
    gate, up = np.split(np.einsum("tw,tkhw->tkh", x, gate_up[chosen]), 2, axis=2)
    expected = np.einsum("tk,tkh,tkwh->tw", shares, gate.clip(0) * up, down[chosen])
    with jax.default_matmul_precision("highest"):
        result = pk.expert_mlp(x, chosen, shares, gate_up, down, "relu", implementation="xla")
    np.testing.assert_allclose(result, expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"gate_up must have shape \(4, 6, 6\)"):
        pk.expert_mlp(x, chosen, shares, gate_up[:, :4], down)


@same_on_both_tiers
def test_the_order_is_that_of_a_stable_sort():
    chosen = np.random.default_rng(0).integers(-1, 8, (211, 3), np.int32)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        order = jax.jit(order_of, static_argnums=1)(chosen, 7)
    valid = np.flatnonzero((chosen >= 0) & (chosen < 7))
    expected = valid[np.argsort(chosen.ravel()[valid], kind="stable")]
    assert order.choices[: order.ends[-1]].tolist() == expected.tolist()
    assert np.ravel(order.places)[expected].tolist() == list(range(len(valid)))


@same_on_both_tiers
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("shape", "k", "normalize"),
    [
        ((1, 128), 8, True),
        ((2, 9, 40), 3, False),
        ((5,), 5, True),
        full((3000, 128), 8, True),
        full((999, 8), 2, False),
    ],
)
def test_choosing(shape, k, normalize):
    logits = normals(shape)[0].astype(jnp.float32).at[..., 1].set(-jnp.inf)
    logits = jnp.round(logits * 4) + 0.125  # There are many ties.
    choose = functools.partial(pk.choose_experts, k=k, normalize=normalize)
    best = np.argsort(-np.asarray(logits), kind="stable")[..., :k]
    np.testing.assert_array_equal(choose(logits, implementation=KERNEL)[0], best)
    assert_gradient_parity(lambda logits: choose(logits)[1], logits)


@same_on_both_tiers
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("shape", "k", "groups", "normalize"),
    [((9, 24), 3, (4, 2), True), ((1, 64), 4, (1, 1), False), full((3000, 256), 8, (8, 4), True)],
)
def test_choosing_by_sigmoids_with_a_bias_and_groups(shape, k, groups, normalize):
    logits, bias = normals(shape, shape[1:], dtype=jnp.float32)
    options = {"normalize": normalize, "bias": bias / 4, "groups": groups, "scale": 2.5}
    choose = functools.partial(pk.choose_experts, k=k, sigmoid=True, **options)
    sigmoids = 1 / (1 + np.exp(-np.float64(logits)))
    scores = (sigmoids + np.asarray(bias) / 4).reshape(len(logits), groups[0], -1)
    ratings = np.sort(scores)[:, :, -2:].sum(axis=2)
    scores[ratings < np.sort(ratings)[:, [-groups[1]]]] = -np.inf
    best = np.argsort(-scores.reshape(shape))[:, :k]
    wanted = np.take_along_axis(sigmoids, best, axis=1)
    chosen, shares = choose(logits, implementation=KERNEL)
    np.testing.assert_array_equal(chosen, best)
    np.testing.assert_allclose(shares, 2.5 * wanted / wanted.sum(1)[:, None] ** normalize, 1e-5)
    assert_gradient_parity(lambda logits: choose(logits)[1], logits)
    with pytest.raises(ValueError, match="equal groups"):
        choose(logits, groups=(5, 1))


@same_on_both_tiers
def test_nan_logits_still_choose_distinct_experts():
    logits = jnp.array([[1, jnp.nan, 2, jnp.nan], [jnp.nan] * 4])
    chosen, shares = pk.choose_experts(logits, 3, implementation=KERNEL)
    assert chosen.tolist() == [[1, 3, 2], [0, 1, 2]]
    assert np.isnan(shares).all()
