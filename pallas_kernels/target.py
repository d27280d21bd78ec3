"""What a kernel is built for: the GPU that JAX is tracing for, or the simulator."""

import contextlib
import dataclasses
import os
from typing import Any

import jax

SMEM_BYTES = 227 * 1024  # The most shared memory that one Hopper thread block can have.
_H100_SMS = 132
_VARIABLE = "PALLAS_KERNELS_ARCH"
_FORCIBLE = {"sm_80": 8.0, "sm_86": 8.6, "sm_89": 8.9}


@dataclasses.dataclass(frozen=True)
class Target:
    """The GPU that a kernel is built for. It is a static argument of every kernel."""

    sms: int = _H100_SMS
    interpret: bool = False
    capability: float = 9.0
    smem: int = SMEM_BYTES  # The most that a thread block can have.
    chip: str = "simulator"  # Names its table of tuned tiles.

    @property
    def portable(self) -> bool:
        """Whether its matmuls use `mma`, and not Hopper's `wgmma` and TMA."""
        return self.capability != 9


@dataclasses.dataclass(frozen=True)
class _NamedGpu(jax.sharding.AbstractDevice):
    compute_capability: str  # Mosaic GPU reads this, which the base class lacks.


# Unlike a ContextVar, a user context is part of jit's cache key.
_forced = jax.make_user_context(os.environ.get(_VARIABLE) or "auto")


def use_architecture(architecture: str) -> contextlib.AbstractContextManager[Any]:
    """Inside a `with` block, builds the kernels as for an older GPU, and runs them on this one.

    "sm_80" gives an A100's kernels, "sm_86" and "sm_89" those of an RTX 3090 and 4090, and "auto"
    the GPU's own. The environment variable PALLAS_KERNELS_ARCH sets it for a whole process.
    """
    _parsed("architecture", architecture)
    return _forced(architecture)


def current_device() -> Any:
    """Returns the device that the code being traced will run on, perhaps an absent one."""
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if hasattr(abstract, "compute_capability"):
        return abstract
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def capability(device: Any) -> float | None:
    """Returns an NVIDIA GPU's compute capability, such as 9.0, or None for any other device."""
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    return float(f"{major}.{minor}") if dot else None


def forced_capability() -> float | None:
    return _parsed(_VARIABLE, _forced.value)


def current_target(interpret: bool = False) -> Target:
    device = current_device()
    own = 9.0 if interpret else capability(device) or 0.0
    built_for = forced_capability() or own
    # So few SMs that the simulator's small inputs still make a persistent kernel loop.
    sms = 4 if interpret else getattr(device, "core_count", _H100_SMS)
    chip = "simulator" if interpret else device.device_kind
    chip += f" as sm_{built_for * 10:.0f}" if built_for != own else ""
    return Target(sms, interpret, built_for, min(map(_smem, (own, built_for))), chip)


def gpu_name(compute_capability: float) -> str:
    return f"an sm_{compute_capability * 10:.0f} GPU"


def as_gpu(compute_capability: float) -> contextlib.AbstractContextManager[Any]:
    """Makes what is traced inside a `with` block lower for such a GPU, present or not."""
    device = _NamedGpu(gpu_name(compute_capability), None, "gpu", str(compute_capability))
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def _smem(compute_capability: float) -> int:
    if 9 <= compute_capability < 12:
        return SMEM_BYTES
    return (163 if compute_capability in (8.0, 8.7) else 99) * 1024


def _parsed(what: str, architecture: str) -> float | None:
    if (name := str(architecture).strip().lower()) != "auto" and name not in _FORCIBLE:
        raise ValueError(f"{what} must be auto, {', '.join(_FORCIBLE)}, not {architecture!r}")
    return _FORCIBLE.get(name)
