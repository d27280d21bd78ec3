"""How much the engine takes on at once on this device, and the buckets that it compiles for."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax

from infer.engine.device.programs import Shape
from infer.engine.scheduler import Limits
from models.nn.experts import Mixture
from models.nn.layers import named
from models.text.base import LanguageModel
from models.text.cache import PAGE_SIZE, pages_for

_SHARE_OF_FREE_MEMORY = 0.85
_BYTES_WITHOUT_STATISTICS = 2**30  # As on a CPU.
_BYTES_IN_A_CALL, _LONGEST_BURST = 72 * 10**9, 8  # An H100 reads 72 GB in 24 ms.
_TYPICAL_LENGTH = 2048  # More pages than all rows need at this length would rarely be used.


@dataclasses.dataclass(frozen=True)
class Buckets:
    rows: tuple[int, ...]  # Of decoding steps.
    tokens: tuple[int, ...]  # Of steps with prompts.
    # With few rows, a call can cost the host longer than a step costs the GPU, and it leaves a gap
    # on the GPU too. So each call then runs a burst of several steps.
    burst_rows: tuple[int, ...] = ()
    burst: int = 1

    def shapes(self) -> list[Shape]:
        return [
            *(self.prefill(tokens, 1) for tokens in self.tokens),
            *(Shape(rows, 0, self.burst, f) for rows in self.burst_rows for f in (False, True)),
            *map(Shape, self.rows),
        ]

    def with_tokens(self, *sizes: int) -> "Buckets":
        return dataclasses.replace(self, tokens=tuple(sorted({*sizes, *self.tokens})))

    def prefill(self, tokens: int, rows: int) -> Shape:
        tokens = _first_from(max(tokens, rows), self.tokens)
        return Shape(min(tokens, self.rows[-1]), tokens)

    def decode(self, rows: int) -> Shape:
        return Shape(_first_from(rows, self.rows))

    def bursting(self, rows: int, filters: bool) -> Shape:
        return Shape(_first_from(rows, self.burst_rows), 0, self.burst, filters)


def buckets(model: LanguageModel, device: Any) -> Buckets:
    if device.platform == "cpu":
        return Buckets((1, 4, 16, 64), (64, 256))
    tokens, few = (64, 256, 512, 2048), (1, 8, 32)
    if (burst := min(_BYTES_IN_A_CALL // _bytes_read(model, 1), _LONGEST_BURST)) < 2:
        return Buckets((*few, 64, 128, 256), tokens)
    bursting = tuple(rows for rows in few if burst * _bytes_read(model, rows) <= _BYTES_IN_A_CALL)
    return Buckets((*sorted({*few} - {*bursting} | {32}), 64, 128, 256), tokens, bursting, burst)


def _bytes_read(model: LanguageModel, rows: int) -> int:
    """Of the weights, by one device in a step of decoding. Some experts are chosen by no row."""

    def size(tree: Any) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(tree))

    mixtures = named(model, Mixture).values()
    unread = (
        size(each) * (1 - each.config.chosen / each.config.count) ** rows for each in mixtures
    )
    return (size(model) - int(sum(unread))) // (model.mesh.size if model.mesh else 1)


def limits(
    models: Sequence[LanguageModel], sizes: Buckets, device: Any, cache_tokens: int | None
) -> Limits:
    """For the first model. Any other will have a cache of as many tokens."""
    model, rows = models[0], sizes.rows[-1]
    if cache_tokens is None:
        wanted = max(
            rows * pages_for(min(model.context, _TYPICAL_LENGTH)), pages_for(model.context)
        )
        pages = min(wanted, _pages_that_fit(models, device))
    else:
        check_cache_tokens(cache_tokens)
        pages = pages_for(int(cache_tokens))
    burst = sizes.burst, max(sizes.burst_rows, default=0)
    return Limits(pages, PAGE_SIZE, model.context, rows, sizes.tokens, *burst)


def check_cache_tokens(cache_tokens: Any) -> None:
    whole = isinstance(cache_tokens, numbers.Integral)
    if cache_tokens is not None and not (whole and 1 <= cache_tokens <= 2**27):
        raise ValueError(f"cache_tokens must be 1 to {2**27}, not {cache_tokens!r}")


def _pages_that_fit(models: Sequence[LanguageModel], device: Any) -> int:
    page = jax.tree.leaves(jax.eval_shape(lambda: [model.new_cache(1) for model in models]))
    budget, statistics = _BYTES_WITHOUT_STATISTICS, device.memory_stats() or {}
    if statistics.get("bytes_limit") and device.platform != "cpu":
        budget = (statistics["bytes_limit"] - statistics["bytes_in_use"]) * _SHARE_OF_FREE_MEMORY
    pages = max(int(budget) // sum(x.size * x.dtype.itemsize for x in page), 1)
    # The size is part of each program, so it is rounded, for the compilation cache to find them.
    shift = max(pages.bit_length() - 4, 0)
    return pages >> shift << shift


def _first_from(size: int, sizes: tuple[int, ...]) -> int:
    return next(each for each in sizes if each >= size)
