"""Compiles the kernels to machine code for an absent GPU, and prints what ptxas says of each.

    JAX_PLATFORMS=cpu python -m tests.compile_for 86 [CASE...]

It needs JAX's CUDA plugin, which keeps to the first chip that it compiles for in a process.
"""

import functools
import os
import sys

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

import pallas_kernels as pk
from pallas_kernels.target import as_gpu
from pallas_kernels.testing import with_gradients

# NVIDIA's limit for a thread block.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# Unless named. The last three take minutes to compile, and the others have no portable kernel.
HOPPER_ONLY = {
    *("fp8", "fp8_mlp", "fp8_layer", "int8_layer", "int4_by_int4", "paged_fp8", "one_pass"),
    *("attention256", "attention512", "biased128"),
}


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def gradients(function, *operands):
    return with_gradients(function), jax.eval_shape(function, *operands), *operands


def packed(k, n, *scheme):
    return jax.eval_shape(lambda w: pk.quantize(w, *scheme), array(k, n))


def attention(head_dim, **options):
    causal = functools.partial(pk.flash_attention, causal=True, **options)
    return gradients(causal, array(2, 4096, 32, head_dim), *[array(2, 4096, 8, head_dim)] * 2)


def biased(head_dim):
    def attend(q, k, bias):
        return pk.flash_attention(q, k, k, bias=bias, mask=bias[0] > 0)

    return gradients(attend, *[array(2, 1024, 8, head_dim)] * 2, array(8, 1024, 1024))


def decode(head_dim):
    cache, lengths = array(1, 4096, 8, head_dim), array(1, dtype=jnp.int32)

    def step(q, cache, lengths, new):
        return pk.decode_attention(q, cache, -cache, lengths, new=(new, new))

    return step, array(1, 32, head_dim), cache, lengths, array(1, 8, head_dim)


def paged(head_dim, dtype=jnp.bfloat16, query_heads=32):
    def step(q, pages, table, new):
        return pk.paged_attention(
            q, *pages, table, table[:, 0], table[:, 1], new=(new, new), cascade=True
        )

    q, new = (array(512, heads, head_dim) for heads in (query_heads, 8))
    return (
        step,
        q,
        [array(999, 64, 8, head_dim, dtype=dtype)] * 2,
        array(256, 64, dtype=jnp.int32),
        new,
    )


def wide_paged(heads, head_dim, value_dim=None):
    def step(q, k, table, new):
        v, new = (None, (new, None)) if value_dim else (-k, (new, new))
        options = {"new": new, "value_dim": value_dim, "cascade": True}
        return pk.paged_attention(q, k, v, table, table[:, 0], table[:, 1], **options)

    pages, table = array(999, 64, 1, head_dim), array(256, 64, dtype=jnp.int32)
    return step, array(512, heads, head_dim), pages, table, array(512, 1, head_dim)


def normed(x, scale, gate, up, **options):
    dense = not isinstance(gate, pk.Quantized)
    return pk.gated_matmul(x, gate, up, transpose_w=dense, norm=(scale, 1e-5), **options)


def sample(logits):
    return pk.sample(logits, jax.random.split(jax.random.key(0), len(logits)), top_p=0.9)


def qkv(x, *weights):
    return pk.qkv_projection(x, weights, 128, rope=pk.rope_tables(jnp.arange(x.shape[1]), 128))


def mlp(x, w, bias, residual, **options):
    return pk.matmul(x, w, bias, "gelu", residual, **options)


def in_8_bits(tokens, bits):
    def layer(x, scale, q, kv, up, down):
        options = {"norm": (scale, 1e-5), "quantize_x": True}
        rope = pk.rope_tables(jnp.arange(tokens), 128)
        hidden = pk.gated_matmul(x, up, up, **options)
        qkv = pk.qkv_projection(x, (q, kv, kv), 128, rope=rope, **options)
        return qkv, pk.quant_matmul(hidden, down, residual=x, quantize_x=True)

    shapes = (4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096)
    return layer, array(1, tokens, 4096), array(4096), *(packed(*s, bits, None) for s in shapes)


def diffusion(x, w, scale, gate):
    rope = pk.rope_tables(jnp.arange(x.shape[1]), 128)
    qkv = pk.qkv_projection(x, [w] * 3, 128, rope=rope, qk_norm=(scale, scale, 1e-6))
    return qkv, pk.matmul(x, w, gate=gate, residual=x)


def group_norm(x, scale):
    return pk.group_norm(x, 32, scale, scale, activation="silu")


def loss(x, w, **options):
    return pk.linear_cross_entropy(x, w, jnp.arange(len(x)), transpose_w=True, **options)


def smoothed_loss(x, w):
    return loss(x, w, label_smoothing=0.1)


def memory_bound(x, scale):
    y = pk.layer_norm(pk.rms_norm(pk.swiglu(pk.max_pool(x, 2)), scale), scale, scale)
    return pk.softmax(pk.avg_pool(y, 2))


def experts(tokens, *scheme):
    def mix(x, logits, *weights):
        return pk.expert_mlp(x, *pk.choose_experts(logits, 8), *weights, residual=x)

    weights = array(128, 1536, 2048), array(128, 2048, 768)
    if scheme:
        weights = [jax.eval_shape(lambda w: pk.quantize(w.mT, *scheme), w) for w in weights]
    return mix, array(tokens, 2048), array(tokens, 128, dtype=jnp.float32), *weights


def grouped(x, w):
    return pk.grouped_matmul(x, w, jnp.arange(8) * 250)


def delta_rule(q, v, gate, state):
    options = {"normalize_qk": True, "initial_state": state, "return_state": True}
    ids = jnp.arange(gate[..., 0].size).reshape(gate.shape[:2]) // 999
    return pk.gated_delta_rule(q, -q, v, -gate, gate, segment_ids=ids, **options)


def delta_rule_step(tokens):
    def step(x, w, gate, inputs, states, rows):
        rows = pk.StateRows(*rows)
        runs, inputs = pk.cached_causal_conv1d(
            x, w, inputs, rows, None, "silu", splits=(2048, 4096)
        )
        qkv = (each.reshape(tokens, -1, 128) for each in runs)
        return inputs, pk.cached_gated_delta_rule(
            *qkv, -gate, gate, states, rows, normalize_qk=True
        )

    states = array(99, 3, 8192), array(99, 32, 128, 128, dtype=jnp.float32)
    rows = [array(64, dtype=jnp.int32)] * (5 if tokens > 64 else 2)
    return step, array(tokens, 8192), array(4, 8192), array(tokens, 32), *states, rows


def cases():
    x, row, w, y = array(8192, 4096), array(1, 4096), array(4096, 14336), array(8192, 14336)
    int4, int8 = packed(4096, 14336, 4, 128), packed(4096, 14336, 8, None)
    return {
        "mlp": gradients(mlp, x, w, array(14336), y),
        "gated": gradients(pk.gated_matmul, x, w, w),
        "qkv": (qkv, array(4, 2048, 4096), array(4096, 4096), *[array(4096, 1024)] * 2),
        "fp8": gradients(
            functools.partial(normed, fp8=True), x, array(4096), *[array(14336, 4096)] * 2
        ),
        "fp8_mlp": gradients(
            functools.partial(mlp, fp8=True), y, array(14336, 4096), array(4096), x
        ),
        "short_k": (pk.matmul, array(16384, 768), array(768, 3072)),
        "few_rows": (pk.matmul, row, w),
        "one_row": (normed, row, array(4096), *[array(14336, 4096)] * 2),
        "int4_one_row": (normed, row, array(4096), int4, int4),
        "sample": (sample, array(1, 128256, dtype=jnp.float32)),
        "sample_rows": (sample, array(256, 128256, dtype=jnp.float32)),
        "int4": (pk.quant_matmul, x, int4),
        "int4_few_rows": (pk.gated_matmul, array(16, 4096), int4, int4),
        "int4_uneven": (pk.gated_matmul, array(16, 3584), *[packed(3584, 18944, 4, 128)] * 2),
        "int4_by_int4": (
            pk.quant_matmul,
            jax.eval_shape(lambda x: pk.quantize(x, 4, None, axis=-1), x),
            packed(4096, 14336, 4, None),
        ),
        "int8": (pk.quant_matmul, x, int8),
        "int8_one_row": (pk.quant_matmul, row, int8),
        "int8_few_rows": (pk.quant_matmul, array(2, 4096), int8),
        "fp8_few_rows": (pk.quant_matmul, array(2, 4096), packed(4096, 14336, "fp8", None)),
        "fp8_layer": in_8_bits(2048, "fp8"),
        "int8_layer": in_8_bits(128, 8),
        "grouped": gradients(grouped, x, array(8, 4096, 14336)),
        "experts": gradients(*experts(16384)),
        "experts_one_row": experts(1, 4, 128),
        "experts_few_rows": experts(64, "fp4", 32),
        "loss": (jax.value_and_grad(loss), array(1024, 768), array(50257, 768)),
        "smoothed_loss": (jax.value_and_grad(smoothed_loss), array(256, 768), array(50257, 768)),
        "attention64": attention(64),
        "one_pass": attention(64, deterministic=False),
        "attention128": attention(128),
        "attention256": attention(256),
        "attention512": attention(512),
        "paged512": wide_paged(8, 512),
        "latent": wide_paged(128, 576, 512),
        "biased128": biased(128),
        "decode64": decode(64),
        "decode128": decode(128),
        "paged64": paged(64, query_heads=8),
        "paged128": paged(128),
        "paged_fp8": paged(128, jnp.float8_e4m3fn),
        "delta_rule": gradients(
            delta_rule,
            array(4, 4096, 16, 128),
            array(4, 4096, 32, 128),
            array(4, 4096, 32),
            array(4, 32, 128, 128, dtype=jnp.float32),
        ),
        "delta_rule_step": delta_rule_step(2048),
        "causal_conv": gradients(
            functools.partial(pk.causal_conv1d, activation="silu"),
            array(2, 4096, 8192),
            array(4, 8192),
        ),
        "odd_softmax": gradients(pk.softmax, array(4096, 50257)),
        "diffusion": (diffusion, array(1, 4608, 3072), array(3072, 3072), array(128), array(3072)),
        "unmasked128": (pk.flash_attention, *[array(1, 4608, 24, 128)] * 3),
        "group_norm": gradients(group_norm, array(1, 512, 512, 256), array(256)),
        "wide_rms_norm": gradients(pk.rms_norm, array(8192, 16384), array(16384)),
        "wide_layer_norm": gradients(pk.layer_norm, array(8192, 16384), *[array(16384)] * 2),
        "memory_bound": gradients(memory_bound, array(8, 32, 32, 2048), array(1024)),
    }


def names_for(sm):
    return [name for name in cases() if sm == 90 or name not in HOPPER_ONLY]


def absent_gpus(sm, count=1):
    major, minor = divmod(sm, 10)
    features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    description = f"""platform_name: "CUDA" gpu_device_info {{
        cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
        core_count: 128 fpus_per_core: 128 clock_rate_ghz: 1.5 threads_per_warp: 32
        threads_per_block_limit: 1024 threads_per_core_limit: 1536
        registers_per_block_limit: 65536 registers_per_core_limit: 65536
        block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
        shared_memory_per_block: {48 * 1024} shared_memory_per_block_optin: {SHARED_KIB[sm] * 1024}
        shared_memory_per_core: {(SHARED_KIB[sm] + 1) * 1024} l2_cache_size: {2**25}
        device_memory_size: {2**36} memory_bandwidth: {10**12} }}"""
    layout = {"target_config": description, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc("", "cuda", **layout).devices


def compile_for(sm, function, *operands, **options):
    sharding = jax.sharding.SingleDeviceSharding(*absent_gpus(sm))
    jitted = jax.jit(function, in_shardings=sharding, out_shardings=sharding, **options)
    limit = artificial_shared_memory_limit(SHARED_KIB[sm] * 1024)
    with as_gpu(sm / 10), limit, pk.use_implementation("pallas"):
        return jitted.lower(*operands).compile()


if __name__ == "__main__":
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    sm, *chosen = sys.argv[1:]
    every_case = cases()
    for name in chosen or names_for(int(sm)):
        print(f"case {name}", flush=True)
        compile_for(int(sm), *every_case[name])
