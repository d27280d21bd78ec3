"""`quantize_x`: the kernel that rounds rows, and the 8-bit GEMM with each epilogue."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.matmul.quantized import activations
from pallas_kernels.promotion import standard_promotion
from tests.kernels.test_quant_matmul import quantized
from tests.support import (
    KERNEL,
    ON_GPU,
    TARGET,
    assert_gradient_parity,
    assert_parity,
    full,
    hopper_only,
    normals,
)

pytestmark = hopper_only


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("shape", "norm_arrays"),
    [((9, 100), 0), ((5, 576), 1), ((3, 1100), 2), ((2, 18_944), 0), full((2048, 4096), 1)],
)
@pytest.mark.parametrize("bits", [8, "fp8"])
def test_rows_get_the_codes_that_quantize_gives(bits, shape, norm_arrays):
    x, *affine = normals((1, *shape), *[shape[1:]] * norm_arrays)
    x = x.at[0, 0].set(0).at[0, 1, -1].set(30_000)
    got = standard_promotion()(activations.quantize)(x, *affine, bits=bits, eps=1e-5, target=TARGET)
    wide = [each.astype(jnp.float32) for each in (x, *affine)]
    norms = lambda x, **_: x, pk.rms_norm, pk.layer_norm
    rows = norms[norm_arrays](*wide, eps=1e-5, implementation="xla")
    expected = pk.quantize(rows, bits, None, axis=-1)
    np.testing.assert_allclose(got.scales, expected.scales, 1e-5)
    ours, theirs = (np.float32(each.codes) for each in (got, expected))
    assert (ours != theirs).mean() < 0.01  # Ties may go either way.
    np.testing.assert_allclose(ours, theirs, *((0, 1) if bits == 8 else (1 / 8, 2**-9)))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 64, 8), (70, 2200, 75), full(128, 14336, 4096), full(2048, 18944, 3584)],
)
@pytest.mark.parametrize("scheme", ["int8", "fp8", "fp8 by 128"])
def test_with_an_epilogue(scheme, m, k, n):
    def product(x, w, bias, residual):
        return pk.quant_matmul(x, w, bias, "relu", residual, quantize_x=True)

    x, *others = normals((m, k), (n,), (m, n))
    assert_parity(product, x, quantized((k, n), scheme), *others)


@pytest.mark.sample(1)
@pytest.mark.parametrize("m", [70, full(256), full(2000)])
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int8 by 64"])
def test_gated_and_qkv_after_a_norm(scheme, m):
    k, heads, head_dim = (4096, (32, 8, 8), 128) if ON_GPU else (128, (3, 1, 1), 64)
    weights = [quantized((k, each * head_dim), scheme, seed=i) for i, each in enumerate(heads)]

    def both(x, scale, weights):
        options = {"norm": (scale, 1e-5), "quantize_x": True}
        rope = pk.rope_tables(jnp.arange(m) + 5, head_dim)
        qkv = pk.qkv_projection(x, weights, head_dim, rope=rope, **options)
        return qkv, pk.gated_matmul(x, *weights[1:], **options)

    assert_parity(both, *normals((1, m, k), (k,)), weights)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.008), ("fp8", 0.026)])
def test_the_reference_costs_what_the_codes_precision_does(bits, error):
    x, w = normals((64, 512), (512, 64), dtype=jnp.float32)
    product = functools.partial(
        pk.quant_matmul, x, pk.quantize(w, bits, None), implementation="xla"
    )
    exact, rounded = product(), product(quantize_x=True)
    assert np.std(rounded - exact) / np.std(exact) == pytest.approx(error, rel=0.2)


@pytest.mark.slow
def test_the_gradient_passes_straight_through():
    w = quantized((200, 72), "int8")

    def product(x, scale):
        own = w.astype(x.dtype)
        return pk.gated_matmul(x, own, own, norm=(scale, 1e-5), quantize_x=True)

    assert all(
        np.float32(d).any() for d in assert_gradient_parity(product, *normals((70, 200), (200,)))
    )


@pytest.mark.parametrize("scheme", ["int4", "int8, zero points", None])
def test_other_weights_are_refused(scheme):
    x, w = normals((2, 128), (128, 64))
    w = quantized(w.shape, scheme) if scheme else w
    with pytest.raises(TypeError, match="quantize_x needs weights in fp8, or in int8"):
        pk.gated_matmul(x, w, w, quantize_x=True, implementation=KERNEL)
