"""Compiles the engine's steps at Llama-3.1-70B's shapes for eight absent H100s.

    JAX_PLATFORMS=cpu python -m tests.compile_split [LAYERS]

It prints one device's memory and the collectives, and needs JAX's CUDA plugin.
"""

import collections
import dataclasses
import functools
import re
import sys

import jax
import numpy as np
from flax import nnx

import pallas_kernels as pk
from benchmarks import random_llama
from infer.engine.device import programs
from infer.engine.device.placement import Placement
from models.nn.layers import TENSOR_AXIS
from models.parallel.split import split
from models.text.state import pages_for
from pallas_kernels.target import as_gpu
from tests.compile_for import absent_gpus

CACHE_TOKENS = 256 * 2048
COLLECTIVE = re.compile(
    r"(\w+\[[\d,]*\])\S* (all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
)


def report(layers):
    mesh = jax.sharding.Mesh(absent_gpus(90, 8), (TENSOR_AXIS,))
    with as_gpu(9.0):  # Inside the mesh's `shard_map`, the ops must see which chip they are for.
        chip = jax.sharding.get_abstract_mesh().abstract_device
    vars(mesh)["abstract_mesh"] = mesh.abstract_mesh.update(abstract_device=chip)
    config = dataclasses.replace(random_llama.LLAMA_70B, layers=layers)
    model = split(nnx.eval_shape(lambda: random_llama.build(config)), mesh)
    place = Placement(jax.NamedSharding(mesh, jax.P(TENSOR_AXIS)), mesh)
    cache = jax.eval_shape(lambda: model.new_states(pages_for(CACHE_TOKENS)))
    cache = jax.tree.map(place.end_to_end, cache)
    weights, kept = (
        sum(x.size * 2 for x in jax.tree.leaves(t)) / 8 / 2**30 for t in (model, cache)
    )
    print(f"weights {weights:.2f} GiB, cache {kept:.2f} GiB")
    for shape in programs.Shape(1), programs.Shape(256, 2048):
        widths = [pages_for(config.context)]
        sizes = (256,), (256, *widths), (programs.Batch.size(shape, widths),)
        *slots, words = (jax.ShapeDtypeStruct(n, np.int32, sharding=place.whole) for n in sizes)
        operands = model, cache, programs.SlotArrays(*slots), words
        step = place.step(functools.partial(programs.step, shape, widths, config.vocabulary))
        with pk.use_implementation("pallas"):
            compiled = jax.jit(step, donate_argnums=1).lower(*operands).compile()
        temporaries = compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(f"{shape}: temporaries {temporaries:.0f} MiB")
        found = collections.Counter(COLLECTIVE.findall(compiled.as_text()))
        for (array, kind), count in found.items():
            print(f"  {count} {kind} {array}")


if __name__ == "__main__":
    report(int(sys.argv[1]) if sys.argv[1:] else 80)
