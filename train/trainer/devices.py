"""Places weights and batches on all the devices of all the hosts."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from train.trainer.settings import Hosts, Run

_AXIS = "batch"


def connect(hosts: Hosts) -> None:
    """Joins the other hosts. It must come before anything else touches a device."""
    if not hosts.coordinator:
        return
    address = None if hosts.coordinator.lower() == "auto" else hosts.coordinator
    visible = jax.config.read("jax_cuda_visible_devices")
    jax.distributed.initialize(address, hosts.count, hosts.index)
    # Under a launcher JAX gives each process one GPU, even if it has its host to itself.
    if not (_shares_its_host() or os.environ.get("JAX_LOCAL_DEVICE_IDS")):
        jax.config.update("jax_cuda_visible_devices", visible)


def _shares_its_host() -> bool:
    """Returns whether Slurm or Open MPI has started several of the processes on one host."""
    if local := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return int(local) > 1
    nodes = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_JOB_NUM_NODES")
    return bool(nodes) and int(os.environ.get("SLURM_NTASKS", 1)) > int(nodes or 1)


def is_first_host() -> bool:
    return jax.process_index() == 0


def wait_for_hosts() -> None:
    on_any_host(False)


def on_any_host(flag: bool) -> bool:
    """Returns whether any host's flag is set. Every host must ask at the same point."""
    return bool(multihost_utils.process_allgather(flag).any()) if jax.process_count() > 1 else flag


def gather(tree: Any) -> Any:
    """Returns whole NumPy arrays, on every host."""
    return (
        multihost_utils.process_allgather(tree, tiled=True)
        if jax.process_count() > 1
        else jax.device_get(tree)
    )


def on_first_device(weight: Any) -> jax.Array:
    """Returns a placed weight whole on one device. It is not copied, unless FSDP has split it."""
    return jax.device_put(weight, weight.sharding.update(spec=jax.P())).addressable_data(0)


class Placement:
    """One explicit mesh axis, along which the batch is split, and with FSDP the matrices."""

    def __init__(self, run: Run) -> None:
        count = jax.device_count()
        if run.batch_size % (run.accumulation * count):
            raise ValueError(
                f"batch_size {run.batch_size} must be a multiple of accumulation "
                f"{run.accumulation} times the {count} device(s)"
            )
        self.mesh = jax.sharding.Mesh(jax.devices(), (_AXIS,), (jax.sharding.AxisType.Explicit,))
        self._run = run

    def weight(self, weight: Any) -> jax.Array:
        """Places a weight. FSDP splits a matrix along its first axis that the devices divide."""
        axes = [i for i, size in enumerate(weight.shape) if size % self.mesh.size == 0]
        split = self._run.fsdp and weight.ndim > 1 and axes
        return self._put(weight, jax.P(*[None] * axes[0], _AXIS) if split else jax.P())

    def batch(self, batch: Any) -> Any:
        """Places a batch, which every host has whole, as `[slices, examples, ...]`."""
        shape = self._run.accumulation, -1
        return jax.tree.map(
            lambda x: self._put(x.reshape(*shape, *x.shape[1:]), jax.P(None, _AXIS)), batch
        )

    def batches(self, batches: Sequence[Any]) -> Any:
        """Places several batches as `batch` does, after an axis for the steps."""
        shape = len(batches), self._run.accumulation, -1
        spec = jax.P(None, None, _AXIS)
        return jax.tree.map(
            lambda *xs: self._put(np.stack(xs).reshape(*shape, *xs[0].shape[1:]), spec), *batches
        )

    def _put(self, array: Any, spec: jax.P) -> jax.Array:
        sharding = jax.NamedSharding(self.mesh, spec)
        if isinstance(array, jax.Array) and self.mesh.size == 1:
            return jax.device_put(array, sharding)  # It shares the memory.
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)
