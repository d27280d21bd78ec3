"""Runs an encoder's batches on the device, with one compiled program for each shape."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infer.encoder import packing
from infer.encoder.inputs import Input
from infer.encoder.packing import Shape
from infer.engine.device.compiler import Compiler, Progress, collecting_once
from models.encoder.model import EncoderModel, PackedTexts


class Runner:
    def __init__(self, model: EncoderModel, limit: int, progress: Progress) -> None:
        self.shapes = packing.shapes_for(limit, jax.default_backend())
        self._width = model.width
        self._weights, self._structure = jax.tree.flatten(model)
        self._compiler = Compiler(progress)
        self._compiling = threading.Lock()

    @property
    def batch_tokens(self) -> int:
        """The size of the batch with the most rows, which is the one that bulk work takes."""
        return max(self.shapes).tokens

    def warm_up(self) -> None:
        with collecting_once():
            self._programs(self.shapes)

    def working_bytes(self) -> int:
        """Returns the most memory that a batch needs on the device, beside the weights."""
        sizes = [program.memory_analysis() for program in self._programs(self.shapes).values()]
        return max(each.temp_size_in_bytes + each.output_size_in_bytes for each in sizes)

    def launch(self, inputs: Sequence[Input]) -> Callable[[], np.ndarray]:
        """Starts the work, and returns a function that waits for `[inputs, width]`."""
        batches = list(packing.batches(inputs, self.shapes))
        programs = self._programs(sorted({batch.shape for batch in batches}))
        outputs = [programs[batch.shape](self._weights, batch.array) for batch in batches]
        for batch, output in zip(batches, outputs, strict=True):
            if batch.shape.rows > 1:
                output.copy_to_host_async()

        def result() -> np.ndarray:
            vectors = np.empty((len(inputs), self._width), np.float32)
            for batch, output in zip(batches, outputs, strict=True):
                vectors[batch.members] = np.asarray(output)[: len(batch.members)]
            if not np.isfinite(vectors).all():
                raise FloatingPointError("the model overflowed; use bfloat16 or float32")
            return vectors

        return result

    def lower(self, shape: Shape) -> jax.stages.Lowered:
        structure = self._structure

        def encode(weights: list[jax.Array], array: jax.Array) -> jax.Array:
            model = jax.tree.unflatten(structure, weights)
            return model(PackedTexts(*jnp.unstack(array)), shape.texts)

        array = jax.ShapeDtypeStruct((len(PackedTexts._fields), *shape), jnp.int32)
        traced = jax.jit(encode).trace(self._weights, array)
        # A small batch writes its result to the host itself, since a later copy takes 0.3 ms. JAX
        # cannot lower that beside the simulator's callbacks.
        if shape.rows > 1 or traced.jaxpr.effects:
            return traced.lower()
        host = self._weights[0].sharding.with_memory_kind("pinned_host")
        return jax.jit(encode, out_shardings=host).lower(self._weights, array)

    def _programs(self, shapes: Sequence[Shape]) -> dict[Shape, Any]:
        with self._compiling:
            self._compiler.compile(shapes, self.lower)
            return {shape: self._compiler[shape] for shape in shapes}
