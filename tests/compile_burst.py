"""Compiles a one-layer model's bursts for an absent H100, and prints the kernels in each.

JAX_PLATFORMS=cpu python -m tests.compile_burst
"""

import functools
import re

import jax
import numpy as np
from flax import nnx

from benchmarks import random_llama
from infer.engine.device import programs
from tests.compile_for import array, compile_for

if __name__ == "__main__":
    model = nnx.eval_shape(lambda: random_llama.build(random_llama.resized(1)))
    cache = jax.eval_shape(lambda: model.new_states(16))
    integers = functools.partial(array, dtype=np.int32)
    penalties = programs.Penalties(
        integers(2, model.vocabulary), array(2, model.vocabulary, dtype=np.float32)
    )
    for adjusts in False, True:
        shape = programs.Shape(1, 0, 8, adjusts)
        slots = programs.SlotArrays(integers(1), integers(1, 16), penalties if adjusts else None)
        step = functools.partial(programs.step, shape, [16], model.vocabulary)
        buffer = integers(programs.Batch.size(shape, [16]))
        text = compile_for(90, step, model, cache, slots, buffer).as_text()
        print("kernels:", *re.findall(r'custom-call\(.*op_name="[^"]*/(\w+)/\w+"', text))
