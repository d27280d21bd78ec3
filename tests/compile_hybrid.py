"""Compiles Qwen3.5's steps for an absent H100, and counts the copies of its recurrent states.

JAX_PLATFORMS=cpu python -m tests.compile_hybrid

No op may fall back to XLA. The models have one layer of each kind.
"""

import dataclasses
import functools
import re

import jax
import numpy as np
from flax import nnx

from benchmarks import random_llama
from infer.engine.device import drafting, programs
from infer.engine.device.weights import with_cheap_drafts
from tests.compile_for import array, compile_for

SLOTS = 333
integers = functools.partial(array, dtype=np.int32)


def outline(sizes, drafting_head=False):
    sizes = dataclasses.replace(sizes, layers=4)
    model = nnx.eval_shape(lambda: random_llama.build(sizes, drafting_head=drafting_head))
    model.layers = nnx.List(model.layers[2:])
    model.config = dataclasses.replace(model.config, layers=model.config.layers[2:])
    return model


def report(model, shape):
    cache = jax.eval_shape(lambda: model.new_states(64, SLOTS))
    slots = programs.SlotArrays(integers(256), integers(256, 16))
    if shape.drafts:
        output = array(256, model.config.width, dtype=model.dtype)
        state = programs.DraftState(
            output, integers(256), integers(256), integers(256, shape.drafts)
        )
        slots = slots._replace(drafts=state)
    program = drafting.burst if shape.drafts else programs.step
    step = functools.partial(program, shape, [16], model.vocabulary)
    buffer = integers(programs.Batch.size(shape, [16]))
    text = compile_for(90, step, model, cache, slots, buffer, donate_argnums=1).as_text()
    copies = re.findall(rf"= \w+\[{SLOTS},[\d,]*\]\S* (?:copy|transpose)\(", text)
    print(f"{shape}: {len(copies)} copies")


if __name__ == "__main__":
    dense, mixed = outline(random_llama.QWEN35_9B), outline(random_llama.QWEN35_35B)
    report(dense, programs.Shape(1, 0, 4))
    report(dense, programs.Shape(256, 2048))
    report(mixed, programs.Shape(64))
    with_head = outline(random_llama.QWEN35_9B, drafting_head=True)
    report(jax.eval_shape(with_cheap_drafts, with_head), programs.Shape(1, 0, 4, drafts=3))
    gradients = jax.grad(lambda model, tokens: model.loss(tokens, tokens, segment_ids=tokens))
    compile_for(90, gradients, mixed, integers(1, 2048))
