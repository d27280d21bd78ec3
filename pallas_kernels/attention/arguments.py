"""The checks and conversions that the attention ops share."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.attention.tiles import MAX_HEAD_DIM, MAX_LATENT_DIM
from pallas_kernels.dispatch import dtype_obstacle
from pallas_kernels.fallback import warn_once
from pallas_kernels.shapes import check_same_float_dtype, check_shape
from pallas_kernels.sharding import devices, over_named_axes


def check_heads(op: str, q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    check_same_float_dtype(op, q=q, k=k, v=v)
    if q.ndim != 4 or k.ndim != 4 or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(
            f"{op}: q and k must be [batch, seq, heads, head_dim] with equal batch and "
            f"head_dim, not {q.shape} and {k.shape}"
        )
    check_groups(op, q, k, v)


def check_groups(op: str, q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    check_shape(op, "v", v, (*k.shape[:3], *v.shape[-1:]))
    if k.shape[2] == 0 or q.shape[-2] % k.shape[2]:
        raise ValueError(f"{op}: {q.shape[-2]} heads are no multiple of {k.shape[2]} K/V heads")


def checked_scoring(
    op: str, q: jax.Array, scale: float | None, softcap: float | None, slopes: Any, sinks: Any
) -> Scoring:
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{op}: softcap must be positive, not {softcap}")

    def of_each_head(name: str, values: Any) -> jax.Array | None:
        array = None if values is None else jnp.asarray(values)
        check_shape(op, name, array, q.shape[-2:-1])
        return None if array is None else array.astype(jnp.promote_types(q.dtype, jnp.float32))

    return Scoring(
        max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale),
        softcap and float(softcap),
        slopes=of_each_head("alibi_slopes", slopes),
        sinks=of_each_head("sinks", sinks),
    )


def checked_window(op: str, window: Any, length: int) -> int | None:
    """Returns the window, or None if it is too wide to hide anything."""
    if window is None:
        return None
    if operator.index(window) < 1:
        raise ValueError(f"{op}: window must be at least 1, not {window}")
    return int(window) if window < length else None


def obstacle(q: jax.Array, v_dim: int, scale: float, is_latent: bool = False) -> str | None:
    if is_latent and q.shape[-1] > MAX_LATENT_DIM:
        return f"the kernel takes latent keys of up to {MAX_LATENT_DIM}, not {q.shape[-1]}"
    if (size := max(0 if is_latent else q.shape[-1], v_dim)) > MAX_HEAD_DIM:
        return f"the kernel takes head sizes up to {MAX_HEAD_DIM}, not {size}"
    if scale <= 0:
        return f"the kernel takes a positive scale, not {scale}"
    return dtype_obstacle(q.dtype)


def head_shares(*arrays: tuple[Any, int]) -> int:
    """Returns how many devices share the heads, going by the first (array, axis) that is split."""
    shardings = [(jax.typeof(x).sharding, axis) for x, axis in arrays if x is not None]
    return next((devices(s.mesh, s.spec[axis]) for s, axis in shardings if s.spec[axis]), 1)


def on_each_device(
    op: str,
    function: Callable[..., Any],
    operands: Mapping[str, Any],
    layouts: Mapping[str, str],
    results: Any,
) -> Any:
    """Calls `over_named_axes` with layouts in which `b` is the batch and `h` the heads."""
    return over_named_axes(function, operands, layouts, results, functools.partial(_warn, op))


def _warn(op: str, operand: str) -> None:
    warn_once(
        f"{op} gathers {operand} from all devices. It splits only sequences of a batch and whole "
        "groups of heads, and every operand alike"
    )
