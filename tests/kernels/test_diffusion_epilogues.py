"""A matmul's `gate`, and the `qk_norm` of the QKV projection."""

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.kernels.test_quant_matmul import quantized
from tests.support import (
    ON_GPU,
    TARGET,
    assert_gradient_parity,
    assert_parity,
    full,
    normals,
    precise_xla,
    same_on_both_tiers,
    unpacks_in_registers,
)


def branch(x, w, gate, residual):
    if isinstance(w, pk.Quantized):
        return pk.quant_matmul(x, w, gate=gate, residual=residual)
    return pk.matmul(x, w.T, gate=gate, residual=residual, transpose_b=True)


@pytest.mark.sample(2)
@unpacks_in_registers
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 64, 40), (9, 128, 72), (70, 136, 200), full(4608, 3072, 3072)]
)
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_gate(scheme, m, k, n):
    x, w, gate, residual = normals((m, k), (k, n), (n,), (m, n))
    assert_parity(branch, x, quantized((k, n), scheme) if scheme else w, gate, residual)


def heads(x, weights, scales, **options):
    head_dim = len(scales[0])
    rope = pk.rope_tables(jnp.arange(x.shape[1]) + 3, head_dim)
    return pk.qkv_projection(x, weights, head_dim, rope=rope, qk_norm=(*scales, 1e-6), **options)


@pytest.mark.sample(2)
@unpacks_in_registers
@pytest.mark.parametrize(("seq", "head_dim"), [(70, 32), (3, 64), (70, 48), full(4608, 128)])
@pytest.mark.parametrize("scheme", [None, "fp8"])
def test_qk_norm(scheme, seq, head_dim):
    k, n = (3072, 24 * head_dim) if ON_GPU else (64, 3 * head_dim)
    x, *weights = normals((1, seq, k), *[(k, n)] * 3)
    weights = [quantized((k, n), scheme, seed=i) for i in range(3)] if scheme else weights
    options = {"quantize_x": bool(scheme) and not TARGET.portable}
    scales = normals((head_dim,), (head_dim,), seed=5)
    assert_parity(lambda *operands: heads(*operands, **options), x, weights, scales)


@same_on_both_tiers
def test_the_references_are_the_formulas():
    shapes = (1, 70, 16), (16, 64), (64,), (1, 70, 64), (32,), (32,)
    x, w, gate, residual, *scales = normals(*shapes, dtype=jnp.float32)
    with precise_xla():
        expected = residual + gate[None, None] * pk.matmul(x, w)
        np.testing.assert_allclose(branch(x, w, gate, residual), expected, atol=1e-5)
        plain, rope = pk.matmul(x, w).reshape(1, 70, 2, 32), pk.rope_tables(np.arange(70) + 3, 32)
        for got, scale in zip(heads(x, [w] * 3, scales), scales, strict=False):
            np.testing.assert_allclose(got, pk.rms_norm(plain, scale, rope=rope), atol=1e-5)


@pytest.mark.slow
def test_gradients():
    def both(x, w, gate, residual, *scales):
        return branch(x, w, gate, residual), heads(x, [w, -w, w], scales)

    operands = normals((1, 70, 64), (64, 64), (64,), (1, 70, 64), (32,), (32,))
    assert all(np.float32(d).any() for d in assert_gradient_parity(both, *operands))


@same_on_both_tiers
def test_bad_arguments():
    x, w, scale = normals((1, 2, 8), (8, 8), (4,))
    with pytest.raises(ValueError, match=r"gate must have shape \(8,\)"):
        pk.matmul(x, w, gate=scale)
    with pytest.raises(TypeError, match="needs rope"):
        pk.qkv_projection(x, [w] * 3, 4, qk_norm=(scale, scale, 1e-6))
