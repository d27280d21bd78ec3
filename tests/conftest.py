import collections
import ctypes
import gc
import os
import platform

import hypothesis
import jax
import pytest

pytest_plugins = ["tests.launches"]

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
os.environ.setdefault("PJRT_NPROC", "8")  # Each simulated warpgroup can hold one of XLA's threads.

# Users set these, and whatever passes with them passes without.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)
if jax.default_backend() == "cpu":  # Here the tests spend most of their time compiling.
    jax.config.update("jax_disable_most_optimizations", True)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    os.environ["PALLAS_KERNELS_TILES"] = str(tmp_path_factory.mktemp("tiles"))


@pytest.fixture(autouse=True)
def release_real_models(request):
    """Or each worker keeps up to 10 GB of dead weights and freed heap until the run ends."""
    yield
    if request.node.get_closest_marker("hub"):
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as slow what needs the hub, and all but an even spread of each sampled test's cases."""
    sampled = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("hub"):
            item.add_marker("slow")
        runs = not any(mark.args[0] for mark in item.iter_markers("skipif"))
        if runs and (mark := item.get_closest_marker("sample")):
            sampled[item.function, mark.args[0]].append(item)
    for (_, count), cases in sampled.items():
        chosen = {(2 * i + 1) * len(cases) // (2 * count) for i in range(count)}
        for i in set(range(len(cases))) - chosen:
            cases[i].add_marker("slow")
