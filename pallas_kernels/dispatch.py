"""Chooses between an op's kernel and its XLA reference, and says why."""

import contextlib
import contextvars
import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from pallas_kernels.fallback import warn_once
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.sharding import varying_like
from pallas_kernels.target import (
    Target,
    capability,
    current_device,
    current_target,
    forced_capability,
    gpu_name,
)

Implementation = Literal["auto", "pallas", "interpret", "xla"]


@dataclasses.dataclass(frozen=True)
class Choice:
    """How one call of an op was carried out."""

    op: str
    operands: str
    implementation: Implementation
    reason: str


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What dispatch needs to know about a kernel, for one call."""

    run: Callable[..., Any]  # Takes the op's operands and `target=`.
    design: str
    obstacle: str | None = None  # Why it cannot take these operands.
    hopper_only: bool = False
    portable_design: str | None = None  # If the portable tier has another design.
    simulator_since: tuple[int, int] = (0, 11)  # The first JAX that can interpret Hopper's.
    # The two halves of a custom VJP, which also take `target=`. Without them, XLA differentiates.
    vjp: tuple[Callable[..., Any], Callable[..., Any]] | None = None
    slower: str | None = None  # Why XLA is faster here, so that "auto" takes it.


def bind(options: Mapping[str, Any], *functions: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Gives the same static arguments to a kernel, the halves of its VJP and its reference."""
    return [functools.partial(function, **options) for function in functions]


# Unlike a ContextVar, a user context is part of jit's cache key.
_default = jax.make_user_context("auto")
_choices = contextvars.ContextVar[list[Choice] | None]("choices", default=None)


def use_implementation(implementation: Implementation) -> contextlib.AbstractContextManager[Any]:
    """Sets the implementation of every op inside a `with` block that is left at "auto".

    The setting is part of `jax.jit`'s cache key, so jitted functions follow it.
    """
    return _default(_checked(implementation))


@contextlib.contextmanager
def explain() -> Iterator[list[Choice]]:
    """Collects a record for each op that is traced inside a `with` block.

    A record has `op`, `operands`, `implementation` and `reason`. A jitted function that
    JAX has already traced adds none.
    """
    choices: list[Choice] = []
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)


def dtype_obstacle(dtype: DTypeLike, *also_allowed: DTypeLike) -> str | None:
    allowed = [jnp.dtype(each).name for each in (jnp.bfloat16, jnp.float16, *also_allowed)]
    name = jnp.dtype(dtype).name
    return None if name in allowed else f"the kernel takes {' or '.join(allowed)}, not {name}"


def dispatch[T](
    op: str,
    implementation: Implementation,
    kernel: Kernel,
    reference: Callable[..., T],
    operands: tuple[Any, ...],
    main_operands: Mapping[str, Any],
) -> T:
    """Runs `kernel` or `reference` on `operands`; `main_operands` describe the call."""
    requested = _default.value if _checked(implementation) == "auto" else implementation
    target = current_target(interpret=requested == "interpret")
    if any(x.size == 0 for x in main_operands.values()):
        chosen = typing.cast(Implementation, "xla")
        reason = "an operand is empty"
    else:
        chosen, reason = _choose(op, requested, kernel, target)
    if (choices := _choices.get()) is not None:
        shapes = (f"{name} {x.dtype}{list(x.shape)}" for name, x in main_operands.items())
        choices.append(Choice(op, ", ".join(shapes), chosen, reason))
    if chosen == "xla":
        return reference(*operands)
    _warn_if_gathered(op, jax.tree.leaves(operands))
    return _differentiable(op, kernel, reference, target)(*varying_like(operands, operands))


def _checked(implementation: Implementation) -> Implementation:
    if implementation not in (known := typing.get_args(Implementation)):
        raise ValueError(f"implementation must be one of {known}, not {implementation!r}")
    return implementation


def _choose(
    op: str, requested: Implementation, kernel: Kernel, target: Target
) -> tuple[Implementation, str]:
    if requested == "xla":
        return "xla", "requested"
    device = current_device()
    obstacle = kernel.obstacle
    design = (target.portable and kernel.portable_design) or kernel.design
    if kernel.hopper_only and target.portable:
        name = gpu_name(forced) if (forced := forced_capability()) else device.device_kind
        obstacle = f"the kernel for these operands needs a Hopper GPU, not {name}"
    if requested == "interpret":
        if obstacle:
            raise ValueError(f"{op} cannot be interpreted: {obstacle}")
        if jax.__version_info__ < kernel.simulator_since and not target.portable:
            raise ValueError(
                "{} cannot be interpreted before JAX {}.{}".format(op, *kernel.simulator_since)
            )
        return "interpret", design

    if has_no_kernels := (capability(device) or 0) < 8:
        obstacle = f"the kernels need an NVIDIA GPU from Ampere on, not {device.device_kind}"
    if obstacle is None:
        if kernel.slower and requested == "auto":
            return "xla", kernel.slower
        return "pallas", design
    if requested == "pallas":
        raise ValueError(f"{op} cannot use implementation='pallas': {obstacle}")
    if device.platform != "cpu":
        warn_once(f"{'every op' if has_no_kernels else op} runs through XLA: {obstacle}")
    return "xla", obstacle


def _warn_if_gathered(op: str, operands: Iterable[jax.Array]) -> None:
    meshes = (jax.typeof(x).sharding.mesh for x in operands)
    if any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes):
        warn_once(
            f"{op} runs whole on every device, since XLA cannot split a kernel along an Auto "
            "mesh axis: make the axes Explicit, or call the op inside jax.shard_map"
        )


def _differentiable(
    op: str, kernel: Kernel, reference: Callable[..., Any], target: Target
) -> Callable[..., Any]:
    def on_target(function: Callable[..., Any]) -> Callable[..., Any]:
        @standard_promotion()
        def call(*operands: Any) -> Any:
            with jax.enable_x64(False):  # A kernel's indices are 32-bit.
                return function(*operands, target=target)

        return call

    @standard_promotion()
    def through_xla(operands: tuple[Any, ...], cotangent: Any) -> Any:
        warn_once(f"the gradient of {op} runs through XLA: it has no backward kernel")
        return jax.vjp(reference, *operands)[1](cotangent)

    run = on_target(kernel.run)
    function = jax.custom_vjp(run)
    if kernel.vjp:
        forward, backward = map(on_target, kernel.vjp)
        function.defvjp(lambda *operands: _named(op, forward(*operands), operands), backward)
    else:
        function.defvjp(lambda *operands: (run(*operands), operands), through_xla)
    return function


def _named[T](op: str, outputs: T, operands: Any) -> T:
    """Names the results and the saved arrays, so that a `jax.checkpoint` policy can keep them."""
    known = {id(x): x for x in jax.tree.leaves(operands)}

    def name(x: Any) -> Any:
        if id(x) not in known:  # A result that is also saved must be kept only once.
            known[id(x)] = checkpoint_name(x, f"pallas_kernels.{op}")
        return known[id(x)]

    return jax.tree.map(name, outputs)
