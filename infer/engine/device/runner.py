"""Holds the weights and the cache on the device, and launches the programs on them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

import pallas_kernels as pk
from infer.engine.device import capacity, programs
from infer.engine.device.compiler import Compiler, Progress
from infer.engine.device.packing import FollowUp, Packed, Packer, Program
from infer.engine.device.placement import Placement
from infer.engine.device.programs import Array, Batch, Penalties, Shape
from infer.engine.device.sampling import mask_words
from infer.engine.device.weights import check_interchangeable
from infer.engine.request_state import RequestState, StepLogprobs
from models.nn.linear import linears
from models.parallel.split import split
from models.text.base import LanguageModel
from models.text.state import States
from pallas_kernels import lowering_cache

_SLOW_ON_A_CPU = "warning: on a CPU, quantized weights save memory but run several times slower"


class Launched(NamedTuple):
    """What a step leaves on the device for the programs that follow it."""

    tokens: jax.Array  # [steps, rows]
    logits: jax.Array | None  # A burst keeps none.


class Results(NamedTuple):
    tokens: Array  # [steps, rows]
    logprobs: StepLogprobs | None


class FollowUpError(Exception):
    """A program that only some requests need has failed."""

    def __init__(self, program: FollowUp, cause: Exception) -> None:
        super().__init__(f"the program for {program} failed: {cause}")
        self.program = program
        self.cause = cause


class _Call(NamedTuple):
    """A program before it is lowered."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]  # Arrays, or their shapes.
    donated: tuple[int, ...] = ()  # The operands that it overwrites.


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
        device = self._placement.first_device
        self._vocabulary = vocabulary
        self._logits_width = model.vocabulary
        self._buckets = capacity.affordable(resize(capacity.buckets(model, device)), model, device)
        self.ropes = model.config.ropes
        self.limits = capacity.limits([model, *beside], self._buckets, device, cache_tokens)
        self.packer = Packer(self.limits, self._buckets)
        self.compiler = Compiler(progress)
        pools = zip(model.config.state_specs, self.limits.pools, strict=True)
        share = jax.eval_shape(lambda: model.new_states({spec: p.pages for spec, p in pools}))
        self._cache_types = jax.tree.map(self._placement.end_to_end, share)
        is_quantized = any(layer.is_quantized for layer in linears(model).values())
        self.warning = _SLOW_ON_A_CPU if is_quantized and device.platform == "cpu" else None
        self.forget()

    def forget(self) -> None:
        """Drops the state on the device."""
        self._cache: States | None = None
        self._penalties: Penalties | None = None
        self._open_masks: dict[int, jax.Array] = {}  # By the number of rows.
        self._last: Array = np.zeros(self.limits.rows, np.int32)  # Each slot's latest token.

    def warm_up(self) -> None:
        """Compiles every program, and allocates the cache."""
        shapes = self._buckets.shapes()
        rows = sorted({shape.rows for shape in shapes if shape.steps == 1})
        follow_ups = [
            FollowUp(name, n) for name in ("sampling", "masks", "log-probabilities") for n in rows
        ]
        self.compiler.compile([*shapes, *follow_ups, FollowUp("penalties")], self._lower)
        self._allocate()

    def compile(self, wanted: Iterable[Program]) -> None:
        for program in wanted:
            with _blaming(program):
                self.compiler.compile([program], self._lower)

    def launch(self, packed: Packed) -> Launched:
        """Starts a step whose programs are compiled."""
        self._allocate()
        self._cache, self._last, tokens, logits = self.compiler[packed.shape](
            self._weights, self._cache, self._last, packed.buffer
        )
        return Launched(tokens, logits)

    def finish(self, packed: Packed, launched: Launched, masks: Array | None = None) -> Results:
        """Starts the programs that follow a step."""
        tokens, logits = launched
        rows = packed.shape.rows
        outputs = packed.buffer[: programs.outputs_size(rows)]
        logprobs = None
        for slot, request in packed.new_penalties:
            with _blaming(program := FollowUp("penalties")):
                operands = self._penalty_tables(), np.int32(slot), self._penalties_of(request)
                self._penalties = self.compiler[program](*operands)
        if packed.redraws:
            with _blaming(program := FollowUp("sampling", rows)):
                masks = self._open_mask(rows) if masks is None else masks
                self._penalties, self._last, tokens = self.compiler[program](
                    self._penalty_tables(), self._last, logits, outputs, masks
                )
        elif masks is not None:
            with _blaming(program := FollowUp("masks", rows)):
                self._last, tokens = self.compiler[program](self._last, logits, outputs, masks)
        if packed.has_logprobs:
            with _blaming(program := FollowUp("log-probabilities", rows)):
                logprobs = self.compiler[program](logits, tokens, outputs)
        return Results(tokens, logprobs)

    def checked_weights(self, model: LanguageModel) -> list[jax.Array]:
        model = split(model, self._placement.mesh)
        check_interchangeable(model, jax.tree.unflatten(self._structure, self._weights))
        return jax.device_put(jax.tree.leaves(model), [each.sharding for each in self._weights])

    def set_weights(self, weights: list[jax.Array]) -> None:
        self._weights = weights

    def explain(self, prompt_length: int) -> dict[str, list[pk.Choice]]:
        """Returns the records of `pk.explain` for one such prompt, and for decoding after it."""
        buckets = self._buckets
        prefill = buckets.prefill(min(prompt_length, buckets.tokens[-1]), 1)
        decode = buckets.bursting(1, False) if buckets.burst_rows else buckets.decode(1)
        records = {}
        for shape in prefill, decode:
            call = self._step(shape)
            with pk.explain() as records[str(shape)]:
                jax.eval_shape(call.function, *call.operands)
        return records

    def _allocate(self) -> None:
        """Gives the cache its memory, when it is first needed."""
        if self._cache is None:
            zeros = functools.partial(jax.numpy.zeros_like, device=self._placement.shares)
            self._cache = jax.tree.map(zeros, self._cache_types)

    def _lower(self, program: Program) -> jax.stages.Lowered:
        if isinstance(program, Shape):
            function, operands, donated = self._step(program)
        else:
            function, operands, donated = self._follow_up(program)
            function = self._placement.repeated(function)
        with lowering_cache.enabled(True):
            return jax.jit(function, donate_argnums=donated).lower(*operands)

    def _step(self, shape: Shape) -> _Call:
        # JAX's caches may outlive the engine, so the function must not hold the runner.
        widths = self.packer.table_widths
        structure = self._structure
        vocabulary = self._vocabulary

        def step(weights: list[jax.Array], *operands: Any) -> Any:
            model = jax.tree.unflatten(structure, weights)
            return programs.step(shape, widths, vocabulary, model, *operands)

        last = self._array(self.limits.rows)
        buffer = self._array(Batch.size(shape, widths))
        operands = self._weights, self._cache_types, last, buffer
        return _Call(self._placement.step(step), operands, donated=(1, 2))

    def _follow_up(self, program: FollowUp) -> _Call:
        def penalties(*rows: int) -> Penalties:
            shape = *rows, self._vocabulary
            return Penalties(self._array(*shape), self._array(*shape, dtype=np.float32))

        last = self._array(self.limits.rows)
        tables = penalties(self.limits.rows + 1)
        logits = self._array(program.rows, self._logits_width, dtype=np.float32)
        outputs = self._array(programs.outputs_size(program.rows))
        masks = self._array(program.rows, mask_words(self._vocabulary))
        match program.name:
            case "masks":
                redraw = functools.partial(programs.redraw_masked, self._vocabulary)
                return _Call(redraw, (last, logits, outputs, masks), donated=(0,))
            case "sampling":
                operands = tables, last, logits, outputs, masks
                return _Call(programs.redraw, operands, donated=(0, 1))
            case "log-probabilities":
                return _Call(programs.logprobs, (logits, self._array(1, program.rows), outputs))
        return _Call(programs.set_penalties, (tables, self._array(), penalties()), donated=(0,))

    def _array(self, *shape: int, dtype: DTypeLike = np.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._placement.whole)

    def _open_mask(self, rows: int) -> jax.Array:
        """Returns masks that allow every token."""
        if rows not in self._open_masks:
            ones = np.full((rows, mask_words(self._vocabulary)), -1, np.int32)
            self._open_masks[rows] = jax.device_put(ones, self._placement.whole)
        return self._open_masks[rows]

    def _penalty_tables(self) -> Penalties:
        if self._penalties is None:
            zeros = self._no_penalties(self.limits.rows + 1)
            self._penalties = jax.device_put(zeros, self._placement.whole)
        return self._penalties

    def _no_penalties(self, *rows: int) -> Penalties:
        return Penalties(*(np.zeros((*rows, self._vocabulary), t) for t in (np.int32, np.float32)))

    def _penalties_of(self, request: RequestState) -> Penalties:
        seen, bias = row = self._no_penalties()
        seen[[token for token in request.prompt if token < len(seen)]] = 1
        np.add.at(seen, request.token_ids, 2)
        for token, value in request.biases.items():
            bias[token : token + 1] = value  # An EOS id may lie past the tokens that are drawn.
        return row


@contextlib.contextmanager
def _blaming(program: Program) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(program, FollowUp):
            raise FollowUpError(program, error) from error
        raise
