"""The ops with a batch, heads or a sequence that is split over simulated devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from examples import ring_attention
from pallas_kernels.target import as_gpu
from pallas_kernels.testing import with_gradients
from tests.support import normals, runs_attention

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs simulated devices")
BATCH = jax.P("batch")


def mesh(devices, kind=jax.sharding.AxisType.Explicit):
    return jax.sharding.Mesh(jax.devices("cpu")[:devices], ("batch",), (kind,))


def model(weights, tokens):
    table, w, scale = weights
    x = pk.embedding(table, tokens)
    rope = pk.rope_tables(np.arange(8), 64)
    q, k, v = pk.qkv_projection(pk.rms_norm(x, scale), [w, w, w], 64, rope=rope)
    options = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0), "segment_ids": tokens // 40}
    x = pk.matmul(pk.flash_attention(q, k, v, True, **options).reshape(x.shape), w, residual=x)
    x = pk.gated_matmul(pk.layer_norm(x, scale), w, w)
    packed = pk.quantize(np.eye(64, dtype=w.dtype), 8)
    x = pk.quant_matmul(pk.quantize(x, 8, axis=-1), packed, residual=pk.quant_matmul(x, packed))
    return pk.linear_cross_entropy(x, table, jnp.where(tokens < 9, -100, tokens), transpose_w=True)


def fused_model(weights, tokens):
    table, w, scale = weights
    x, norm = pk.embedding(table, tokens), (scale, 1e-5)
    q, k, v, x = pk.qkv_projection(x, [w, w, w], 64, norm=norm, keep=True)
    heads = pk.flash_attention(q, k, v, True, deterministic=False).reshape(x.shape)
    hidden, x = pk.gated_matmul(pk.matmul(heads, w, residual=x), w, w, norm=norm, keep=True)
    return pk.matmul(hidden, w, residual=x).astype(jnp.float32).var()


def small_model(weights, tokens):
    """On several devices, the simulator can run only kernels that have no barriers."""
    table, _, scale = weights
    return pk.rms_norm(pk.embedding(table, tokens), scale).astype(jnp.float32).var()


def inputs(dtype):
    table, w, scale = normals((64, 64), (64, 64), (64,), dtype=dtype)
    return jax.device_get(((table, w / 8, scale), np.arange(32).reshape(4, 8) * 2))


def placed(devices, weights, tokens):
    whole, split = (jax.NamedSharding(devices, spec) for spec in (jax.P(), BATCH))
    return jax.device_put(weights, whole), jax.device_put(tokens, split)


def assert_close(results, expected, tolerance):
    for result, value in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        value = np.float32(value)
        np.testing.assert_allclose(np.float32(result), value, atol=tolerance * np.abs(value).max())


def on_one_device(function, *operands):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*operands)


def image_model(weights, tokens):
    table, w, scale = weights
    x = pk.embedding(table, tokens)
    x = pk.layer_norm(x, x[:, :1], x[:, 1:2]).reshape(4, 2, 4, 64)
    x = pk.rms_norm(x, scale, rope=pk.rope_tables(tokens[:, :2], 64), interleaved=True)
    x = pk.max_pool(pk.conv2d(pk.silu(x), w[None, None], bias=scale, residual=x), 2)
    return pk.cross_entropy(
        pk.softmax(pk.swiglu(pk.avg_pool(x, (1, 2))))[:, 0, 0], tokens[:, 0] // 2
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize("model", [model, fused_model, image_model])
def test_no_activation_is_gathered(model):
    step, operands = jax.value_and_grad(model), inputs(jnp.float32)
    with jax.set_mesh(mesh(4)):
        sharded = placed(mesh(4), *operands)
        compiled = jax.jit(step).lower(*sharded).compile()
    assert set(re.findall(r"all-\w+", compiled.as_text())) == {"all-reduce"}
    assert_close(compiled(*sharded), on_one_device(step, *operands), 1e-5)


@pytest.mark.slow
def test_fused_kernels_lower_for_each_share():
    with as_gpu(9.0):
        gpu = jax.sharding.get_abstract_mesh().abstract_device
    devices = jax.sharding.AbstractMesh((4,), ("batch",), mesh(4).axis_types, abstract_device=gpu)

    def abstract(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(devices, spec))

    weights = [abstract(shape, jnp.bfloat16, jax.P()) for shape in ((9000, 64), (64, 64), (64,))]
    tokens = abstract((4, 4096), jnp.int32, BATCH)
    with jax.sharding.use_abstract_mesh(devices), pk.explain() as choices:
        traced = jax.jit(jax.grad(fused_model)).trace(weights, tokens)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert {choice.implementation for choice in choices} == {"pallas"}
    assert choices[0].operands.startswith("x bfloat16[1, 4096, 64]")
    assert "flash_attention_backward" in text


@runs_attention
def test_kernels_run_on_each_share():
    step, operands = jax.value_and_grad(small_model), inputs(jnp.bfloat16)
    with jax.set_mesh(mesh(2)), pk.use_implementation("interpret"), pk.explain() as choices:
        results = jax.jit(step)(*placed(mesh(2), *operands))
    assert choices[0].operands == "x bfloat16[2, 8, 64]"
    assert_close(results, on_one_device(step, *operands), 0.02)


@pytest.mark.parametrize("implementation", ["xla", pytest.param("interpret", marks=runs_attention)])
def test_outside_jit_and_under_vmap(implementation):
    x, scale = jax.device_get(normals((4, 3, 64), (64,), dtype=jnp.float32))
    expected = on_one_device(pk.rms_norm, x, scale)
    scale, x = placed(mesh(4), scale, x)
    for norm in pk.rms_norm, jax.vmap(pk.rms_norm, (0, None)):
        with pk.use_implementation(implementation):
            result = norm(x, scale)
        assert result.sharding.spec[0] == "batch"
        assert_close(result, expected, 1e-6)


@pytest.mark.parametrize("implementation", ["xla", pytest.param("interpret", marks=runs_attention)])
def test_inside_a_shard_map(implementation):
    def loss(scale, x):
        return (pk.rms_norm(x, scale) * x).sum()

    def sharded_loss(scale, x):
        return jax.lax.psum(loss(scale, x), "batch")

    operands = jax.device_get(normals((64,), (4, 64), dtype=jnp.float32))
    mapped = jax.shard_map(sharded_loss, mesh=mesh(2), in_specs=(jax.P(), BATCH), out_specs=jax.P())
    with jax.set_mesh(mesh(2)), pk.use_implementation(implementation):
        results = jax.jit(jax.grad(mapped, (0, 1)))(*placed(mesh(2), *operands))
    assert_close(results, on_one_device(jax.grad(loss, (0, 1)), *operands), 1e-5)


def test_an_auto_mesh_gets_a_warning():
    scale, x = placed(mesh(2, jax.sharding.AxisType.Auto), *normals((64,), (4, 64)))
    with pk.use_implementation("interpret"), pytest.warns(pk.FallbackWarning, match="Auto mesh"):
        jax.jit(pk.layer_norm).trace(x, scale)


def on_a_grid(*specs_and_arrays):
    grid = jax.make_mesh((1, 4), ("batch", "heads"), devices=jax.devices("cpu"))
    return [jax.device_put(x, jax.NamedSharding(grid, spec)) for spec, x in specs_and_arrays]


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_each_device_attends_with_its_own_heads(kv_heads):
    def loss(q, k, bias, sinks):
        out, lse = pk.flash_attention(q, k, k, bias=bias, sinks=sinks, return_lse=True)
        return (out**2).sum() + lse.sum()

    shapes = (2, 5, 8, 4), (2, 5, kv_heads, 4), (8, 5, 5), (8,)
    operands, heads = jax.device_get(normals(*shapes, dtype="f")), jax.P("batch", None, "heads")
    specs = heads, heads if kv_heads == 4 else jax.P(), jax.P("heads"), jax.P()
    step, sharded = jax.grad(loss, (0, 1, 2)), on_a_grid(*zip(specs, operands, strict=True))
    with jax.set_mesh(sharded[0].sharding.mesh), pk.explain() as choices:
        compiled = jax.jit(step).lower(*sharded).compile()
    assert choices[0].operands == "q float32[2, 5, 2, 4], k float32[2, 5, 1, 4]"
    # A K/V head's gradient is gathered only if several devices hold that head.
    assert not re.search("all-gather|all-to-all", compiled.as_text()) or kv_heads == 2
    assert_close(compiled(*sharded), on_one_device(step, *operands), 1e-5)


def test_a_paged_cache_stays_split_by_heads():
    def step(q, pages, new):
        return pk.paged_attention(q, pages, pages, [[1], [0]], [3, 4], new=(new, new))

    operands = jax.device_get(normals((2, 8, 4), (2, 4, 4, 4), (2, 4, 4), dtype="f"))
    specs = [jax.P(*[None] * (x.ndim - 2), "heads") for x in operands]
    sharded = on_a_grid(*zip(specs, operands, strict=True))
    compiled = jax.jit(step).lower(*sharded).compile()
    assert not re.search(r"all-\w+", compiled.as_text())
    assert_close(compiled(*sharded), on_one_device(step, *operands), 1e-5)


def test_attention_gathers_nothing_in_silence():
    [q] = on_a_grid((jax.P(None, "heads"), np.zeros((1, 8, 1, 4), "f")))
    with pytest.warns(pk.FallbackWarning) as warnings:
        jax.jit(pk.flash_attention).trace(q, q, q)
    assert "flash_attention gathers k from all devices" in str(warnings[1].message)


def test_ring_attention_and_its_gradient_equal_the_plain_ones():
    cotangent, *operands = jax.device_get(normals(*[(2, 12, 2, 4)] * 4, dtype="f"))
    plain = with_gradients(lambda *operands: pk.flash_attention(*operands, causal=True))
    with jax.set_mesh(jax.make_mesh((4,), (ring_attention.AXIS,), devices=jax.devices("cpu"))):
        split = jax.device_put((cotangent, *operands), ring_attention.SPLIT)
        results = jax.jit(with_gradients(ring_attention.ring_attention))(*split)
    assert_close(results, on_one_device(plain, cotangent, *operands), 1e-5)


def recurrent_layer(x, w):
    ids = np.arange(x.shape[1])[None].repeat(len(x), axis=0) // 5
    y = pk.causal_conv1d(x, w, activation="silu", segment_ids=ids).reshape(*x.shape[:2], 4, 8)
    gate = jax.nn.sigmoid(y[..., 0])
    return pk.gated_delta_rule(y, -y, y, -gate, gate, normalize_qk=True, segment_ids=ids)


@pytest.mark.sample(1)
@pytest.mark.parametrize("spec", [BATCH, jax.P(None, None, "batch")], ids=["batch", "heads"])
def test_the_recurrent_ops_keep_a_split(spec):
    def gradients(x, w):
        return jax.grad(lambda x, w: (recurrent_layer(x, w) ** 2).sum(), (0, 1))(x, w)

    x, w = jax.device_get(normals((2, 9, 32), (4, 32), dtype=jnp.float32))
    wanted = on_one_device(gradients, x, w)
    with jax.set_mesh(mesh(2)):
        operands = jax.device_put((x, w), (spec, jax.P(*[*spec][1:])))
        compiled = jax.jit(gradients).lower(*operands).compile()
        assert_close(compiled(*operands), wanted, 1e-5)
    assert "all-gather" not in compiled.as_text()
