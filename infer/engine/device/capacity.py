"""How much the engine takes on at once on this device, and the buckets that it compiles for."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax

from infer.engine.device.programs import Shape
from infer.engine.limits import BYTES_IN_A_BURST, Limits, PoolSize, StepCost
from models.nn.experts import Mixture
from models.nn.layers import named
from models.text.base import LanguageModel
from models.text.layer_inputs import LayerInputSource
from models.text.pictures import PictureRules
from models.text.state import PAGE_SIZE, Paged, pages_for

_SHARE_OF_FREE_MEMORY = 0.9
_BYTES_WITHOUT_STATISTICS = 2**30  # A CPU reports no free memory.
# The two tables of penalties, the logits of the two steps in flight, and four for a second draw.
_LOGITS_SIZED_ARRAYS = 8
_LONGEST_BURST = 8  # Steps in a call. The host's work for a call outlasts a small model's step.
_HEAD_DRAFTS = 3  # Tokens in a drafting head's draft.
_DRAFTING_ROWS = 1, 8  # The sizes of its bursts. More requests than these get no drafts.
_SHARE_FOR_SNAPSHOTS = 0.2  # Of the cache's memory, for a model with recurrent layers.
_PAGES_FOR_A_SNAPSHOT = 8
_TYPICAL_LENGTH = 2048  # The pools share the memory as sequences of this length would use them.
_SHORT_STEPS = 64, 256, 512
_LONG_STEPS = 2048, 4096, 8192
# In a step this long, the fixed costs are about 2%. A longer one only delays the decoding rows.
_LONG_STEP_SECONDS = 0.06
_EXPANDED_STEPS = 3  # A lean step expands the latents of this many times its own tokens.
_LEAST_SAVING = 0.3  # Each size takes seconds to compile, so it must save this much of the next.


@dataclasses.dataclass(frozen=True)
class Buckets:
    rows: tuple[int, ...]  # The sizes of decoding steps.
    tokens: tuple[int, ...]  # The sizes of steps with prompts.
    # With few rows, a call can cost the host longer than a step costs the GPU, and it leaves a gap
    # on the GPU too. So each call then runs a burst of several steps.
    burst_rows: tuple[int, ...] = ()
    burst: int = 1
    drafts: int = 0  # The tokens that each step of a burst drafts with the model's own head.
    lean_pages: int | None = None  # If given, the longest step also has a lean form: see `Shape`.

    def shapes(self) -> list[Shape]:
        return [
            *(self.prefill(tokens, 1) for tokens in self.tokens),
            *([self.lean()] if self.lean_pages else []),
            *(self.bursting(rows, f) for rows in self.burst_rows for f in (False, True)),
            *map(Shape, self.rows),
        ]

    def with_tokens(self, *sizes: int) -> "Buckets":
        return dataclasses.replace(self, tokens=tuple(sorted({*sizes, *self.tokens})))

    def drafting(self) -> "Buckets":
        return dataclasses.replace(self, burst_rows=_DRAFTING_ROWS, drafts=_HEAD_DRAFTS)

    def prefill(self, tokens: int, rows: int) -> Shape:
        tokens = _first_from(max(tokens, rows), self.tokens)
        return Shape(min(tokens, self.rows[-1]), tokens)

    def lean(self) -> Shape:
        return dataclasses.replace(self.prefill(self.tokens[-1], 1), lean_pages=self.lean_pages)

    def decode(self, rows: int) -> Shape:
        return Shape(_first_from(rows, self.rows))

    def bursting(self, rows: int, adjusts: bool) -> Shape:
        return Shape(_first_from(rows, self.burst_rows), 0, self.burst, adjusts, self.drafts)


def buckets(model: LanguageModel, device: Any) -> Buckets:
    if device.platform == "cpu":
        return Buckets((1, 4, 16, 64), (64, 256))
    tokens = _step_sizes(_cost(model))
    few = 1, 8, 32
    if (burst := min(BYTES_IN_A_BURST // _bytes_read(model, 1), _LONGEST_BURST)) < 2:
        return Buckets((*few, 64, 128, 256), tokens)
    bursting = tuple(rows for rows in few if burst * _bytes_read(model, rows) <= BYTES_IN_A_BURST)
    return Buckets((*sorted({*few} - {*bursting} | {32}), 64, 128, 256), tokens, bursting, burst)


def with_lean_step(sizes: Buckets, model: LanguageModel) -> Buckets:
    """Adds a lean step if it saves this model any work."""
    if any(spec.value_dim for spec in model.config.paged_specs):
        return dataclasses.replace(sizes, lean_pages=pages_for(_EXPANDED_STEPS * sizes.tokens[-1]))
    if model.config.stateless_layers:
        return dataclasses.replace(sizes, lean_pages=sizes.rows[-1] * pages_for(model.context))
    return sizes


def with_whole_views(sizes: Buckets, whole_view: int) -> Buckets:
    """Makes sure that a view which cannot be divided fits in a step, beside all other rows."""
    needed = pages_for(whole_view + sizes.rows[-1]) * PAGE_SIZE
    return sizes.with_tokens(needed) if whole_view and needed > sizes.tokens[-1] else sizes


def view_bytes(model: LanguageModel, sizes: Buckets, rules: PictureRules) -> int:
    """Returns a bound on the pages that one layer copies for views that see ahead in a window."""
    values = [
        (spec.window + rules.most + 2 * PAGE_SIZE) * sum(map(math.prod, spec.shapes))
        for spec in model.config.paged_specs
        if spec.window and rules.bidirectional
    ]
    return 4 * (sizes.tokens[-1] // rules.least) * max(values, default=0)


def _step_sizes(cost: StepCost) -> tuple[int, ...]:
    long_enough = (n for n in _LONG_STEPS if cost.multiplying(n) >= _LONG_STEP_SECONDS)
    sizes = [next(long_enough, _LONG_STEPS[-1])]
    for size in sorted({*_SHORT_STEPS, sizes[0] // 4}, reverse=True):
        saves = cost.seconds(size) <= (1 - _LEAST_SAVING) * cost.seconds(sizes[-1])
        if saves or size == _SHORT_STEPS[-1]:  # Experts would make a short prompt pay for padding.
            sizes.append(size)
    return tuple(reversed(sizes))


def _cost(model: LanguageModel) -> StepCost:
    return StepCost(_bytes_read(model, _LONG_STEPS[0]), 2 * model.multiplied_weights())


def _bytes_read(model: LanguageModel, rows: int) -> int:
    """Returns the bytes of weights that one device reads in a decode step.

    The experts that no row is expected to pick are left out, and so are per-layer embeddings.
    """
    mixtures = named(model, Mixture).values()
    unread = (_bytes(each) * (1 - each.spec.chosen / each.spec.count) ** rows for each in mixtures)
    tables = [each.table for each in named(model, LayerInputSource).values()]
    return (_bytes(model) - _bytes(tables) - int(sum(unread))) // (
        model.mesh.size if model.mesh else 1
    )


def affordable(sizes: Buckets, model: LanguageModel, device: Any) -> Buckets:
    """Drops the buckets that would take too much of the free memory.

    Long steps gain a few percent, so they may take an eighth of it. Rows may take half, with
    their recurrent states.
    """
    free = _free_bytes(device)
    if free and sizes.tokens[-1] > _LONG_STEPS[0] and 8 * step_bytes(model, sizes) > free:
        sizes = dataclasses.replace(sizes, tokens=sizes.tokens[:-1])

    def is_too_large(sizes: Buckets) -> bool:
        states = sizes.rows[-1] * _slot_bytes(model)
        if not free:
            return 2 * states > _BYTES_WITHOUT_STATISTICS
        return 2 * (step_bytes(model, sizes) + states) > free

    while len(sizes.rows) > 1 and is_too_large(sizes):
        rows = sizes.rows[:-1]
        bursting = tuple(n for n in sizes.burst_rows if sizes.bursting(n, True).draws <= rows[-1])
        sizes = dataclasses.replace(sizes, rows=rows, burst_rows=bursting)
    return sizes


def step_bytes(model: LanguageModel, sizes: Buckets) -> int:
    """Returns a bound on what steps need beside the weights and the cache, with any options."""
    config = model.config
    mlps = (each.mlp.floats_per_token(config.width) for each in config.layers)
    mixers = (getattr(each.mixer, "floats_per_token", 0) for each in config.layers)
    inputs = 2 * len(config.layers) * config.layer_inputs.width if config.layer_inputs else 0
    activations = sizes.tokens[-1] * (max(*mlps, *mixers) + inputs + 8 * config.width)
    return 4 * (_LOGITS_SIZED_ARRAYS * (sizes.rows[-1] + 1) * model.vocabulary + activations)


def limits(
    models: Sequence[LanguageModel],
    sizes: Buckets,
    device: Any,
    cache_tokens: int | None,
    for_pictures: int = 0,
) -> Limits:
    """Returns the limits for the first model. Any other will have a cache of as many tokens.

    The pool whose layers look back furthest holds `cache_tokens`. One with a shorter window holds
    as many, but no more than all rows can use at once. The cache leaves `for_pictures` bytes free.
    """
    check_cache_tokens(cache_tokens)
    model, *others = models
    rows = sizes.rows[-1]
    burst_rows = max(sizes.burst_rows, default=0)
    result = Limits(
        (), PAGE_SIZE, model.context, rows, sizes.tokens, sizes.burst, burst_rows, _cost(model)
    )
    if cache_tokens is None:
        pages = max(rows * pages_for(min(model.context, _TYPICAL_LENGTH)), pages_for(model.context))
    else:
        pages = pages_for(int(cache_tokens))

    specs = model.config.paged_specs
    widest = max(specs, key=lambda spec: spec.window or math.inf)
    pools = []
    for spec in specs:
        usable = pages
        if spec.window and spec != widest:
            usable = rows * (result.window_pages(spec.window) + 1) + pages_for(sizes.tokens[-1])
        pools.append(PoolSize(min(pages, usable), spec.window, _page_bytes(model, [spec])))
    budget = _budget(device, for_pictures + sum(step_bytes(each, sizes) for each in models))
    if slot_bytes := _slot_bytes(model):
        # A prompt takes up to two, and they are of no use without its pages.
        useful = min(2 * rows, max(pages // _PAGES_FOR_A_SNAPSHOT, 2))
        snapshots = min(int(_SHARE_FOR_SNAPSHOTS * budget) // slot_bytes, useful)
        result = dataclasses.replace(result, slot_bytes=slot_bytes, snapshots=_rounded(snapshots))
        budget = max(budget - (rows + result.snapshots) * slot_bytes, 0)
    if cache_tokens is None:
        beside = sum(_page_bytes(each, each.config.paged_specs) for each in others)
        # A CPU's memory is not the engine's to fill.
        most = pages if _free_bytes(device) is None else rows * pages_for(model.context)
        pools = _fitted(pools, specs.index(widest), most, beside, budget, result)
    return dataclasses.replace(result, pools=tuple(pools), drafts=sizes.drafts)


def _fitted(
    wanted: list[PoolSize], widest: int, most: int, beside: int, budget: int, limits: Limits
) -> list[PoolSize]:
    """Fits the pools to the budget. They shrink in proportion, or the widest grows to `most` pages.

    A pool with a window keeps enough for one sequence if it can. Each page of the widest pool
    costs `beside` more bytes, for a draft model's cache.
    """
    costs = [max(pool.page_bytes, 1) + beside * (i == widest) for i, pool in enumerate(wanted)]
    scale = min(budget / sum(pool.pages * n for pool, n in zip(wanted, costs, strict=True)), 1)
    counts = [pool.pages for pool in wanted]
    if scale < 1:
        least = [min(limits.most_pages(pool), budget // sum(costs)) for pool in wanted]
        counts = [_rounded(max(int(n * scale), m)) for n, m in zip(counts, least, strict=True)]
    counts[widest] = 0
    left = int(budget - math.sumprod(counts, costs)) // costs[widest]
    counts[widest] = min(_rounded(left), most)
    return [dataclasses.replace(pool, pages=n) for pool, n in zip(wanted, counts, strict=True)]


def _rounded(pages: int) -> int:
    """Keeps five bits. The size is part of each program, which the compilation cache must find."""
    shift = max(pages.bit_length() - 5, 0)
    return max(pages >> shift << shift, 1)


def check_cache_tokens(cache_tokens: object) -> None:
    fits = isinstance(cache_tokens, numbers.Integral) and 1 <= int(cache_tokens) <= 2**27
    if cache_tokens is not None and not fits:
        raise ValueError(f"cache_tokens must be 1 to {2**27}, not {cache_tokens!r}")


def _budget(device: Any, for_steps: int) -> int:
    """Returns the bytes that a cache of the default size may take."""
    if (free := _free_bytes(device)) is None:
        return _BYTES_WITHOUT_STATISTICS
    return max(min(int(free * _SHARE_OF_FREE_MEMORY), free - for_steps), 0)


def _free_bytes(device: Any) -> int | None:
    statistics = device.memory_stats() or {}
    if device.platform == "cpu" or not statistics.get("bytes_limit"):
        return None
    return statistics["bytes_limit"] - statistics["bytes_in_use"]


def _page_bytes(model: LanguageModel, specs: Sequence[Paged]) -> int:
    """Returns the bytes of one page in all layers that declare one of these states."""
    pages = {spec: int(spec in specs) for spec in model.config.paged_specs}
    return _bytes(jax.eval_shape(lambda: model.new_states(pages)))


def _slot_bytes(model: LanguageModel) -> int:
    """Returns the bytes of one sequence's recurrent states."""
    if not model.config.is_recurrent:
        return 0
    return _bytes(jax.eval_shape(lambda: model.new_states(0, 1)))


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _first_from(size: int, sizes: tuple[int, ...]) -> int:
    return next(each for each in sizes if each >= size)
