"""What float32 operands need before the tensor cores take them as TF32."""

import dataclasses

import jax
from jax import lax

from pallas_kernels.matmul.problem import Problem
from pallas_kernels.target import Target

_ALLOWING = None, "default", "bfloat16", "high", "tensorfloat32", "bfloat16_3x", "TF32_TF32_F32"


def obstacle() -> str | None:
    if (precision := jax.default_matmul_precision.value) in _ALLOWING:
        return None
    return f"the kernel multiplies float32 as TF32, which the precision {precision!r} rules out"


def prepared(problem: Problem, target: Target) -> Problem:
    """Puts K last, since wgmma transposes only 16-bit operands.

    wgmma also cuts the mantissa off where cuBLAS rounds it, which biases every product towards
    zero. Rounding one operand first keeps the error within twice cuBLAS's: one that is copied
    anyway, or else the smaller. The simulator cuts nothing.
    """

    def rounded(x: jax.Array, transpose: bool) -> jax.Array:
        x = x.mT if transpose else x
        return x if target.interpret else lax.reduce_precision(x, 8, 10)

    turn_a = problem.transpose_a
    turn_b = not problem.transpose_b
    neither = not (turn_a or turn_b)
    a_is_smaller = problem.m <= sum(problem.widths)
    a = rounded(problem.a, turn_a) if turn_a or (neither and a_is_smaller) else problem.a
    if turn_b or (neither and not a_is_smaller):
        problem = problem.with_weights(lambda w: rounded(w, turn_b))
    return dataclasses.replace(problem, a=a, transpose_a=False, transpose_b=True)
