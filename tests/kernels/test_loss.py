import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_kernels as pk
from pallas_kernels.loss import chunks
from tests.support import (
    KERNEL,
    assert_gradient_parity,
    assert_parity,
    full,
    full_size,
    normals,
    same_on_both_tiers,
)

BOTH = pytest.mark.parametrize("implementation", ["xla", KERNEL])


def problem(rows, width, vocabulary, transpose_w=False, dtype=jnp.bfloat16):
    x, w = normals(
        (rows, width), (vocabulary, width) if transpose_w else (width, vocabulary), dtype=dtype
    )
    labels = np.random.default_rng(0).integers(vocabulary, size=rows)
    labels[1::5], labels[:1] = -100, vocabulary - 1
    return x, w * 2 * width**-0.5, labels


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("rows", "width", "vocabulary", "transpose_w", "dtype"),
    [
        (1, 64, 65, True, jnp.bfloat16),
        (129, 72, 601, False, jnp.float16),
        full(313, 576, 50257, True, jnp.bfloat16),
        full(16384, 384, 65, True, jnp.bfloat16),
        full(8192, 768, 50257, True, jnp.bfloat16),
        full(2048, 2048, 128256, False, jnp.bfloat16),
    ],
)
def test_shapes(rows, width, vocabulary, transpose_w, dtype):
    x, w, labels = problem(rows, width, vocabulary, transpose_w, dtype)
    loss = functools.partial(pk.linear_cross_entropy, labels=labels, transpose_w=transpose_w)
    assert_parity(loss, x, w)
    assert_gradient_parity(loss, x, w)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [200, 320], ids=["summed in 16 bits", "summed in float32"])
def test_chunks(rows, monkeypatch):
    monkeypatch.setattr(chunks, "choose_chunk_rows", lambda *_: 64)
    x, w, labels = problem(rows, 64, 64)
    assert_gradient_parity(functools.partial(pk.linear_cross_entropy, labels=labels), x, w)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "cap"), [((40, 64, 300), 3), full((2048, 2304, 25001), 30)])
def test_a_soft_cap(shape, cap):
    x, w, labels = problem(*shape)
    loss = functools.partial(pk.linear_cross_entropy, labels=labels, softcap=cap)
    assert_gradient_parity(loss, x, w)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "none"},
        {"reduction": "sum", "z_loss": 0.05},
        {"reduction": "none", "z_loss": 0.05, "label_smoothing": 0.3, "softcap": 3},
        {"label_smoothing": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "shape",
    [(70, 64, 200), (9, 64, 65, True, jnp.float16), full((4099, 768, 50257, True))],
    ids=str,
)
def test_options(options, shape):
    x, w, labels = problem(*shape)
    options = options | {"labels": labels, "transpose_w": len(shape) > 3}
    assert_gradient_parity(functools.partial(pk.linear_cross_entropy, **options), x, w)


@pytest.mark.slow
def test_tiny_cotangents_in_chunks(monkeypatch):
    """In float16 each would be subnormal."""
    monkeypatch.setattr(chunks, "choose_chunk_rows", lambda *_: 64)
    x, w, labels = problem(150, 64, 64, dtype=jnp.float16)
    weights = np.linspace(-1, 1, len(x), dtype=np.float32) * 2**-16

    def d_w(implementation, x, w):
        def total(w):
            options = {"reduction": "none", "implementation": implementation}
            return pk.linear_cross_entropy(x, w, labels, **options) @ weights

        return np.float32(jax.grad(total)(w))

    exact = d_w("xla", np.float32(x), np.float32(w))
    np.testing.assert_allclose(d_w(KERNEL, x, w), exact, atol=np.abs(exact).max() / 500)


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_z_loss_that_cancels_the_probabilities(smoothing):
    """With a log-sum-exp near -100, their factor `1 + 2 * z_loss * lse` is near 0."""
    x, w, labels = problem(8, 64, 300)
    x, w = x.at[:, 0].set(10), w.at[0].set(-10)
    lse = jax.nn.logsumexp(np.float32(x[0]) @ np.float32(w))
    options = {"z_loss": -0.5 / float(lse), "label_smoothing": smoothing}
    loss = functools.partial(pk.linear_cross_entropy, labels=labels, **options)
    assert_gradient_parity(lambda w: loss(x.astype(w.dtype), w), w)


@pytest.mark.slow
def test_logits_far_from_zero():
    """GPT-2's lie near -100, where bfloat16 has steps of a half."""
    x, w, labels = problem(8, 64, 300)
    x, w = x.at[:, 0].set(10), w.at[0].set(-10)
    assert_gradient_parity(lambda w: pk.linear_cross_entropy(x.astype(w.dtype), w, labels), w)


@pytest.mark.slow
def test_the_labels_term_is_rounded_once():
    """With flat logits and a share of 1 / 64, a gradient is almost exactly a stored weight."""
    x, w, labels = problem(64, 64, 2048)
    labels, w = np.abs(labels), w / 8
    gradient = jax.grad(
        functools.partial(pk.linear_cross_entropy, labels=labels, implementation=KERNEL)
    )
    with jax.default_matmul_precision("highest"):
        exact = jax.grad(pk.linear_cross_entropy)(
            np.float32(x), np.float32(w), labels, implementation="xla"
        )
    large = np.abs(exact) > np.abs(exact).max() / 4
    errors = (np.float32(gradient(x, w)) / exact - 1)[large]
    assert np.abs(errors).max() < 1.1 * 2**-8


@pytest.mark.slow
def test_labels_far_below_the_peak():
    """Rows with a loss of hundreds stand among ordinary ones, and among certain ones."""
    x, w, labels = problem(11, 64, 600)
    x = x.at[2].multiply(40).at[9].multiply(8).at[4].set(9 * w[:, labels[4]])
    assert_gradient_parity(functools.partial(pk.linear_cross_entropy, labels=labels), x, w)


@BOTH
@pytest.mark.parametrize(("label", "expected"), [(-100, 0), (-1, np.nan), (64, np.nan)])
def test_labels_that_are_no_class(implementation, label, expected):
    x, w, _ = problem(3, 64, 64)
    loss = functools.partial(pk.linear_cross_entropy, implementation=implementation)
    value, gradient = jax.value_and_grad(loss)(x, w, [label] * 3)
    np.testing.assert_array_equal(value, expected)
    assert label != -100 or not gradient.any()


@same_on_both_tiers
def test_a_wrong_label_spoils_only_its_own_loss():
    x, w, _ = problem(3, 8, 5)
    losses = pk.linear_cross_entropy(x, w, [-100, 5, 4], reduction="none", implementation="xla")
    assert losses[0] == 0 and np.isnan(losses[1]) and losses[2] > 0


def test_operands_that_are_slices():
    """XLA passes a slice without copying it, wherever it starts."""
    x, w, labels = problem(129, 72, 64)
    assert_parity(lambda x, w, labels: pk.linear_cross_entropy(x[1:], w, labels[1:]), x, w, labels)


def test_no_rows():
    assert pk.linear_cross_entropy(*problem(0, 8, 8), implementation=KERNEL) == 0


@full_size
def test_more_than_two_billion_logits():
    x, w, labels = problem(48 * 1024, 768, 50257, transpose_w=True)
    labels[:-1] = -100

    def last_row(implementation, *operands):
        loss = functools.partial(
            pk.linear_cross_entropy, transpose_w=True, implementation=implementation
        )
        return np.float32(jax.jit(jax.grad(loss))(*operands)[-1])

    expected = last_row("xla", x[-1:], w, labels[-1:])
    np.testing.assert_allclose(last_row(KERNEL, x, w, labels), expected, atol=4e-3)


@same_on_both_tiers
def test_the_reference_is_the_formula():
    x, w, labels = problem(6, 8, 5, dtype=jnp.float32)
    logits = np.float64(x) @ np.float64(w)
    losses = [
        np.log(np.exp(row).sum()) - row[i] for row, i in zip(logits, labels, strict=True) if i >= 0
    ]
    with jax.default_matmul_precision("highest"):
        loss = pk.linear_cross_entropy(
            x.reshape(2, 3, 8), w, labels.reshape(2, 3), implementation="xla"
        )
    assert loss == pytest.approx(np.mean(losses), 1e-5)


@same_on_both_tiers
def test_the_options_are_those_of_optax():
    x, w, labels = problem(6, 8, 5, dtype=jnp.float32)
    options = {"softcap": 2, "z_loss": 0.1, "label_smoothing": 0.2, "implementation": "xla"}
    with jax.default_matmul_precision("highest"):
        logits = 2 * jnp.tanh(x @ w / 2)
        losses, total = (
            pk.linear_cross_entropy(
                x.reshape(2, 3, 8), w, labels.reshape(2, 3), reduction=each, **options
            )
            for each in ("none", "sum")
        )
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 5), 0.2)
    expected = optax.softmax_cross_entropy(logits, targets) + 0.1 * jax.nn.logsumexp(logits, 1) ** 2
    expected = np.where(labels < 0, 0, expected).reshape(2, 3)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert total == pytest.approx(expected.sum(), 1e-5)


@same_on_both_tiers
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (functools.partial(pk.linear_cross_entropy, reduction="max"), "mean, sum or none"),
        (functools.partial(pk.linear_cross_entropy, z_loss=-1), "z_loss must be"),
        (functools.partial(pk.linear_cross_entropy, label_smoothing=2), "from 0 to 1"),
        (lambda x, w, labels: pk.linear_cross_entropy(x, w.T, labels), r"w \[D, V\]"),
        (lambda x, w, labels: pk.linear_cross_entropy(x, w, labels[1:]), "labels must have shape"),
        (lambda x, w, labels: pk.linear_cross_entropy(x, w, labels / 2), "must be integers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*problem(4, 8, 5))
