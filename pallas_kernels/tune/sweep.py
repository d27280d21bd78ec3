"""Compiles, checks and times one matmul's candidates."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import timing
from pallas_kernels.matmul import fused_norm, reference, select
from pallas_kernels.matmul.gemv import kernel as gemv
from pallas_kernels.matmul.quantized import reference as quant_reference
from pallas_kernels.matmul.quantized import sm80 as quant_sm80
from pallas_kernels.matmul.quantized import sm90_decode, sm90_prefill
from pallas_kernels.matmul.quantized.gemv import Packed
from pallas_kernels.matmul.sm80 import gemm as sm80
from pallas_kernels.matmul.sm90 import split_k
from pallas_kernels.matmul.tuned import Request
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.target import Target

_SOLVERS: dict[str, Callable[..., Any]] = {
    "gemm": select.persistent,
    "gemm_split_k": split_k.solve,
    "gemv": gemv.solve,
    "mma_gemm": sm80.solve,
    "mma_quant": quant_sm80.solve,
    "quant_decode": sm90_decode.solve,
    "quant_gemv": functools.partial(gemv.solve, reader=Packed),
    "quant_prefill": sm90_prefill.solve,
}
_NOISE = 1.01  # The heuristic stays unless it is slower than the best by more than this.
_XLA_MARGIN = 1.03  # Likewise for the kernel, beside XLA.


@dataclasses.dataclass(frozen=True)
class Outcome:
    tiles: Any
    microseconds: float
    heuristic_microseconds: float
    wrong: list[Any]  # Candidates whose results failed the check.
    xla_percent: int | None = (
        None  # XLA's time beside the best tiles', and at least 100 for a near tie.
    )


def sweep(request: Request, target: Target, gpu: contextlib.AbstractContextManager[Any]) -> Outcome:
    """Finds a matmul's fastest tiles. It holds the lock `gpu`, except while it compiles."""
    heuristic = request.candidates[0]
    host_operands = _random(request)
    programs = {tiles: _compiled(request, target, tiles) for tiles in request.candidates}
    expect = _reference(request, timing.QUICK_TO_COMPILE)
    results = programs[heuristic].out_info
    close = (
        jax.jit(_close, compiler_options=timing.QUICK_TO_COMPILE).lower(results, results).compile()
    )

    with gpu:
        operands = jax.device_put(host_operands)
        expected = expect(*operands)
        # The results that are saved for a gradient.
        expected += programs[heuristic](*operands)[len(expected) :]
        wrong = [tiles for tiles, run in programs.items() if not close(run(*operands), expected)]
        if heuristic in wrong:
            raise RuntimeError(f"{request.kernel} gives wrong results with {heuristic}")

        def timed(chosen: Sequence[Any], **effort: Any) -> dict[Any, float]:
            times = timing.kernel_microseconds([programs[t] for t in chosen], operands, **effort)
            return dict(zip(chosen, times, strict=True))

        # The least of many noisy times is too low, so it is taken again, beside the heuristic's.
        first = timed([tiles for tiles in programs if tiles not in wrong], rounds=1, rest=0)
        times = {heuristic: first[heuristic]}
        quickest = min(first, key=first.__getitem__)
        if first[quickest] * _NOISE < first[heuristic]:
            times = timed([heuristic, quickest], rest=min(50e-6 * first[heuristic], timing.REST))
    best = min(times, key=lambda tiles: times[tiles] * (1 if tiles == heuristic else _NOISE))
    percent = None
    if not request.operands[0].keeps_products:  # XLA's gradient would keep other arrays.
        with gpu:  # XLA's autotuning needs the GPU to itself.
            contenders = programs[best], _reference(request, options=None)
            ours, theirs = timing.kernel_microseconds(
                contenders, operands, rest=min(50e-6 * times[best], timing.REST)
            )
        percent = (
            int(100 * theirs / ours)
            if theirs * _XLA_MARGIN < ours
            else max(round(100 * theirs / ours), 100)
        )
    return Outcome(best, times[best], times[heuristic], wrong, percent)


def _compiled(request: Request, target: Target, tiles: Any) -> jax.stages.Compiled:
    solve = functools.partial(_SOLVERS[request.kernel], target=target, tiles=tiles)
    return jax.jit(solve).lower(*request.operands).compile()


def _random(request: Request) -> Any:
    random = np.random.default_rng(0)
    spread = request.operands[0].k ** -0.25

    def draw(like: jax.ShapeDtypeStruct) -> np.ndarray:
        count = min(like.size, 1_000_003)  # A prime, so that no two rows are alike.
        if jnp.issubdtype(like.dtype, jnp.integer):
            return np.resize(random.integers(2**16, size=count).astype(like.dtype), like.shape)
        return np.resize(random.normal(0, spread, count).astype(like.dtype), like.shape)

    return jax.tree.map(draw, request.operands)


@standard_promotion()
def _reference(
    request: Request, options: dict[str, Any] | None
) -> Callable[..., tuple[jax.Array, ...]]:
    solve: Any = quant_reference.solve if "quant" in request.kernel else reference.solve
    if len(request.operands) > 1:
        solve = functools.partial(fused_norm.reference, solve, 0.0)
    return jax.jit(solve, compiler_options=options).lower(*request.operands).compile()


def _close(results: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    """Says whether results agree to 1/32 of the largest value. A wrong tile is off by far more."""
    pairs = jax.tree.map(lambda x: x.astype(jnp.float32), list(zip(results, expected, strict=True)))
    return jnp.all(jnp.array([(abs(a - b) <= abs(b).max() / 32).all() for a, b in pairs]))
