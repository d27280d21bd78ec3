import os

import hypothesis
import jax
import pytest

pytest_plugins = ["tests.launches"]

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
os.environ.setdefault("PJRT_NPROC", "8")  # Each simulated warpgroup can hold one of XLA's threads.

jax.config.update("jax_num_cpu_devices", 4)
if jax.default_backend() == "cpu":  # Here the tests spend most of their time compiling.
    jax.config.update("jax_disable_most_optimizations", True)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    os.environ["PALLAS_KERNELS_TILES"] = str(tmp_path_factory.mktemp("tiles"))
