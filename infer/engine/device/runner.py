"""Holds the weights and the cache on the device, and launches the programs on them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import pallas_kernels as pk
from infer.engine.device import capacity, programs
from infer.engine.device.compiler import Compiler, Progress
from infer.engine.device.packing import Packed, Packer
from infer.engine.device.placement import Placement
from infer.engine.device.programs import Batch, Penalties, Shape
from infer.engine.device.sampling import Scores, mask_words
from infer.engine.device.weights import check_interchangeable
from infer.engine.transcript import Transcript
from models.nn.linear import linears
from models.parallel.split import split
from models.text.base import LanguageModel
from pallas_kernels import lowering_cache


class _Extra(NamedTuple):
    """Names one of the small programs that follow a step."""

    name: str
    rows: int = 0

    def __str__(self) -> str:
        return self.name


_SET_PENALTIES = _Extra("penalties")
_SLOW_ON_A_CPU = "warning: on a CPU, quantized weights save memory but run several times slower"


class Runner:
    def __init__(
        self,
        model: LanguageModel,
        vocabulary: int,
        cache_tokens: int | None,
        progress: Progress,
        resize: Callable[[capacity.Buckets], capacity.Buckets] = lambda buckets: buckets,
        beside: Sequence[LanguageModel] = (),
    ) -> None:
        """No id from `vocabulary` on is ever drawn. Memory is left for the caches `beside` it."""
        # Passing flat weights costs far less Python on each call than passing the model.
        leaves, self._structure = jax.tree.flatten(model)
        self._weights = jax.device_put(leaves)
        self._placement = Placement(self._weights[0].sharding, model.mesh)
        self._device = self._placement.first_device
        self._vocabulary, self._buckets = vocabulary, resize(capacity.buckets(model, self._device))
        self.limits = capacity.limits([model, *beside], self._buckets, self._device, cache_tokens)
        self.packer = Packer(self.limits, self._buckets)
        self.compiler = Compiler(self._lower, progress)
        self._logits_width, self.ropes = model.vocabulary, model.ropes
        share = jax.eval_shape(lambda: model.new_cache(self.limits.pages))
        self._cache_types = jax.tree.map(self._placement.end_to_end, share)
        packed = any(layer.is_quantized for layer in linears(model).values())
        self.warning = _SLOW_ON_A_CPU if packed and self._device.platform == "cpu" else None
        self._open_masks: dict[int, jax.Array] = {}  # By rows.
        self.forget()

    def forget(self) -> None:
        """Drops the state on the device, which an interrupted call may have taken with it."""
        self._cache: Any = None
        self._penalties: Penalties | None = None
        self._last: Any = np.zeros(self.limits.rows, np.int32)

    def programs_for(self, packed: Packed) -> list[Hashable]:
        rows = packed.shape.rows
        return [
            packed.shape,
            *[_SET_PENALTIES] * bool(packed.new_penalties),
            *[_Extra("sampling", rows)] * packed.redraws,
            *[_Extra("masks", rows)] * (packed.is_masked and not packed.redraws),
            *[_Extra("log-probabilities", rows)] * packed.scores,
        ]

    def all_programs(self) -> list[Hashable]:
        shapes = self._buckets.shapes()
        rows = sorted({shape.rows for shape in shapes if shape.steps == 1})
        extras = (
            _Extra(name, n) for name in ("sampling", "masks", "log-probabilities") for n in rows
        )
        return [*shapes, *extras, _SET_PENALTIES]

    def allocate(self) -> None:
        """The cache takes its memory only when it is first needed."""
        if self._cache is None:
            zeros = functools.partial(jax.numpy.zeros_like, device=self._placement.shares)
            self._cache = jax.tree.map(zeros, self._cache_types)

    def launch(self, packed: Packed) -> tuple[jax.Array, jax.Array]:
        """Starts a step whose programs are compiled. Returns what `finish` takes."""
        self.allocate()
        self._cache, self._last, tokens, logits = self.compiler[packed.shape](
            self._weights, self._cache, self._last, packed.words
        )
        return tokens, logits

    def finish(
        self, packed: Packed, tokens: jax.Array, logits: jax.Array, *, masks: Any = None
    ) -> tuple[jax.Array, Scores | None]:
        """Starts the programs that follow a step. Returns its tokens and log-probabilities."""
        rows, compiled, scores = packed.shape.rows, self.compiler, None
        outputs = packed.words[: programs.outputs_size(rows)]
        if self._penalties is None and (packed.redraws or packed.new_penalties):
            none = self._no_penalties(self.limits.rows + 1)
            self._penalties = jax.device_put(none, self._placement.whole)
        for slot, transcript in packed.new_penalties:
            row = self._penalties_of(transcript)
            self._penalties = compiled[_SET_PENALTIES](self._penalties, np.int32(slot), row)
        if packed.redraws:
            redraw = compiled[_Extra("sampling", rows)]
            masks = self._open_mask(rows) if masks is None else masks
            self._penalties, self._last, tokens = redraw(
                self._penalties, self._last, logits, outputs, masks
            )
        elif masks is not None:
            self._last, tokens = compiled[_Extra("masks", rows)](self._last, logits, outputs, masks)
        if packed.scores:
            scores = compiled[_Extra("log-probabilities", rows)](logits, tokens, outputs)
        return tokens, scores

    def checked_weights(self, model: LanguageModel) -> list[jax.Array]:
        model = split(model, self._placement.mesh)
        check_interchangeable(model, jax.tree.unflatten(self._structure, self._weights))
        return jax.device_put(jax.tree.leaves(model), [each.sharding for each in self._weights])

    def set_weights(self, weights: list[jax.Array]) -> None:
        self._weights = weights

    def explain(self, prompt_length: int) -> dict[str, list[Any]]:
        """The records of `pk.explain` for one such prompt, and for decoding after it."""
        buckets, records = self._buckets, {}
        decode = buckets.bursting(1, False) if buckets.burst_rows else buckets.decode(1)
        for shape in buckets.prefill(min(prompt_length, buckets.tokens[-1]), 1), decode:
            function, _, operands = self._program(shape)
            with pk.explain() as records[str(shape)]:
                jax.eval_shape(function, *operands)
        return records

    def _lower(self, key: Shape | _Extra) -> jax.stages.Lowered:
        function, donated, operands = self._program(key)
        with lowering_cache.enabled(True):
            return jax.jit(function, donate_argnums=donated).lower(*operands)

    def _program(self, key: Shape | _Extra) -> tuple[Callable[..., Any], tuple[int, ...], Any]:
        """The function, the operands that it overwrites, and all its operands."""
        function, donated, operands = self._one_devices_program(key)
        place = self._placement.step if isinstance(key, Shape) else self._placement.repeated
        return place(function), donated, operands

    def _one_devices_program(self, key: Shape | _Extra) -> tuple[Any, tuple[int, ...], Any]:
        def array(*shape: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self._placement.whole)

        def penalties(*rows: int) -> Penalties:
            return Penalties(
                *(array(*rows, self._vocabulary, dtype=t) for t in ("int32", "float32"))
            )

        def step(weights: Any, *operands: Any) -> Any:
            assert isinstance(key, Shape)
            return programs.step(
                key, self._vocabulary, jax.tree.unflatten(self._structure, weights), *operands
            )

        last, tables = array(self.limits.rows), penalties(self.limits.rows + 1)
        if isinstance(key, Shape):
            words = array(Batch.size(key, self.packer.most_pages))
            return step, (1, 2), (self._weights, self._cache_types, last, words)
        logits = array(key.rows, self._logits_width, dtype=np.float32)
        words = array(programs.outputs_size(key.rows))
        masks = array(key.rows, mask_words(self._vocabulary))
        if key.name == "masks":
            redraw = functools.partial(programs.redraw_masked, self._vocabulary)
            return redraw, (0,), (last, logits, words, masks)
        if key.name == "sampling":
            return programs.redraw, (0, 1), (tables, last, logits, words, masks)
        if key.name == "log-probabilities":
            return programs.score, (), (logits, array(1, key.rows), words)
        return programs.set_penalties, (0,), (tables, array(), penalties())

    def _open_mask(self, rows: int) -> jax.Array:
        if rows not in self._open_masks:
            ones = np.full((rows, mask_words(self._vocabulary)), -1, np.int32)
            self._open_masks[rows] = jax.device_put(ones, self._placement.whole)
        return self._open_masks[rows]

    def _no_penalties(self, *rows: int) -> Penalties:
        return Penalties(*(np.zeros((*rows, self._vocabulary), t) for t in (np.int32, np.float32)))

    def _penalties_of(self, transcript: Transcript) -> Penalties:
        seen, bias = row = self._no_penalties()
        seen[[token for token in transcript.prompt if token < len(seen)]] = 1
        np.add.at(seen, transcript.ids, 2)
        for token, value in transcript.options.biases.items():
            bias[token] = value
        return row
