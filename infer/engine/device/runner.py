"""Holds the weights and the cache on the device, and launches the programs on them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

import pallas_kernels as pk
from infer.engine.device import capacity, drafting, programs
from infer.engine.device.compiler import Compiler, Progress, collecting_once
from infer.engine.device.packing import FollowUp, HeadPass, Packed, Packer, Program
from infer.engine.device.placement import Placement
from infer.engine.device.programs import (
    Array,
    Batch,
    DraftState,
    Launched,
    Penalties,
    Shape,
    SlotArrays,
)
from infer.engine.device.sampling import logprobs_of, mask_words
from infer.engine.device.tower import TowerRunner
from infer.engine.device.weights import check_interchangeable, with_cheap_drafts
from infer.engine.limits import Limits
from infer.engine.options import MOST_LOGPROBS
from infer.engine.request_state import RequestState, StepLogprobs
from models.nn.experts import Mixture
from models.nn.layers import named
from models.nn.linear import linears
from models.parallel.split import split
from models.text.base import LanguageModel
from models.text.state import States
from models.towers.read import Vision
from pallas_kernels import lowering_cache

_SLOW_ON_A_CPU = "warning: on a CPU, quantized weights save memory but run several times slower"
_LONGEST_OVERLAPPED = 512  # Tokens in a step. The kernels of a longer one fill the GPU.


class Results(NamedTuple):
    tokens: Array  # [draws]
    logprobs: StepLogprobs | None  # Of those tokens.
    scores: StepLogprobs | None  # Of the labels in `Packed.scoring`.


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


def int8_is_faster(device: Any) -> bool:
    return device.platform != "cpu"


class Runner:
    def __init__(
        self,
        model: LanguageModel,
        vocabulary: int,
        cache_tokens: int | None,
        progress: Progress,
        resize: Callable[[capacity.Buckets], capacity.Buckets] = lambda buckets: buckets,
        beside: Sequence[LanguageModel] = (),
        vision: Vision | None = None,
    ) -> None:
        """No id from `vocabulary` on is ever drawn. Memory is left for the caches `beside` it."""
        model = jax.device_put(model)
        self._placement = Placement(jax.tree.leaves(model)[0].sharding, model.mesh)
        device = self._placement.first_device
        sizes = resize(capacity.buckets(model, device))
        self._drafts_cheaply = sizes.drafts > 0 and int8_is_faster(device)
        if self._drafts_cheaply:  # The copy must exist before the free memory is counted.
            model = jax.block_until_ready(with_cheap_drafts(model))
        # Passing flat weights costs far less Python on each call than passing the model.
        self._weights, self._structure = jax.tree.flatten(model)
        self._vocabulary = vocabulary
        self.mask_words = mask_words(vocabulary)
        self._logits_width = model.vocabulary
        self._width = model.config.width
        self._dtype = model.dtype
        self._tower = TowerRunner(vision, self._width, self._placement) if vision else None
        self.ropes = model.config.ropes
        self._buckets, self.limits = self._fitted([model, *beside], sizes, cache_tokens)
        self.packer = Packer(self.limits, self._buckets, self._tower.sizes if self._tower else None)
        overlaps = functools.partial(_overlaps, bool(named(model, Mixture)))
        self.compiler = Compiler(progress) if model.mesh else Compiler(progress, overlaps)
        pools = zip(model.config.paged_specs, self.limits.pools, strict=True)
        pages = {spec: pool.pages for spec, pool in pools}
        slots = self.limits.rows + self.limits.snapshots
        share = jax.eval_shape(lambda: model.new_states(pages, slots))
        self._cache_types = jax.tree.map(self._placement.end_to_end, share)
        is_quantized = any(layer.is_quantized for layer in linears(model).values())
        self.warning = _SLOW_ON_A_CPU if is_quantized and not int8_is_faster(device) else None
        self.forget()

    def _fitted(
        self, models: list[LanguageModel], sizes: capacity.Buckets, cache_tokens: int | None
    ) -> tuple[capacity.Buckets, Limits]:
        """Returns the buckets and the limits for the device's free memory."""
        device = self._placement.first_device
        sizes = capacity.affordable(sizes, models[0], device)
        whole_view = for_pictures = 0
        if tower := self._tower:
            rules = tower.sizes.rules
            whole_view = rules.most if rules.bidirectional else 0
            sizes = capacity.with_whole_views(sizes, whole_view)
            copies = capacity.view_bytes(models[0], sizes, rules)
            for_pictures = tower.working_bytes(sizes.tokens) + copies
        sizes = capacity.with_lean_step(sizes, models[0])
        limits = capacity.limits(models, sizes, device, cache_tokens, for_pictures)
        return sizes, dataclasses.replace(limits, whole_view=whole_view)

    def forget(self) -> None:
        """Drops the state on the device."""
        self._cache: States | None = None
        self._penalties: Penalties | None = None
        self._open_masks: dict[int, jax.Array] = {}  # By the number of rows.
        self._last: Array = np.zeros(self.limits.rows, np.int32)  # Each slot's latest token.
        self._tables: Array | None = None
        self._drafts = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._draft_types())
        self.packer.forget()
        if self._tower:
            self._tower.forget()

    def close(self) -> None:
        self.set_weights([])
        if self._tower:
            self._tower.close()

    def warm_up(self, pictures: bool = False) -> None:
        """Compiles every program, or all but those for pictures, and allocates the cache."""
        shapes = self._buckets.shapes()
        single = [shape for shape in shapes if shape.steps == 1 and not shape.drafts]
        passes = list(map(HeadPass, single)) if self.limits.drafts else []
        rows = sorted({shape.rows for shape in single})
        follow_ups = [FollowUp(name, n) for name in ("sampling", "masks") for n in rows]
        draws = sorted({shape.draws for shape in shapes})
        for likeliest in 0, MOST_LOGPROBS:
            follow_ups += [FollowUp("log-probabilities", n, likeliest) for n in draws]
            follow_ups += [FollowUp("scoring", n, likeliest) for n in self._buckets.tokens]
        follow_ups.append(FollowUp("penalties"))
        if pictures and self._tower:
            steps = (self._buckets.prefill(tokens, 1) for tokens in self._buckets.tokens)
            shapes += [dataclasses.replace(shape, pictures=True) for shape in steps]
            follow_ups += self._tower.programs(self._buckets.tokens)
        with collecting_once():
            self.compiler.compile([*shapes, *passes, *follow_ups], self._lower)
        self._allocate()

    def compile(self, wanted: Iterable[Program]) -> None:
        for program in wanted:
            with _blaming(program):
                self.compiler.compile([program], self._lower)

    def launch(self, packed: Packed) -> Launched:
        """Starts a step whose programs are compiled."""
        self._allocate()
        tables = self._tables if packed.tables is None else packed.tables
        penalties = self._penalty_tables() if packed.shape.adjusts else None
        drafts = self._drafts if packed.shape.drafts else None
        slots = SlotArrays(self._last, tables, penalties, drafts)
        operands: tuple[Any, ...] = (packed.buffer,)
        if self._tower and packed.pictures:
            operands += (self._tower.run(packed.pictures, self._launch_follow_up),)
        return self._run(packed.shape, slots, operands)

    def _launch_follow_up(self, program: FollowUp, *operands: Any) -> Any:
        with _blaming(program):
            return self.compiler[program](*operands)

    def finish(self, packed: Packed, launched: Launched, masks: Array | None = None) -> Results:
        """Starts the programs that follow a step."""
        tokens, logits, hidden = launched
        rows = packed.shape.rows
        outputs = packed.buffer[: programs.outputs_size(rows)]
        logprobs = scores = None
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
        if packed.next_tokens is not None:  # It needs the final draw.
            slots = SlotArrays(self._last, self._tables, drafts=self._drafts)
            self._run(packed.head_pass, slots, (packed.buffer, hidden, packed.next_tokens))
        if packed.logprobs:
            logprobs = self._launch_follow_up(packed.logprobs, logits, tokens)
        if scoring := packed.scoring:
            scores = self._launch_follow_up(scoring.program, self._weights, hidden, scoring.labels)
        return Results(tokens, logprobs, scores)

    def checked_weights(self, model: LanguageModel) -> list[jax.Array]:
        model = split(model, self._placement.mesh)
        if self._drafts_cheaply and model.config.drafting_head:
            model = with_cheap_drafts(model)
        check_interchangeable(model, jax.tree.unflatten(self._structure, self._weights))
        return jax.device_put(jax.tree.leaves(model), [each.sharding for each in self._weights])

    def set_weights(self, weights: list[jax.Array]) -> None:
        self._weights = weights
        self.packer.forget()  # The loop drops any step that it has packed.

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

    def _run(self, program: Shape | HeadPass, slots: SlotArrays, operands: Any) -> Any:
        """Starts a program that updates the cache and the slots' arrays."""
        compiled = self.compiler[program]
        self._cache, slots, result = compiled(self._weights, self._cache, slots, operands)
        self._last = slots.last
        self._tables = slots.tables
        self._penalties = slots.penalties or self._penalties
        self._drafts = slots.drafts or self._drafts
        return result

    def _allocate(self) -> None:
        """Gives the cache its memory, when it is first needed."""
        if self._cache is None:
            zeros = functools.partial(jax.numpy.zeros_like, device=self._placement.shares)
            self._cache = jax.tree.map(zeros, self._cache_types)

    def _lower(self, program: Program) -> jax.stages.Lowered:
        if isinstance(program, Shape):
            function, operands, donated = self._step(program)
        elif isinstance(program, HeadPass):
            function, operands, donated = self._head_pass(program.shape)
        elif program.name == "scoring":
            function, operands, donated = self._scoring(program)
        else:
            function, operands, donated = self._follow_up(program)
            function = self._placement.repeated(function)
        with lowering_cache.enabled(True):
            return jax.jit(function, donate_argnums=donated).lower(*operands)

    def _step(self, shape: Shape) -> _Call:
        widths = self.packer.tables.widths
        pictures = [self._tower.token_types(shape.tokens)] if self._tower and shape.pictures else []
        program = drafting.burst if shape.drafts else programs.step
        return self._on_the_cache(
            functools.partial(program, shape, widths, self._vocabulary),
            self._penalty_types(self.limits.rows + 1) if shape.adjusts else None,
            self._draft_types() if shape.drafts else None,
            (self._array(Batch.size(shape, widths)), *pictures),
        )

    def _head_pass(self, shape: Shape) -> _Call:
        widths = self.packer.tables.widths
        tokens = shape.tokens or shape.rows
        hidden = self._array(tokens, self._width, dtype=self._dtype)
        operands = self._array(Batch.size(shape, widths)), hidden, self._array(tokens)
        program = functools.partial(drafting.follow, shape, widths)
        return self._on_the_cache(program, None, self._draft_types(), operands)

    def _on_the_cache(
        self,
        program: Callable[..., Any],
        penalties: Penalties | None,
        drafts: DraftState | None,
        operands: Any,
    ) -> _Call:
        """Returns the call of a program that `_run` starts."""
        # JAX's caches may outlive the engine, so the function must not hold the runner.
        structure = self._structure

        def step(weights: list[jax.Array], cache: States, slots: SlotArrays, others: Any) -> Any:
            return program(jax.tree.unflatten(structure, weights), cache, slots, *others)

        last = self._array(self.limits.rows)
        slots = SlotArrays(last, self._array(*self.packer.tables.shape), penalties, drafts)
        every = self._weights, self._cache_types, slots, operands
        return _Call(self._placement.step(step), every, donated=(1, 2))

    def _scoring(self, program: FollowUp) -> _Call:
        structure = self._structure
        rows = self.limits.rows

        def score(weights: list[jax.Array], *operands: Any) -> Any:
            model = jax.tree.unflatten(structure, weights)
            return programs.score(rows, program.likeliest, model, *operands)

        hidden = self._array(program.rows, self._width, dtype=self._dtype)
        operands = self._weights, hidden, self._array(program.rows)
        return _Call(self._placement.scoring(score), operands)

    def _follow_up(self, program: FollowUp) -> _Call:
        last = self._array(self.limits.rows)
        tables = self._penalty_types(self.limits.rows + 1)
        logits = self._array(program.rows, self._logits_width, dtype=np.float32)
        outputs = self._array(programs.outputs_size(program.rows))
        masks = self._array(program.rows, self.mask_words)
        match program.name:
            case "the tower" | "gathering pictures":
                assert self._tower
                return _Call(*self._tower.call(program))
            case "masks":
                redraw = functools.partial(programs.redraw_masked, self._vocabulary)
                return _Call(redraw, (last, logits, outputs, masks), donated=(0,))
            case "sampling":
                return _Call(programs.redraw, (tables, last, logits, outputs, masks), (0, 1))
            case "log-probabilities":
                logprobs = functools.partial(logprobs_of, likeliest=program.likeliest)
                return _Call(logprobs, (logits, self._array(program.rows)))
        operands = tables, self._array(), self._penalty_types()
        return _Call(programs.set_penalties, operands, donated=(0,))

    def _penalty_types(self, *rows: int) -> Penalties:
        shape = *rows, self._vocabulary
        return Penalties(self._array(*shape), self._array(*shape, dtype=np.float32))

    def _draft_types(self) -> DraftState:
        rows = self.limits.rows
        output = self._array(rows, self._width, dtype=self._dtype)
        before = self._array(rows, self.limits.drafts)
        return DraftState(output, self._array(rows), self._array(rows), before)

    def _array(self, *shape: int, dtype: DTypeLike = np.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._placement.whole)

    def _open_mask(self, rows: int) -> jax.Array:
        """Returns masks that allow every token."""
        if rows not in self._open_masks:
            ones = np.full((rows, self.mask_words), -1, np.int32)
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


def _overlaps(has_experts: bool, program: Program) -> bool:
    """Returns whether a program has small kernels that gain from running beside one another.

    That holds for one row, and for any short step with experts, since routing takes many small
    kernels. Steps that draft gain nothing.
    """
    if not isinstance(program, Shape) or program.drafts:
        return False
    if has_experts:
        return program.tokens <= _LONGEST_OVERLAPPED
    return program.rows == 1 and not program.tokens


@contextlib.contextmanager
def _blaming(program: Program) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(program, FollowUp):
            raise FollowUpError(program, error) from error
        raise
