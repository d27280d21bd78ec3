import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_kernels as pk
from models.nn.layers import Init
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig, LayerSpec
from models.text.llama import Llama
from models.text.mixers.attention import AttentionSpec
from models.text.rope import RopeConfig
from pallas_kernels import lowering_cache
from pallas_kernels.lowering_cache import kept
from pallas_kernels.target import as_gpu
from tests.support import KERNEL, ON_GPU, normals


@pytest.fixture
def folder(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    with lowering_cache.enabled(True):
        yield tmp_path / "lowered"
    jax.config.update("jax_compilation_cache_dir", before)


def scaled(factor, x):
    return jax.jit(kept(lambda x: {"y": x["x"] * factor}))({"x": np.float32(x)})["y"].tolist()


def test_a_second_start_lowers_nothing(folder, monkeypatch):
    assert scaled(2, [1, 2]) == [2, 4]
    monkeypatch.delattr(jax.export, "export")
    assert scaled(2, [3, 4]) == [6, 8]


def test_without_a_folder_a_process_lowers_once(folder, monkeypatch):
    jax.config.update("jax_compilation_cache_dir", None)
    assert scaled(7, [1]) == [7]
    monkeypatch.delattr(jax.export, "export")
    assert scaled(7, [3]) == [21]
    assert not folder.exists()


def test_other_code_or_shapes_are_other_programs(folder):
    assert [scaled(2, [1]), scaled(3, [1]), scaled(3, [1, 1])] == [[2], [3], [3, 3]]
    assert len(list(folder.iterdir())) == 3


def test_models_that_differ_only_in_a_constant_array(folder):
    results = []
    for scaling in (1.0,) * 8, (1.0,) * 7 + (99.0,), (99.0,) + (1.0,) * 7:
        mixer = AttentionSpec(2, 2, 16, RopeConfig(16, scaling=scaling))
        config = DecoderConfig(32, 64, 32, (LayerSpec(mixer, MLPSpec(32)),))
        weights, structure = jax.tree.flatten(Llama(config, Init(jnp.float32, nnx.Rngs(0))))

        def logits(weights, structure=structure):
            with pk.use_implementation("xla"):
                return structure.unflatten(weights)(jnp.arange(32)[None])

        results.append(jax.jit(kept(logits))(weights))
    assert len(list(folder.iterdir())) == 3
    assert (results[0] != results[2]).any()


def test_a_constant_array_inside_a_loop_inside_a_call(folder):
    def total(weights):
        inner = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x * weights, x))
        return jax.jit(kept(inner))(np.ones(2000, np.float32)).sum()

    weights = np.ones(2000, np.float32)
    assert total(weights) == 2000
    assert total(np.where(np.arange(2000) == 1000, 3, weights)) == 2008


@pytest.mark.parametrize("length", [0, 30])
def test_a_damaged_file_is_made_again(folder, length):
    scaled(2, [1])
    [path] = folder.iterdir()
    path.write_bytes(path.read_bytes()[:length])
    assert scaled(2, [5]) == [10]
    assert path.stat().st_size > length


def test_a_folder_that_cannot_be_written(folder):
    folder.touch()
    with pytest.warns(UserWarning, match="cannot keep the lowered kernel"):
        assert scaled(2, [1]) == [2]


@pytest.mark.parametrize("devices", [1, 2])
def test_only_a_mesh_of_one_device_keeps_its_kernels(folder, devices):
    if devices > jax.device_count():
        pytest.skip("it needs two devices")
    with jax.set_mesh(jax.make_mesh((devices,), ("a",), devices=jax.devices()[:devices])):
        x = jax.device_put(np.float32([1, 2]), jax.P("a"))
        doubled = jax.shard_map(kept(lambda x: 2 * x), out_specs=jax.P("a"), check_vma=False)
        whole = jax.reshard(x, jax.P())
        y = jax.jit(lambda x, whole: doubled(x) + kept(lambda x: 3 * x)(whole))(x, whole)
    assert y.tolist() == [5, 10]
    assert len(list(folder.glob("*"))) == 2 * (devices == 1)


def test_kernels_are_kept_unless_simulated(folder):
    operands = normals((4, 64), (64,))
    with pk.use_implementation(KERNEL):
        with lowering_cache.enabled(False):
            expected = pk.rms_norm(*operands)
        for _ in range(2):
            jax.clear_caches()
            with pk.explain() as choices:
                np.testing.assert_array_equal(
                    jax.jit(lambda *x: pk.rms_norm(*x))(*operands), expected
                )
            assert [choice.implementation for choice in choices] == [KERNEL]
    assert len(list(folder.glob("*"))) == ON_GPU


def test_a_kernel_for_an_absent_gpu_has_a_key_for_each_of_its_settings():
    def key(eps):
        with as_gpu(9.0):
            jaxpr = jax.make_jaxpr(lambda x: pk.rms_norm(x, x[0], eps))(*normals((4, 64)))
        return lowering_cache._key(jaxpr)

    assert key(1e-5) == key(1e-5) != key(1e-6)
