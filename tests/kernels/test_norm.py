import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.support import KERNEL, assert_gradient_parity, assert_parity, full, normals

SHAPES = pytest.mark.parametrize(
    "shape",
    [
        (1, 960),
        (1, 2048),
        (2, 7, 576),
        (5, 77),
        (3, 5000),
        (2, 16384),
        full((32768, 4096)),
        full((65535, 768)),
    ],
    ids=str,
)


@pytest.mark.sample(1)
@SHAPES
def test_rms_norm(shape):
    assert_parity(pk.rms_norm, *normals(shape, shape[-1:]))


@pytest.mark.parametrize("norm", [pk.rms_norm, pk.layer_norm])
def test_no_scale(norm):
    [x] = normals((2, 7, 64))
    np.testing.assert_array_equal(norm(x, None), norm(x, jnp.ones(64, x.dtype)))


@pytest.mark.sample(1)
@SHAPES
def test_layer_norm_with_residual(shape):
    x, scale, bias, residual = normals(shape, shape[-1:], shape[-1:], shape)
    _, total = assert_parity(
        lambda x, scale, bias, residual: pk.layer_norm(x, scale, bias, residual=residual),
        *(x + 3, scale, bias, residual),
    )
    assert (total == (x + 3) + residual).all()


@pytest.mark.sample(1)
@pytest.mark.parametrize("norm", [pk.rms_norm, pk.layer_norm])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_huge_activations_do_not_overflow(norm, dtype):
    x, scale = normals((4, 576), (576,), dtype=dtype)
    assert_gradient_parity(norm, x.at[:, 5].set(30_000), scale)


GRADIENT_SHAPES = pytest.mark.parametrize(
    "shape",
    [
        *((1, 960), (2, 7, 576), (90, 77), (3, 5000), (9, 9004)),
        *map(full, ((32768, 4096), (65535, 768), (999, 8192), (999, 16384))),
    ],
    ids=str,
)


@pytest.mark.sample(1)
@GRADIENT_SHAPES
def test_rms_norm_gradients(shape):
    assert_gradient_parity(pk.rms_norm, *normals(shape), *normals(shape[-1:], dtype=jnp.float32))


@pytest.mark.sample(1)
@GRADIENT_SHAPES
def test_layer_norm_gradients_with_residual(shape):
    x, residual = normals(shape, shape)
    assert_gradient_parity(
        lambda x, scale, bias, residual: pk.layer_norm(x, scale, bias, residual=residual),
        *(x + 3, *normals(shape[-1:], shape[-1:]), residual),
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize("shape", [(3, 5, 576), (2, 2, 3, 40), full((4, 4099, 3072))], ids=str)
def test_a_scale_and_a_shift_for_each_sample(shape):
    each = shape[0], *[1] * (len(shape) - 2), shape[-1]
    x, scale, shift = normals(shape, each, each)
    assert_gradient_parity(pk.layer_norm, x, scale, shift)
    alone = pk.layer_norm(x[1], scale[1].ravel(), shift[1].ravel(), implementation="xla")
    together = pk.layer_norm(x, scale, shift, implementation="xla")[1]
    np.testing.assert_allclose(np.float32(together), np.float32(alone), 1e-2, 1e-2)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("shape", "per_row", "interleaved"),
    [
        ((2, 5, 3, 128), False, True),
        ((2, 5, 3, 24), True, False),
        ((1, 7, 2, 6), True, True),
        ((1, 7, 2, 6), False, False),
        full((2, 1001, 24, 128), True, False),
    ],
    ids=str,
)
def test_rms_norm_with_rope(shape, per_row, interleaved):
    positions = np.arange(shape[0] * shape[1]).reshape(shape[:2])
    rope = pk.rope_tables(positions if per_row else positions[-1], shape[-1])
    x, scale = normals(shape, shape[-1:])

    def fused(x, scale, rope):
        return pk.rms_norm(x, scale, rope=rope, interleaved=interleaved)

    assert_gradient_parity(fused, x, scale, rope)
    with pk.use_implementation("xla"):
        x = x.astype(jnp.float32)
        apart = pk.apply_rope(pk.rms_norm(x, scale), rope, interleaved=interleaved)
        np.testing.assert_allclose(fused(x, scale, rope), apart, atol=1e-5)


def test_rope_over_several_axes_with_interleaved_pairs():
    positions, [x] = np.array([[2, 7], [5, 0]]), normals((1, 2, 1, 6), dtype=jnp.float32)
    rotated = pk.apply_rope(x, pk.rope_tables(positions, (2, 4), 100.0), interleaved=True)
    angles = np.array([[2, 7, 0.7], [5, 0, 0]])[:, None]
    expected = np.array(x).view(np.complex64) * np.exp(1j * angles)
    np.testing.assert_allclose(np.array(rotated).view(np.complex64), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"for 3 axes, positions must be \[..., 3\]"):
        pk.rope_tables(positions, (2, 2, 2))


@pytest.mark.slow
def test_vmap():
    assert_parity(jax.vmap(pk.rms_norm, (0, None)), *normals((2, 4, 128), (128,)))


def test_empty():
    assert pk.rms_norm(*normals((0, 8), (8,)), implementation=KERNEL).shape == (0, 8)


def test_the_references_are_the_formulas():
    x, scale, bias = map(np.asarray, normals((3, 8), (8,), (8,), dtype=jnp.float32))
    centred = x - x.mean(1, keepdims=True)
    with pk.use_implementation("xla"):
        rms, layer = pk.rms_norm(x, scale, 0.5), pk.layer_norm(x, scale, bias, 0.5)
    np.testing.assert_allclose(rms, x / np.sqrt((x**2).mean(1)[:, None] + 0.5) * scale, 1e-4)
    np.testing.assert_allclose(
        layer, centred / np.sqrt(x.var(1)[:, None] + 0.5) * scale + bias, 1e-4
    )


def test_bad_arguments():
    x, scale = normals((2, 20_000), (20_000,))
    with pytest.raises(ValueError, match=r"scale must have shape \(20000,\)"):
        pk.rms_norm(x, scale[:5])
    with pytest.raises(ValueError, match="widths up to 16384"):
        pk.rms_norm(x, scale, implementation=KERNEL)


@pytest.mark.sample(1)
@pytest.mark.parametrize("norm", [pk.rms_norm, pk.layer_norm])
def test_keeping_x_for_a_skip_connection(norm):
    x, scale = normals((9, 200), (200,))
    assert_gradient_parity(lambda x, scale: norm(x, scale, keep=True), x, scale)
    np.testing.assert_array_equal(norm(x, scale, keep=True, implementation=KERNEL)[1], x)


@pytest.mark.parametrize("shape", [(5, 72), full((3000, 2560))], ids=str)
def test_a_skip_connection_after_the_norm(shape):
    def end_branch(x, scale, skip):
        return pk.rms_norm(x, scale, skip=skip)

    x, scale, skip = normals(shape, shape[1:], shape)
    assert_gradient_parity(end_branch, x, scale, skip)
    with pk.use_implementation("xla"):
        np.testing.assert_array_equal(end_branch(x, scale * 0, skip), skip)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("shape", "rotated", "scales"),
    [
        ((2, 3, 4, 24), 12, ()),
        ((1, 5, 4, 32), 32, (32, 32)),
        ((2, 3, 4, 16), 16, (64, 32)),
        full((2, 333, 32, 128), 128, (128, 128)),
        full((1, 1, 8, 256), 256, (256, 256)),
        full((2, 333, 40, 128), 128, (5120, 2560)),
        full((2, 333, 24, 128), 96, ()),
        full((1, 1, 32, 96), 96, ()),
    ],
    ids=str,
)
def test_rotate_qk(shape, rotated, scales):
    def rotate(q, k, *scales):
        rope = pk.rope_tables(np.arange(shape[1]) + 4000, rotated)
        return pk.rotate_qk(q, k, rope, norm=(*scales, 1e-3) if scales else None)

    operands = normals(shape, (*shape[:2], shape[2] // 2, shape[3]), *zip(scales))
    assert_parity(rotate, *operands)
    assert_gradient_parity(rotate, *operands)
