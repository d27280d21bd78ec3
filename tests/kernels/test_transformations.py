"""Every differentiable op under JAX's transformations, and against finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.support import (
    KERNEL,
    ON_GPU,
    assert_gradient_parity,
    assert_parity,
    hopper_only,
    lower_for_cuda,
    normals,
    runs_attention,
)

LABELS = np.arange(16).reshape(2, 8)


def attention(q, kv):
    options = {"dropout_rate": 0.25, "dropout_key": jax.random.key(0)}
    return pk.flash_attention(q, kv, -kv, True, rope=pk.rope_tables(np.arange(8), 64), **options)


def experts(x, w):
    chosen, shares = np.int32(LABELS[..., None] + [0, 1]) % 3, x[..., :2]
    return pk.expert_mlp(x, chosen, shares, w / 8, w[:, :32].mT / 8)


def recurrent(x, w):
    y = pk.causal_conv1d(x, w, activation="silu").reshape(2, 8, 2, 8)
    gate = jax.nn.sigmoid(y[..., 0])
    return pk.gated_delta_rule(y, y[:, :, ::-1], y, -gate, gate, normalize_qk=True)


OPS = {
    "gated_delta_rule": (recurrent, (2, 8, 16), (4, 16)),
    "matmul": (lambda x, w: pk.matmul(x, w / 8, w[0], "gelu", x), (2, 8, 64), (64, 64)),
    "gated_matmul": (lambda x, w: pk.gated_matmul(x, w / 8, w.T / 8), (2, 8, 64), (64, 64)),
    "grouped_matmul": (lambda x, w: pk.grouped_matmul(x, w / 8, [3, 9]), (16, 64), (2, 64, 64)),
    "expert_mlp": (experts, (2, 8, 64), (3, 64, 64)),
    "flash_attention": (attention, (1, 8, 2, 64), (1, 8, 1, 64)),
    "rms_norm": (pk.rms_norm, (2, 8, 64), (64,)),
    "layer_norm": (lambda x, scale: pk.layer_norm(x, scale, scale), (2, 8, 64), (64,)),
    "linear_cross_entropy": (
        lambda x, w: pk.linear_cross_entropy(x, w / 8, LABELS),
        (2, 8, 64),
        (64, 64),
    ),
    "conv2d": (
        lambda x, w: pk.conv2d(x, w / 8, 2, bias=w[0, 0, 0], activation="silu"),
        (1, 4, 4, 8),
        (2, 2, 8, 16),
    ),
    "cross_entropy": (
        lambda gate, up: pk.cross_entropy(pk.log_softmax(pk.swiglu(gate, up)), LABELS),
        (2, 8, 64),
        (2, 8, 64),
    ),
}


def each(*names):
    marks = {"flash_attention": runs_attention, "conv2d": hopper_only}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks.get(n, ())) for n in names])


def scalar(function):
    def loss(*operands):
        result = function(*operands)
        return (result.astype(jnp.float32 if result.itemsize < 4 else result.dtype) ** 2).mean()

    return loss


@pytest.mark.sample(1)
@each(*OPS)
def test_finite_differences(name):
    """The kernel's gradient, along itself and a random direction, against float64 XLA's slope."""
    function, *shapes = OPS[name]
    operands, loss = normals(*shapes, dtype=jnp.float16), scalar(function)
    with pk.use_implementation(KERNEL):
        gradients = jax.jit(jax.grad(loss, (0, 1)))(*operands)
    with pk.use_implementation("xla"), jax.enable_x64(True):
        wide, loss = [np.float64(x) for x in operands], jax.jit(loss)
        for i, gradient in enumerate(map(np.float64, gradients)):
            for direction in gradient, np.random.default_rng(i).standard_normal(gradient.shape):
                step = 1e-2 * direction / np.linalg.norm(direction)
                ahead, behind = (
                    loss(*wide[:i], wide[i] + s, *wide[i + 1 :]) for s in (step, -step)
                )
                tolerance = 2e-3 * np.linalg.norm(gradient) * np.linalg.norm(step)
                assert (ahead - behind) / 2 == pytest.approx((gradient * step).sum(), abs=tolerance)


@pytest.mark.slow
@each(
    "matmul",
    "flash_attention",
    "layer_norm",
    "linear_cross_entropy",
    "cross_entropy",
    "gated_delta_rule",
)
def test_vmap_of_grad_with_an_unmapped_operand(name):
    function, x_shape, w_shape = OPS[name]
    gradients = jax.vmap(jax.grad(scalar(function), (0, 1)), (0, None))
    assert_parity(gradients, *normals((2, *x_shape), w_shape))


def layers(x, weights, wrap=lambda layer: layer):
    def layer(x, w):
        return pk.matmul(pk.rms_norm(x, w[0]), w / 8, residual=x), None

    return jax.lax.scan(wrap(layer), x, weights)[0]


@pytest.mark.slow
def test_scan():
    assert_gradient_parity(layers, *normals((8, 64), (2, 64, 64)))


@pytest.mark.sample(1)
@each(*OPS)
def test_remat(name):
    """The simulator cannot differentiate `jax.checkpoint`, so off a GPU this only lowers."""
    function, *shapes = OPS[name]
    gradients = jax.grad(scalar(jax.checkpoint(function)), (0, 1))
    if ON_GPU:
        assert_parity(gradients, *normals(*shapes))
    else:
        assert "dot_general" not in lower_for_cuda(gradients, *normals(*shapes))


@pytest.mark.parametrize("count", [3, 5000])
def test_embedding_sums_a_repeated_id_in_float32(count):
    [table], ids = normals((count, 8)), np.array([-1] + [1] * 1023 + [1, 2, 7000]).reshape(13, 79)
    look_up = functools.partial(pk.embedding, ids=ids)
    rows, pull_back = jax.vjp(look_up, table)
    np.testing.assert_array_equal(np.float32(rows[-1, -3:]), [table[1], table[2], [np.nan] * 8])
    assert pull_back(jnp.ones_like(rows))[0][:, 0].tolist() == [0, 1024, 1] + [0] * (count - 3)
    np.testing.assert_array_equal(jax.jvp(look_up, [table], [table])[1], jnp.nan_to_num(rows))
