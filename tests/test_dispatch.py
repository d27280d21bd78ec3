import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from models.checkpoint.read import resolve_dtype
from models.files.json_config import Settings
from pallas_kernels import fallback
from pallas_kernels.target import as_gpu
from tests.support import KERNEL, lower_for_cuda, normals, runs_attention


@pytest.fixture(autouse=True)
def forget_warnings():
    fallback.warn_once.cache_clear()


def trace_matmul(dtype=jnp.bfloat16, **options):
    x = jax.ShapeDtypeStruct((8, 8), dtype)
    with pk.explain() as choices:
        jax.eval_shape(lambda x: pk.matmul(x, x, **options), x)
    return choices[0]


@pytest.mark.parametrize(
    ("capability", "dtype", "reason"),
    [
        (9.0, jnp.float64, "not float64"),
        (8.6, jnp.float32, "matmul .* needs a Hopper GPU, not an sm_86 GPU"),
        (7.5, jnp.float16, "need an NVIDIA GPU from Ampere on, not an sm_75 GPU"),
    ],
)
def test_a_fallback_on_a_gpu_warns_once_and_says_why(capability, dtype, reason):
    with (
        jax.enable_x64(True),
        as_gpu(capability),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        choices = [trace_matmul(dtype), trace_matmul(dtype)]
        with pytest.raises(ValueError, match=reason):
            trace_matmul(dtype, implementation="pallas")
    [warning] = caught
    assert warning.category is pk.FallbackWarning
    assert re.search(reason, str(warning.message))
    assert [choice.implementation for choice in choices] == ["xla", "xla"]


@pytest.mark.parametrize(
    ("precision", "expected"),
    [(None, "pallas"), ("tensorfloat32", "pallas"), ("highest", "xla"), ("F32_F32_F32", "xla")],
)
@pytest.mark.filterwarnings("ignore:.*rules out")
def test_tf32_only_where_the_precision_allows_it(precision, expected):
    with as_gpu(9.0), jax.default_matmul_precision(precision):
        assert trace_matmul(jnp.float32).implementation == expected


def test_a_t4_gives_one_notice_for_all_ops():
    x = jax.ShapeDtypeStruct((8, 8), jnp.float16)
    with as_gpu(7.5), pytest.warns(pk.FallbackWarning, match="every op") as caught:
        jax.eval_shape(lambda x: pk.softmax(pk.rms_norm(pk.matmul(x, x), x[0])), x)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("device", "if_stored_in_float16", "otherwise"),
    [
        ({"platform": "gpu", "compute_capability": "7.5"}, "float16", "float32"),
        ({"platform": "gpu", "compute_capability": "12.0"}, "bfloat16", "bfloat16"),
        ({"platform": "gpu", "compute_capability": "gfx942"}, "bfloat16", "bfloat16"),
        ({"platform": "tpu"}, "bfloat16", "bfloat16"),
    ],
)
def test_the_automatic_dtype_suits_the_device(device, if_stored_in_float16, otherwise, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(**device)])
    half, wide = (Settings({"torch_dtype": name}, "") for name in ("float16", "bfloat16"))
    assert resolve_dtype("auto", half) == if_stored_in_float16
    assert resolve_dtype("auto", wide) == resolve_dtype("auto") == otherwise


def test_a_forced_architecture_is_part_of_the_jit_cache_key():
    multiply, x = jax.jit(lambda x: pk.matmul(x, x)), jax.ShapeDtypeStruct((8, 8), jnp.bfloat16)
    for architecture in "auto", "SM_89", "auto":
        with pk.use_architecture(architecture):
            assert ("mma_gemm" in lower_for_cuda(multiply, x)) == (architecture != "auto")
    with pytest.raises(ValueError, match="must be auto, sm_80, sm_86, sm_89, not 'sm_75'"):
        pk.use_architecture("sm_75")


def test_a_cpu_uses_xla_without_a_warning():
    with jax.default_device(jax.devices("cpu")[0]):
        assert trace_matmul().implementation == "xla"


def test_an_argument_wins_over_the_context():
    with pk.use_implementation("interpret"):
        assert trace_matmul().implementation == "interpret"
        assert trace_matmul(implementation="xla").implementation == "xla"


def test_the_context_is_part_of_the_jit_cache_key():
    norm, operands = jax.jit(lambda x, scale: pk.rms_norm(x, scale)), normals((4, 64), (64,))
    pk.rms_norm(*operands, implementation=KERNEL)  # The first kernel changes JAX's key, once.
    with pk.explain() as choices:
        for implementation in "xla", KERNEL, "xla":
            with pk.use_implementation(implementation):
                norm(*operands)
    assert [choice.implementation for choice in choices] == ["xla", KERNEL]


@pytest.mark.slow
@runs_attention
def test_an_op_with_no_backward_kernel_is_differentiated_by_xla_with_a_warning():
    def gradient(implementation):
        def loss(q, k):
            return pk.decode_attention(q, k, k, [5], implementation=implementation).sum()

        return np.float32(jax.grad(loss, 1)(*normals((1, 2, 64), (1, 8, 1, 64))))

    with pytest.warns(pk.FallbackWarning, match="gradient of decode_attention runs through XLA"):
        np.testing.assert_allclose(gradient(KERNEL), gradient("xla"), atol=0.05)
