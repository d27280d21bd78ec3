"""What a kernel is built for: the GPU that JAX is tracing for, or the simulator."""

import dataclasses
from typing import Any

import jax

SMEM_BYTES = 227 * 1024  # The most shared memory that one Hopper block can have.
_H100_CORES = 132


@dataclasses.dataclass(frozen=True)
class Target:
    """A static argument of every kernel."""

    cores: int = _H100_CORES
    interpret: bool = False


# So few cores that small inputs still make a persistent kernel loop over tiles.
SIMULATOR = Target(cores=4, interpret=True)


def current_device() -> Any:
    """The device that the code being traced will run on, perhaps an absent one."""
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if hasattr(abstract, "compute_capability"):
        return abstract
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def capability(device: Any) -> float | None:
    """An NVIDIA GPU's compute capability, such as 9.0; None for any other device."""
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    return float(f"{major}.{minor}") if dot else None


def target_for(device: Any) -> Target:
    return Target(getattr(device, "core_count", _H100_CORES))
