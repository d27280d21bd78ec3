"""Lowers the kernels for an absent GPU, which checks layouts, alignment and shared memory."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import pallas_kernels as pk
from benchmarks import random_llama
from benchmarks.ops import delta_rule, gradients, paged, quantized, vision, wide
from benchmarks.ops import dense as kernels
from benchmarks.random_llama import GEMMA4_26B, GEMMA4_E4B, GLM_FLASH, QWEN3_30B, settings
from models.checkpoint.read import fresh
from models.encoder import stages
from models.encoder.bert import Bert
from models.encoder.bert_checkpoint import bert_config
from models.encoder.model import EncoderModel, PackedTexts
from models.files.json_config import Settings
from models.nn.dropout import Dropout
from models.nn.layers import Init
from models.nn.linear import linears
from models.text.layouts import PagedLayout
from models.vision.checkpoint import build
from pallas_kernels import presets
from pallas_kernels.matmul.problem import Output, Problem
from pallas_kernels.matmul.quantized.tiles import choose_decode_tiles, suits_decode
from pallas_kernels.matmul.sm80 import tiles as sm80_tiles
from pallas_kernels.target import Target, as_gpu, current_target
from pallas_kernels.testing import with_gradients
from tests.models.test_flux import full_size, velocity
from tests.support import lower_for_cuda
from train.vision.task import Model


def one_layer(name, keys=(), **sizes):
    """Returns the config.json of a preset's first layer, with other sizes and further keys."""
    preset = QWEN3_30B if name == "qwen3-30b" else presets.MODELS[name]
    return settings(dataclasses.replace(preset, layers=1, **sizes)) | dict(keys)


def like_8b(family, keys=(), **sizes):
    return one_layer("llama-3.1-8b", keys, family=family, **sizes)


WINDOW = {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": 0}
CAPS = {"layer_types": ["full_attention"], "final_logit_softcapping": 30}
GPT_OSS = {"num_local_experts": 32, "layer_types": ["full_attention"]}
MODELS = {
    "SmolLM2-135M": one_layer("smollm2-135m"),
    "SmolLM2-360M": one_layer("smollm2-360m"),
    "Llama-3.2-1B": one_layer("llama-3.2-1b"),
    "Llama-3.1-8B": one_layer("llama-3.1-8b"),
    "Qwen2.5-7B with a window": like_8b(
        "qwen2", WINDOW, width=3584, mlp_width=18944, heads=28, kv_heads=4
    ),
    "Qwen3-0.6B": like_8b(
        "qwen3", width=1024, mlp_width=3072, heads=16, vocabulary=151936, tied=True
    ),
    "Gemma-3-4B": one_layer("gemma-3-4b"),
    "Gemma 2 with soft caps": one_layer("gemma-3-4b", CAPS, family="gemma2"),
    "Phi-4-mini": like_8b(
        "phi3", {"partial_rotary_factor": 0.75}, width=3072, mlp_width=8192, heads=24
    ),
    "OLMo-2": like_8b("olmo2"),
    "Qwen3-30B-A3B": one_layer("qwen3-30b"),
    "gpt-oss-20b": like_8b("gpt_oss", GPT_OSS, width=2880, mlp_width=2880, heads=64, head_dim=64),
    "GPT-2": one_layer("gpt2", {"n_inner": 3072}),
}


def abstract(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_only_kernels(function, *operands):
    with pk.explain() as choices:
        text = lower_for_cuda(lambda *operands: function(*operands), *operands)
    assert {choice.implementation for choice in choices} == {"pallas"}
    assert "mosaic_gpu" in text
    assert not re.search(r"stablehlo\.(dot_general|convolution|reduce_window|select_and)", text)
    return text


def outline(name):
    config = Settings(MODELS[name], name)
    return nnx.eval_shape(lambda: fresh(config, Init(jnp.bfloat16, nnx.Rngs(0))))


def prefill_and_decode(model, tokens):
    batch, seq = tokens.shape
    layout = functools.partial(PagedLayout.of_batch, model.config.paged_specs, batch, 1024)
    hidden, cache = model.extend(
        tokens, jnp.arange(seq), model.new_states(batch * 16), layout(seq, seq)
    )
    step, _ = model.extend(tokens[:, :1], jnp.full(1, seq), cache, layout(seq + 1))
    return model.logits(hidden), model.logits(step)


def padded_weights(text):
    return re.findall(r"stablehlo\.pad .* : \(tensor<(?:1x)?(\d+x\d+)xbf16>", text)


@pytest.mark.rotated
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("name", "batch", "seq"),
    [(name, 1, 313) for name in MODELS]
    + [(name, 64, 512) for name in MODELS if name not in ("Gemma 2 with soft caps", "OLMo-2")],
)
def test_real_models(name, batch, seq):
    model = outline(name)
    text = assert_only_kernels(prefill_and_decode, model, abstract(batch, seq, dtype=jnp.int32))
    assert not padded_weights(text)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("sizes", [GEMMA4_26B, GEMMA4_E4B, GLM_FLASH], ids=["26B", "E4B", "GLM"])
def test_models_with_wide_heads_run_on_the_kernels(sizes):
    keys = {"num_hidden_layers": 2}
    if sizes == GEMMA4_E4B:
        kinds = ["sliding_attention", "full_attention"] * 2
        keys = {"num_hidden_layers": 4, "layer_types": kinds, "num_kv_shared_layers": 2}
    config = Settings(settings(sizes) | keys, "")
    model = nnx.eval_shape(lambda: fresh(config, Init(jnp.bfloat16, nnx.Rngs(0))))
    with pk.explain() as choices:
        lower_for_cuda(prefill_and_decode, model, abstract(3, 313, dtype=jnp.int32))
    assert {choice.implementation for choice in choices} == {"pallas"}


def test_a_padded_weight_would_be_noticed():
    text = lower_for_cuda(pk.matmul, abstract(128, 576), abstract(576, 100))
    assert padded_weights(text) == ["576x100"]


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "batch", "scheme"),
    [
        ("SmolLM2-135M", 1, {"bits": 4}),
        ("SmolLM2-360M", 16, {"bits": "fp8", "group_size": None}),
        ("Llama-3.1-8B", 1, {"bits": 4}),
        ("Llama-3.1-8B", 32, {"bits": 4, "group_size": 32, "symmetric": False}),
        ("Qwen2.5-7B with a window", 64, {"bits": 4, "symmetric": False}),
        ("GPT-2", 3, {"bits": 8, "group_size": None}),
    ],
)
def test_quantized_models(name, batch, scheme):
    model = outline(name)
    for layer in linears(model).values():
        w = abstract(layer.inputs, layer.outputs)
        layer.weight.set_value(jax.eval_shape(lambda w: pk.quantize(w, **scheme), w))

    text = assert_only_kernels(prefill_and_decode, model, abstract(batch, 313, dtype=jnp.int32))
    names = ["quant_prefill", "quant_gemv" if batch == 1 else "quant_decode"]
    if current_target(True).portable:
        names = ["mma_quant"]
    assert all(name in text for name in names)
    assert not re.search(
        r"stablehlo\.(?!custom_call|optimization_barrier).*x(ui16|i8|f8E4M3FN)>", text
    )


def test_every_number_of_rows_has_decode_tiles_that_fit():
    sizes = itertools.product(
        range(8, 65, 8), (576, 14336), (64, 1536, 4096, 28672), (1, 2), (4, 8)
    )
    for m, k, n, count, bits in sizes:
        tables = abstract(k // 32, n)
        w = pk.Quantized(abstract(n, k), tables, tables, bits, 32, -2, k)
        problem = Problem(abstract(1, m, k), (Output((w,) * count),), jnp.float32)
        assert not suits_decode(problem) or choose_decode_tiles(problem, 132).stages >= 2


def test_every_portable_gemm_has_two_stages_in_99_kib():
    kinds = (1, 0), (2, 0), (1, 32), (1, 64), (1, 128)  # Weights, and the size of rotated heads.
    sizes = itertools.product((*range(8, 73, 8), 8192), (128, 14336), kinds, (4, 8, 16))
    for m, n, (count, head_dim), bits in sizes:
        tables = abstract(128, n)
        packed = pk.Quantized(abstract(n, 4096), tables, tables, bits, 32, -2, 4096)
        weights = (abstract(1, 4096, n) if bits == 16 else packed,) * count
        rope = (abstract(m, head_dim // 2),) * 2 if head_dim else None
        problem = Problem(abstract(1, m, 4096), (Output(weights, rope=rope),), jnp.bfloat16)
        assert sm80_tiles.choose_tiles(problem, Target(84, False, 8.6, 99 * 1024)).stages >= 2


@pytest.mark.rotated
@pytest.mark.sample(1)
@pytest.mark.parametrize("case", list(quantized.cases()), ids=lambda case: case.name)
def test_quantized_benchmark_cases(case):
    dense = abstract(case.m, quantized.K), abstract(quantized.K, quantized.N)
    assert_only_kernels(pk.quant_matmul, *jax.eval_shape(case.quantized, *dense))


@pytest.mark.slow
@pytest.mark.parametrize("m", [64, 8192])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_quant_matmul_with_every_option(m, dtype):
    def multiply(x, w, bias, residual):
        w = pk.quantize(w, 4, 32, symmetric=False)
        y = pk.quant_matmul(x, w, bias, "gelu_exact", residual, out_dtype=dtype)
        return pk.quant_matmul(pk.quantize(x, 4, 64, axis=-1), w, bias, "relu", y, out_dtype=dtype)

    x, w = (abstract(*shape, dtype=jnp.float16) for shape in ((m, 4099), (4099, 2001)))
    y = abstract(m, 2001, dtype=dtype)
    with jax.enable_x64(dtype == jnp.float16):
        assert_only_kernels(with_gradients(multiply), y, x, w, abstract(2001), y)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rate"), [("SmolLM2-135M", 0), ("GPT-2", 0.1), ("gpt-oss-20b", 0)]
)
def test_training(name, rate):
    model = outline(name)
    model = jax.tree.map(lambda w: w if w.ndim > 1 else w.update(dtype=jnp.float32), model)

    def loss(model, tokens):
        return model.loss(tokens, tokens, dropout=Dropout(rate, jax.random.key(0)), remat=True)

    text = assert_only_kernels(jax.grad(loss), model, abstract(8, 313, dtype=jnp.int32))
    assert not re.search(r"stablehlo\.transpose .*xbf16>", text)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
def test_training_on_packed_rows_with_each_tokens_loss(fp8):
    model = outline("SmolLM2-135M")
    for layer in linears(model).values():
        layer.fp8 = fp8

    def loss(model, tokens):
        options = {"reduction": "none", "z_loss": 1e-4, "label_smoothing": 0.1}
        return model.loss(tokens, tokens, segment_ids=tokens, **options).max()

    text = lower_for_cuda(jax.grad(loss), model, abstract(8, 313, dtype=jnp.int32))
    assert "dot_general" not in text and ("gemm_fp8" in text) == fp8


@pytest.mark.rotated
@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "case",
    [*kernels.cases(), *paged.cases(), *gradients.cases(), *vision.cases(), *wide.cases()],
    ids=lambda case: case.name,
)
def test_benchmark_cases(case):
    assert_only_kernels(case.ours, *(abstract(*shape, dtype=case.dtype) for shape in case.shapes))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [*delta_rule.prompts(1, 8192), delta_rule.decoding(64)], ids=lambda case: case.name
)
def test_delta_rule_benchmark_cases(case):
    text = lower_for_cuda(case.ours, *jax.eval_shape(case.operands))
    assert "delta_rule_" in text and "dot_general" not in text


@pytest.mark.sample(1)
@pytest.mark.parametrize("head_dim", [20, 96, 256])
def test_attention_with_every_option(head_dim):
    def attend(q, k, ids):
        rope, lengths = pk.rope_tables(jnp.arange(313), head_dim), ids[:, 0]
        options = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}
        options |= {"rope": rope, "segment_ids": ids, "q_lengths": lengths, "kv_lengths": lengths}
        flash = with_gradients(lambda q, k: pk.flash_attention(q, k, k, True, window=99, **options))
        _, (out, k) = flash(q, q, k)
        return pk.decode_attention(out[:, 0], k, k, lengths, window=99)

    q, k = (abstract(2, 313, heads, head_dim, dtype=jnp.float16) for heads in (8, 2))
    assert_only_kernels(attend, q, k, abstract(2, 313, dtype=jnp.int32))


@pytest.mark.slow
def test_attention_with_every_change_to_its_scores():
    def loss(q, bias, per_head, window):
        options = {"bias": bias, "mask": bias > 0, "alibi_slopes": per_head, "sinks": per_head}
        out = pk.flash_attention(q, q, q[..., :32], True, window=window, softcap=9, **options)
        return out.astype(jnp.float32).sum()

    operands = abstract(2, 313, 2, 64), abstract(2, 313, 313), abstract(2), abstract(dtype="int32")
    text = assert_only_kernels(jax.grad(loss, (0, 1)), *operands)
    assert "flash_attention_dbias" in text and "flash_attention_dslopes" not in text
    assert "2x2x313x313" not in text


@pytest.mark.parametrize("head_dim", [96, 256])
def test_paged_attention_with_every_option(head_dim):
    def attend(q, pages, table, new):
        lengths = table[:, 0], table[:, 1]
        options = {"softcap": 9, "sinks": q[0, :, 0], "alibi_slopes": q[1, :, 0], "window": 99}
        return pk.paged_attention(q, pages, -pages, table, *lengths, new=(new, new), **options)

    q, new = (abstract(313, heads, head_dim) for heads in (6, 2))
    assert_only_kernels(
        attend, q, abstract(50, 128, 2, head_dim), abstract(5, 9, dtype="int32"), new
    )


@pytest.mark.parametrize("m", [64, 8192])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_matmul_with_every_option(m, dtype):
    def multiply(a, b, bias, residual):
        return pk.matmul(a, b, bias, "gelu_exact", residual, out_dtype=dtype)

    residual = abstract(m, 2001, dtype=dtype)
    assert_only_kernels(multiply, abstract(m, 4099), abstract(4099, 2001), abstract(2001), residual)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size", "batch"), [("alexnet", 224, 256), ("resnet18", 97, 3), ("mlp", 28, 128)]
)
def test_classifiers(family, size, batch):
    config = Settings(Model(family).config(size, 3, ["a", "b"]), "")
    model = nnx.eval_shape(lambda: build(config, Init(jnp.bfloat16, nnx.Rngs(0))))

    def loss(model, images):
        return pk.cross_entropy(model(images), jnp.zeros(batch, int))

    assert_only_kernels(jax.grad(loss), model, abstract(batch, size, size, 3))


@pytest.mark.rotated
@pytest.mark.slow
def test_flux_at_full_size():
    denoiser, autoencoder = (full_size(part)[0] for part in ("transformer", "vae"))
    tokens, text = abstract(45, 64, 128, dtype=jnp.float32), abstract(512, 7680)
    text = assert_only_kernels(velocity, denoiser, tokens, text)
    assert "rotate_qk" not in text
    assert_only_kernels(lambda vae, x: vae.encode(vae.decode(x)), autoencoder, tokens)


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (test_real_models, ("Llama-3.1-8B", 1, 64)),
        (test_real_models, ("Qwen2.5-7B with a window", 64, 512)),
        (test_real_models, ("SmolLM2-135M", 1, 313)),
        (
            test_quantized_models,
            ("Llama-3.1-8B", 32, {"bits": 4, "group_size": 32, "symmetric": False}),
        ),
        (test_quantized_models, ("GPT-2", 64, {"bits": 8, "group_size": None})),
        (test_training, ("GPT-2", 0.1)),
        (test_attention_with_every_option, (128,)),
        (test_attention_with_every_option, (256,)),
        (test_paged_attention_with_every_option, (256,)),
        (test_paged_attention_with_every_option, (512,)),
    ],
)
def test_on_the_portable_tier_with_the_least_shared_memory(test, arguments):
    with pk.use_architecture("sm_86"):
        test(*arguments)


def encoder_outline(model_type, width, labels=0):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 12}
    values = {"model_type": model_type, "vocab_size": 30522, "num_hidden_layers": 1, **sizes}

    def build():
        init = Init(jnp.bfloat16, nnx.Rngs(0))
        model = Bert(bert_config(Settings(values, model_type)), init)
        last = stages.Dense(width, labels, jnp.tanh, init) if labels else stages.Normalize()
        return EncoderModel(model, stages.Pooling(("mean",)), [last])

    return nnx.eval_shape(build)


def encode(model, tokens):
    return model(PackedTexts(*[tokens] * 4), tokens.size // 8)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [9.0, 8.6])
@pytest.mark.parametrize(
    ("model", "shape"), [(("bert", 384, 1), (1, 64)), (("mpnet", 768), (64, 512))], ids=str
)
@pytest.mark.rotated
def test_encoders(model, shape, capability):
    operands = encoder_outline(*model), abstract(*shape, dtype=jnp.int32)
    with pk.explain() as choices:
        text = lower_for_cuda(lambda *x: encode(*x), *operands, capability=capability)
    assert {choice.implementation for choice in choices} == {"pallas"}
    assert "dot_general" not in text


def test_memory_bound_ops_on_ampere():
    def ops(x, scale):
        return pk.softmax(pk.swiglu(pk.max_pool(pk.layer_norm(x, scale), 2)))

    operands = abstract(1, 2, 2, 288), abstract(1, 4, 4, 576), abstract(576)
    text = lower_for_cuda(with_gradients(ops), *operands, capability=8.0)
    assert all(f"{op}_backward" in text for op in ("layer_norm", "max_pool", "silu", "softmax"))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.checkpoint, jax.vmap])
def test_attention_takes_one_pass_only_when_it_may(transform):
    def launches(length, **options):
        attend = transform(lambda q: pk.flash_attention(q, q, q, True, **options))
        q = abstract(*[3] * (transform is jax.vmap), 1, length, 2, 64)
        return set(
            re.findall(
                r"flash_attention_(dq|backward)", lower_for_cuda(with_gradients(attend), q, q)
            )
        )

    assert launches(4096, deterministic=False) == {"backward"}
    assert launches(4096) == launches(1024, deterministic=False) == {"dq"}


@pytest.mark.slow
def test_with_64_bit_types_enabled():
    def ops(x, w):
        q = pk.matmul(pk.rms_norm(x, w[0]), w).reshape(1, 99, 2, 64)
        out = pk.decode_attention(pk.flash_attention(q, q, q, causal=True)[:, 0], q, q, [5])
        return pk.matmul(out.reshape(1, 128), w), jax.grad(loss, (0, 1))(x, w)

    def loss(x, w):
        q = pk.matmul(pk.rms_norm(x, w[0]), w, w[0], "relu").reshape(1, 99, 2, 64)
        out = pk.flash_attention(q, q, q, dropout_rate=0.1, dropout_key=jax.random.key(0))
        return pk.linear_cross_entropy(out.reshape(99, 128), w, jnp.arange(99))

    def classify(x, w):
        y = pk.avg_pool(pk.max_pool(pk.silu(pk.conv2d(x, w, 2)), 2), 2, 1, "SAME")
        return pk.cross_entropy(pk.softmax(y[:, 0, 0]), jnp.arange(2))

    with jax.enable_x64(True):
        assert_only_kernels(ops, abstract(99, 128), abstract(128, 128))
        assert_only_kernels(jax.grad(classify, (0, 1)), abstract(2, 8, 8, 3), abstract(3, 3, 3, 8))


def test_the_activations_of_a_short_k_keep_an_axis_of_panels():
    """Without it, a GPU multiplies int4's padding by the first panel. The simulator does not."""
    w = jax.eval_shape(lambda w: pk.quantize(w, 4, 128), abstract(33, 129))
    assert "tensor<1x65x2x64xbf16>" in assert_only_kernels(pk.quant_matmul, abstract(65, 33), w)


@pytest.mark.parametrize(("kept", "launches"), [((), 2), (("pallas_kernels.flash_attention",), 1)])
def test_a_checkpoint_policy_can_keep_attention(kept, launches):
    def loss(q):
        return (pk.flash_attention(q * 2, q, q, causal=True) ** 2).sum()

    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    step = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
    with as_gpu(9.0):
        assert forward_launches(step, jnp.zeros((1, 128, 2, 64), jnp.bfloat16)) == launches


def test_remat_runs_each_layers_attention_once():
    model = nnx.eval_shape(lambda: random_llama.build(random_llama.resized(2)))
    tokens = jnp.zeros((1, 128), int)
    step = jax.value_and_grad(lambda model: model.loss(tokens, tokens, remat=True))
    with as_gpu(9.0):
        assert forward_launches(step, model) == 2


def forward_launches(function, *operands):
    """Counts the launches of attention's forward kernel."""

    def count(jaxpr):
        inner = (sub for eqn in jaxpr.eqns for sub in jax.extend.core.jaxprs_in_params(eqn.params))
        own = sum(eqn.params.get("name") == "flash_attention" for eqn in jaxpr.eqns)
        return own + sum(map(count, inner))

    return count(jax.make_jaxpr(function)(*operands).jaxpr)
