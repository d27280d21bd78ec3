"""The public activations: contracts, argument checks and dispatch."""

import math
import string

import jax
import jax.numpy as jnp

from pallas_kernels.activation import kernel, reference
from pallas_kernels.activation.reference import Activation
from pallas_kernels.dispatch import Implementation, Kernel, bind, dispatch, dtype_obstacle
from pallas_kernels.fallback import warn_once
from pallas_kernels.gpu import elementwise
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.shapes import check_same_float_dtype, check_shape
from pallas_kernels.sharding import over_named_axes


@standard_promotion()
def silu(x: jax.Array, *, implementation: Implementation = "auto") -> jax.Array:
    """Returns `x * sigmoid(x)`, for any shape.

    The kernel takes bfloat16, float16 or float32, and computes in float32. After a matmul,
    `matmul`'s `activation=` saves this pass over memory.
    """
    return _activate("silu", implementation, "silu", {"x": x})


@standard_promotion()
def gelu(
    x: jax.Array, approximate: bool = True, *, implementation: Implementation = "auto"
) -> jax.Array:
    """Returns GELU, by default in the tanh form, as `jax.nn.gelu`. The rest is as in `silu`."""
    return _activate("gelu", implementation, "gelu" if approximate else "gelu_exact", {"x": x})


@standard_promotion()
def swiglu(
    gate: jax.Array, up: jax.Array | None = None, *, implementation: Implementation = "auto"
) -> jax.Array:
    """Returns `silu(gate) * up`, for two arrays of one shape and dtype.

    Given one array, it takes the first half of the last axis as the gate and the second as `up`,
    and reads both in place. After two matmuls, `gated_matmul` saves this pass over memory.
    """
    return _gated("swiglu", implementation, "silu", gate, up)


@standard_promotion()
def geglu(
    gate: jax.Array,
    up: jax.Array | None = None,
    approximate: bool = True,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Returns `gelu(gate, approximate) * up`. The rest is as in `swiglu`."""
    return _gated("geglu", implementation, "gelu" if approximate else "gelu_exact", gate, up)


def _gated(
    op: str,
    implementation: Implementation,
    activation: Activation,
    gate: jax.Array,
    up: jax.Array | None,
) -> jax.Array:
    if up is not None:
        check_shape(op, "up", up, gate.shape)
        return _activate(op, implementation, activation, {"gate": gate, "up": up})
    if gate.ndim == 0 or gate.shape[-1] % 2:
        raise ValueError(f"{op}: without up, the last axis must be two halves, not {gate.shape}")
    return _activate(op, implementation, activation, {"gate": gate}, parts=2)


def _activate(
    op: str,
    implementation: Implementation,
    activation: Activation,
    named: dict[str, jax.Array],
    parts: int = 1,
) -> jax.Array:
    check_same_float_dtype(op, **named)
    passes = kernel.activate, kernel.activate_and_save, kernel.gradients
    run, save, gradients, plain = bind({"activation": activation}, *passes, reference.activate)

    def activate(*arrays: jax.Array) -> jax.Array:
        x = arrays[0]
        shape = x.shape if parts == 1 else (*x.shape[:-1], x.shape[-1] // parts)
        # One long row has the widest vectors, whatever the last axis.
        split = 0 if parts == 1 and x.size <= 2**30 else -1
        rows = math.prod(shape[:split])
        width = math.prod(shape[split:])
        operands = tuple(each.reshape(rows, parts, width) for each in arrays)
        obstacle = dtype_obstacle(x.dtype, jnp.float32) or elementwise.obstacle(
            (rows, width), x.dtype
        )
        chosen = Kernel(run, "one pass", obstacle, vjp=(save, gradients))
        local = dict(zip(named, arrays, strict=True))
        return dispatch(op, implementation, chosen, plain, operands, local).reshape(shape)

    def warn(operand: str) -> None:
        warn_once(f"{op} gathers {operand} from all devices. Give gate and up apart, split alike")

    # Any axis may be split, but for one that holds both halves.
    ndim = next(iter(named.values())).ndim
    layout = string.ascii_letters[: ndim - parts + 1] + "." * (parts - 1)
    layouts = dict.fromkeys(named, layout)
    return over_named_axes(
        lambda **arrays: activate(*(arrays[name] for name in named)), named, layouts, layout, warn
    )
