"""Runs kernels compiled on a GPU, and interpreted elsewhere, as PALLAS_KERNELS_ARCH says."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races
from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

import pallas_kernels as pk
from pallas_kernels import target
from pallas_kernels.testing import check_parity, with_gradients

ON_GPU = (target.capability(jax.devices()[0]) or 0) >= 8
KERNEL = "pallas" if ON_GPU else "interpret"
TARGET = target.current_target(interpret=not ON_GPU)
_TOO_OLD = not ON_GPU and not TARGET.portable and jax.__version_info__ < (0, 12)

full_size = pytest.mark.skipif(not ON_GPU, reason="too large to interpret")
two_devices = pytest.mark.skipif(jax.local_device_count() < 2, reason="needs two devices")
hopper_only = pytest.mark.skipif(TARGET.portable, reason="the portable tier has no such kernel")
same_on_both_tiers = pytest.mark.skipif(
    TARGET.portable and not ON_GPU, reason="it launches no portable kernel"
)
runs_attention = pytest.mark.skipif(_TOO_OLD, reason="JAX 0.11 cannot interpret attention")
unpacks_in_registers = pytest.mark.skipif(_TOO_OLD, reason="JAX 0.11 cannot interpret this wgmma")


@contextlib.contextmanager
def precise_xla():
    """Runs every op through XLA, and keeps a GPU from multiplying float32 as TF32."""
    with pk.use_implementation("xla"), jax.default_matmul_precision("highest"):
        yield


def full(*values):
    return pytest.param(*values, marks=full_size)


def normals(*shapes, dtype=jnp.bfloat16, seed=0):
    random = np.random.default_rng(seed)

    def draw(shape):
        values = random.standard_normal(min(math.prod(shape), 1_000_003), np.float32)
        return jax.device_put(np.resize(values.astype(dtype), shape))  # Repeats if large.

    return [draw(shape) for shape in shapes]


def assert_parity(function, *operands):
    result = jax.block_until_ready(check_parity(function, *operands, implementation=KERNEL))
    simulated = not ON_GPU and all(x.size for x in jax.tree.leaves(operands))
    if simulated and jax.__version_info__ < (0, 12):  # Later versions raise on a race.
        assert not get_races().races_found
    return result


def assert_gradient_parity(function, *operands):
    """Checks the result and the gradient of every operand, and returns the gradients."""
    with pk.use_implementation("xla"):
        result = jax.eval_shape(function, *operands)
    cotangent = jax.tree.map(lambda y: normals(y.shape, dtype=y.dtype, seed=7)[0], result)
    return assert_parity(with_gradients(function), cotangent, *operands)[1]


def lower_for_cuda(function, *operands, capability=9.0):
    with target.as_gpu(capability), artificial_shared_memory_limit(target.current_target().smem):
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
