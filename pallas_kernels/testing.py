"""The parity rule, which every kernel must meet before it is timed, and in the tests."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_kernels.timing import QUICK_TO_COMPILE


def check_parity(
    function: Callable[..., Any], *operands: Any, implementation: pk.Implementation = "pallas"
) -> Any:
    """Returns the kernel's result, or raises AssertionError if it is too far off.

    Against a float32 reference, the kernel's worst error may be twice XLA's own in the same
    dtype, plus a floor: a quarter of that dtype's epsilon (at least 1e-5) of the largest value.
    """

    def run(implementation: pk.Implementation, *operands: Any) -> Any:
        with pk.use_implementation(implementation):
            return jax.jit(function, compiler_options=QUICK_TO_COMPILE)(*operands)

    results = run(implementation, *operands)
    peers = run("xla", *operands)
    with jax.default_matmul_precision("highest"):
        references = run("xla", *jax.tree.map(_widen, operands))

    def check(result: jax.Array, peer: jax.Array, reference: jax.Array) -> None:
        if jax.typeof(result) != jax.typeof(peer):
            raise AssertionError(f"the kernel gave {jax.typeof(result)}, XLA {jax.typeof(peer)}")
        error = _worst_error(result, reference)
        peer_error = _worst_error(peer, reference)
        floor = max(float(jnp.finfo(result.dtype).eps) / 4, 1e-5) * _worst_error(reference, 0)
        if not error <= 2 * peer_error + floor < jnp.inf:
            raise AssertionError(f"the kernel is off by {error:.3g}, XLA by {peer_error:.3g}")

    jax.tree.map(check, results, peers, references)
    return results


def with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of `(cotangent, *operands)` that returns the result and each gradient."""

    def both(cotangent: Any, *operands: Any) -> Any:
        result, pull_back = jax.vjp(function, *operands)
        return result, pull_back(cotangent)

    return both


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


@jax.jit
def _worst_error(x: jax.Array, reference: jax.Array | int) -> jax.Array:
    error = jnp.abs(x.astype(jnp.float32) - reference)
    return jnp.where(jnp.isnan(error), jnp.inf, error).max(initial=0)
