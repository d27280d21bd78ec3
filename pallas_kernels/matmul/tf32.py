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
    zero. An operand that is copied anyway is rounded on the way. The simulator cuts nothing.
    """

    def transposed(x: jax.Array) -> jax.Array:
        return x.mT if target.interpret else lax.reduce_precision(x.mT, 8, 10)

    if problem.transpose_a:
        problem = dataclasses.replace(problem, a=transposed(problem.a), transpose_a=False)
    if not problem.transpose_b:
        problem = dataclasses.replace(problem.with_weights(transposed), transpose_b=True)
    return problem
