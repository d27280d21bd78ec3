"""Runs every kernel at shapes that fill no tile, for a tool that checks memory accesses.

    compute-sanitizer --target-processes application-only --kernel-name kns=mosaic_gpu \\
        python -m tests.ragged [CASE...]
"""

import functools
import os
import sys

if __name__ == "__main__":
    # Each operand and result gets an allocation of its own, whose end the tool knows.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
    os.environ.setdefault("PJRT_NPROC", "8")  # With fewer threads, the simulator can hang.

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from tests.support import KERNEL, ON_GPU, TARGET, normals


def both_ways(function, *shapes):
    result, pull_back = jax.vjp(function, *normals(*shapes))
    return result, pull_back(result)


def packed(k, n, *scheme):
    return pk.quantize(normals((k, n))[0], *scheme, symmetric=scheme[0] != 4)


def matmuls():
    yield both_ways(
        lambda a, b, c, r: pk.matmul(a, b, c, "gelu", r), (313, 72), (72, 200), (200,), (313, 200)
    )
    yield both_ways(pk.gated_matmul, (131, 136), (136, 192), (136, 192))
    yield pk.matmul(*normals((4100, 264), (264, 2040)))
    yield pk.matmul(*normals((5, 1096), (77, 1096)), transpose_b=True)
    yield both_ways(
        lambda x, w: pk.linear_cross_entropy(x * 9, w, np.arange(67)), (67, 72), (72, 601)
    )


def one_row():
    x, scale, w, bias = normals((1, 1, 1064), (1064,), (37, 1064), (37,))
    yield pk.matmul(x, w, bias, residual=bias[None, None], transpose_b=True, norm=(scale, 1e-6))
    rope, w = pk.rope_tables(np.arange(1), 32), packed(1064, 32, 4, 32)
    yield pk.qkv_projection(x, [w] * 3, 32, rope=rope, norm=(scale, 1e-6))
    yield pk.gated_matmul(x, *[packed(1064, 37, 8, None)] * 2)


def quantized():
    for m, k, n in (5, 328, 72), (131, 328, 72), (131, 2200, 72), (5, 8200, 2520):
        yield pk.quant_matmul(normals((m, k))[0], packed(k, n, 4, 128))
    yield pk.quant_matmul(normals((131, 328))[0], packed(328, 72, 8, None))
    for bits in () if TARGET.portable else (4, 8):
        x = pk.quantize(normals((131, 328))[0], bits, None, axis=-1)
        yield pk.quant_matmul(x, packed(328, 72, bits, None))


def eight_bits():
    if TARGET.portable:
        return
    x, scale, long = normals((1, 131, 328), (328,), (3, 16_400))
    options, w = {"norm": (scale, 1e-6), "quantize_x": True}, packed(328, 192, "fp8", None)
    yield pk.gated_matmul(x, w, w, **options)
    yield pk.qkv_projection(x, [w] * 3, 64, rope=pk.rope_tables(np.arange(131), 64), **options)
    yield pk.quant_matmul(long, packed(16_400, 72, 8, None), quantize_x=True)
    yield pk.quant_matmul(x, packed(328, 72, 8, 128), quantize_x=True)


def fp8_training():
    def mlp(x, scale, gate, up):
        return pk.gated_matmul(x, gate, up, norm=(scale, 1e-6), fp8=True)

    if not TARGET.portable:
        yield both_ways(mlp, (131, 136), (136,), (136, 200), (136, 200))


def experts():
    yield both_ways(lambda x, w: pk.grouped_matmul(x, w, [3, 0, 140, 9]), (157, 72), (4, 72, 200))
    yield pk.grouped_matmul(*normals((601, 72), (2, 72, 200)), [131, 467])  # Tiles in pairs.
    for tokens in 1, 37:

        def mix(x, logits, gate_up, down):
            return pk.expert_mlp(x, *pk.choose_experts(logits, 3), gate_up, down)

        yield both_ways(mix, (tokens, 72), (tokens, 5), (5, 192, 72), (5, 72, 96))
        x, logits, *weights = normals((tokens, 72), (tokens, 5), (5, 72, 192), (5, 96, 72))
        yield mix(x, logits, *(pk.quantize(w, "fp4", 32) for w in weights))


def attention():
    kv = 2, 131, 1, 72
    yield both_ways(functools.partial(pk.flash_attention, causal=True), (2, 131, 3, 72), kv, kv)

    def biased(q, k, bias):
        return pk.flash_attention(q, k, k[..., :40], bias=bias, mask=bias[0] > 0, softcap=9)

    yield both_ways(biased, (2, 131, 3, 72), (2, 77, 1, 72), (3, 131, 77))
    kv, unordered = (1, 4099, 1, 40), functools.partial(pk.flash_attention, deterministic=False)
    yield both_ways(unordered, (1, 70, 2, 40), kv, kv)
    q, cache, new = normals((3, 3, 72), (3, 301, 1, 72), (3, 1, 72))
    yield pk.decode_attention(q, cache, -cache, np.array([0, 301, 302]), new=(new, new))
    q, pages, new = normals((140, 3, 72), (7, 64, 1, 72), (140, 1, 72))
    table, lengths = (
        np.int32([[6, 0, 3], [1, 5, 9], [2, 9, 9]]),
        np.int32([[190, 65, 7], [131, 1, 3]]),
    )
    yield pk.paged_attention(q, pages, -pages, table, *lengths, window=99, new=(new, new))
    yield pk.paged_attention(q[:3], pages, -pages, table, lengths[0], new=(new[:3], new[:3]))


def few_tokens_and_fp8_pages():
    table, lengths = np.int32([[6, 0, 3], [1, 5, 9]]), np.int32([190, 65])
    for tokens, dtype in (7, jnp.bfloat16), (140, jnp.float8_e4m3fn):
        q, pages, new = normals((tokens, 3, 80), (7, 64, 1, 80), (tokens, 1, 80))
        if dtype == jnp.bfloat16 or not TARGET.portable:
            k, v, queries = pages.astype(dtype), (-pages).astype(dtype), np.int32([tokens - 3, 1])
            yield pk.paged_attention(q, k, v, table, lengths, queries, new=(new, new))


def wide_heads():
    kv = 2, 131, 1, 328
    yield both_ways(functools.partial(pk.flash_attention, causal=True), (2, 131, 3, 328), kv, kv)
    q, pages, new = normals((140, 3, 328), (7, 64, 1, 328), (140, 1, 328))
    rows = np.int32([[6, 0, 3], [1, 5, 9]]), np.int32([190, 65]), np.int32([131, 1])
    yield pk.paged_attention(q, pages, -pages, *rows, new=(new, new))
    yield pk.paged_attention(q, pages, None, *rows, new=(new, None), value_dim=264)
    yield pk.paged_attention(q[:2], pages, None, *rows[:2], new=(new[:2], None), value_dim=264)


def cascades():
    """Beside a prompt, two rows share nine pages, and a third is long enough to be cut up."""
    if TARGET.portable:
        return
    table = np.arange(4 * 19, dtype=np.int32).reshape(4, 19)
    table[1, :9] = table[0, :9]
    rows = table, np.int32([601, 643, 1201, 70]), np.int32([1, 1, 1, 65])
    for width, dtype in (72, jnp.bfloat16), (80, jnp.float8_e4m3fn), (328, jnp.bfloat16):
        q, pages, new = normals((70, 3, width), (table.size, 64, 1, width), (70, 1, width))
        k, v = pages.astype(dtype), (-pages).astype(dtype)
        yield pk.paged_attention(q, k, v, *rows, new=(new, new), cascade=True)


def memory_bound():
    yield both_ways(pk.softmax, (8, 8201))
    yield both_ways(lambda x, scale: pk.layer_norm(x, scale, scale), (5, 9000), (9000,))
    yield both_ways(lambda x, scale: pk.layer_norm(x, scale, scale), (37, 1001), (1001,))
    yield pk.rotate_qk(*normals((3, 7, 3, 72), (3, 7, 1, 72)), pk.rope_tables(np.arange(7), 24))
    yield both_ways(lambda x: pk.softmax(pk.swiglu(x)), (37, 1002))
    yield both_ways(lambda x: pk.cross_entropy(x, np.arange(3)), (3, 50257))
    yield both_ways(lambda x: pk.avg_pool(pk.max_pool(x, 3, 2), 2), (3, 13, 11, 6))
    keys = jax.random.split(jax.random.key(0), 3)
    yield pk.sample(normals((3, 5001))[0], keys, top_k=9, top_p=0.5)


def diffusion():
    yield both_ways(lambda x, s: pk.group_norm(x, 5, s, s, 1e-6, "silu"), (3, 13, 11, 300), (300,))
    x, w, scale, gate = normals((1, 131, 72), (72, 96), (32,), (96,))
    rope = pk.rope_tables(np.arange(131), 32)
    yield pk.qkv_projection(x, [w] * 3, 32, rope=rope, qk_norm=(scale, scale, 1e-6))
    yield pk.matmul(x, w, gate=gate)
    if ON_GPU:  # A tail of rows, and attention in pairs.
        yield pk.matmul(*normals((4400, 4104), (4104, 3000)))
        yield pk.flash_attention(*normals((1, 200, 70, 72), *[(1, 300, 7, 72)] * 2))


def convolution():
    if not TARGET.portable:
        yield both_ways(functools.partial(pk.conv2d, stride=2), (3, 13, 11, 72), (3, 3, 72, 40))


def recurrent():
    def rule(q, v, gate):
        return pk.gated_delta_rule(
            q, -q, v, -jnp.abs(gate), jax.nn.sigmoid(gate), normalize_qk=True
        )

    yield both_ways(rule, (2, 131, 1, 40), (2, 131, 3, 72), (2, 131, 3))
    yield both_ways(functools.partial(pk.causal_conv1d, activation="silu"), (2, 13, 600), (4, 600))
    rows = pk.StateRows(*np.array([[0, -1, 2], [0, 1, -1], [1, 70, 3], [-1, 3, 2], [0, 65, 1]]))
    q, v, gate, w, inputs = normals((75, 1, 40), (75, 3, 72), (75, 3), (4, 40), (4, 3, 40))
    gates, states = (-jnp.abs(gate), jax.nn.sigmoid(gate)), jnp.ones((4, 3, 72, 40))
    yield pk.cached_gated_delta_rule(q, -q, v, *gates, states, rows, normalize_qk=True)
    yield pk.cached_causal_conv1d(q[:, 0], w, inputs, rows)
    decoding = pk.StateRows(rows.sources, rows.targets)
    q, v, *gates = (each[:3] for each in (q, v, *gates))
    yield pk.cached_gated_delta_rule(q, -q, v, *gates, states, decoding, normalize_qk=True)
    yield pk.cached_causal_conv1d(q[:, 0], w, inputs, decoding)


CASES = (
    *(matmuls, one_row, quantized, eight_bits, fp8_training, experts),
    *(attention, few_tokens_and_fp8_pages, wide_heads, cascades),
    *(memory_bound, diffusion, convolution, recurrent),
)

if __name__ == "__main__":
    for case in CASES:
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with pk.use_implementation(KERNEL):
                arrays = jax.tree.leaves(list(case()))
            assert all(np.isfinite(np.asarray(x, jnp.float32)).all() for x in arrays), case
            print(f"{case.__name__}: {len(arrays)} finite arrays", flush=True)
