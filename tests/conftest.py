import ctypes
import fcntl
import gc
import os
import platform

import hypothesis
import jax
import pytest

pytest_plugins = ["tests.launches", "tests.selection"]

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


def release_memory():
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(scope="module", autouse=True)
def release_programs():
    """Or each worker's compiled programs add up to 5 GB."""
    yield
    jax.clear_caches()
    release_memory()


@pytest.fixture(autouse=True)
def one_real_model_at_a_time(request, tmp_path_factory):
    """Each takes up to 10 GB, so the workers take turns, and give the memory back."""
    if not request.node.get_closest_marker("hub"):
        yield
        return
    with (tmp_path_factory.getbasetemp().parent / "real-models.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        release_memory()
