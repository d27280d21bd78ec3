"""The jitted programs of generation, and the loop that runs them."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_kernels as pk
from infer.engine.lowering_cache import kept
from infer.engine.sampling import Sampler
from models.text.base import LanguageModel
from models.text.cache import Cache, grow

# Shows a label for as long as a `with` block takes.
type Progress = Callable[[str], contextlib.AbstractContextManager[Any]]

_SHORTEST_PROMPT, _SMALLEST_CACHE = 64, 1024  # Both are rounded up to a power of two.


class _State(NamedTuple):
    tokens: jax.Array  # [batch]: chosen, but not yet in the cache.
    positions: jax.Array  # [batch]: where they stand.
    cache: Cache


class Decoder:
    """Turns prompts into a stream of token ids."""

    def __init__(self, model: LanguageModel, vocabulary: int, progress: Progress) -> None:
        """No id from `vocabulary` on is ever chosen."""
        # Passing flat weights costs far less Python on each call than passing the model.
        self._weights, structure = jax.tree.flatten(model)
        self._context, self._progress = model.context, progress
        self._steps = _steps_per_call()
        self._prefill = functools.partial(_prefill, structure, vocabulary)
        self._decode = functools.partial(_decode, structure, vocabulary, self._steps)
        prefill, decode = (
            each if jax.default_backend() == "cpu" else kept(each, str(structure))
            for each in (self._prefill, self._decode)
        )
        self._programs = {"prefill": jax.jit(prefill), "decode": jax.jit(decode, donate_argnums=1)}
        self._compiled: set[str] = set()
        self._seconds_compiling = 0.0

    def clock(self) -> float:
        """Seconds that stand still during compilation."""
        return time.perf_counter() - self._seconds_compiling

    def run(
        self, prompts: Sequence[Sequence[int]], sampler: Sampler, steps: int
    ) -> Generator[list[int]]:
        """Yields the next token of every row, at least `steps` times.

        Once a row has filled the context its tokens mean nothing.
        """
        tokens, lengths = self._padded(prompts)
        sampler, longest = jax.device_put(sampler), int(lengths.max())
        arguments = self._weights, tokens, lengths, sampler
        self._compile("prefill", tokens.shape, *arguments)
        state = self._programs["prefill"](*arguments)
        first = state.tokens.tolist()

        def with_room(state: _State, done: int) -> _State:
            """Grows the cache for the call after `done` steps, and compiles that call."""
            capacity = self._bucket(longest + min(done + self._steps, steps - 1), _SMALLEST_CACHE)
            if capacity > state.cache[0].k.shape[1]:
                state = state._replace(cache=_grow(state.cache, capacity))
            self._compile("decode", (len(prompts), capacity), self._weights, state, sampler)
            return state

        if steps > 1:  # Before the first token, so that the text does not stall.
            state = with_room(state, 0)
        yield first
        unread: Any = np.empty(0)
        for done in range(0, steps - 1, self._steps):
            # The next call starts before the host reads the last, so the device never idles.
            state, chosen = self._programs["decode"](self._weights, with_room(state, done), sampler)
            yield from unread.tolist()
            unread = chosen
        yield from unread.tolist()

    def explain(self, prompts: Sequence[Sequence[int]], sampler: Sampler) -> dict[str, list[Any]]:
        """Traces both programs for these prompts; returns the records of `pk.explain`."""
        tokens, lengths = self._padded(prompts)
        capacity = self._bucket(tokens.shape[1], _SMALLEST_CACHE)
        with pk.explain() as prefill:
            state = jax.eval_shape(lambda: self._prefill(self._weights, tokens, lengths, sampler))
        with pk.explain() as decode:
            jax.eval_shape(
                lambda s: self._decode(
                    self._weights, s._replace(cache=grow(s.cache, capacity)), sampler
                ),
                state,
            )
        return {"prefill": prefill, "decode": decode}

    def padded_length(self, length: int) -> int:
        return self._bucket(length, _SHORTEST_PROMPT)

    def _bucket(self, length: int, smallest: int) -> int:
        return min(max(1 << (length - 1).bit_length(), smallest), self._context)

    def _padded(self, prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
        """Padding goes on the right, where causal attention hides it from every real token."""
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        width = self.padded_length(int(lengths.max()))
        return np.array([np.pad(p, (0, width - len(p))) for p in prompts], np.int32), lengths

    def _compile(self, name: str, shape: tuple[int, ...], *arguments: Any) -> None:
        """The last argument is the sampler."""
        label = f"Compiling {name} for {shape[0]} × {shape[1]} tokens, {arguments[-1].kind}"
        if label not in self._compiled:
            start = time.perf_counter()
            with self._progress(label):
                self._programs[name].lower(*arguments).compile()
            self._compiled.add(label)
            self._seconds_compiling += time.perf_counter() - start


def _steps_per_call() -> int:
    """A call costs the host as long as several tokens cost a GPU."""
    return 1 if jax.default_backend() == "cpu" else 16


_grow = jax.jit(grow, static_argnames="capacity")


def _prefill(
    structure: Any,
    vocabulary: int,
    weights: list[jax.Array],
    tokens: Any,
    lengths: Any,
    sampler: Sampler,
) -> _State:
    model = jax.tree.unflatten(structure, weights)
    hidden, cache = model._hidden(tokens, jnp.arange(tokens.shape[1]))
    logits = model._logits(hidden[jnp.arange(len(tokens)), lengths - 1])
    return _State(sampler(logits[:, :vocabulary], lengths), lengths, cache)


def _decode(
    structure: Any,
    vocabulary: int,
    steps: int,
    weights: list[jax.Array],
    state: _State,
    sampler: Sampler,
) -> tuple[_State, jax.Array]:
    model = jax.tree.unflatten(structure, weights)

    def step(state: _State, _: None) -> tuple[_State, jax.Array]:
        hidden, cache = model._hidden(state.tokens[:, None], state.positions[:, None], state.cache)
        tokens = sampler(model._logits(hidden[:, 0])[:, :vocabulary], state.positions + 1)
        return _State(tokens, state.positions + 1, cache), tokens

    return lax.scan(step, state, length=steps, unroll=steps == 1)
