"""Drafts by a smaller model, which has a scheduler and a cache of its own.

It draws with each request's own settings and random numbers, so where its logits are close to the
larger model's, so are its sampled tokens. It reads a sequence only when asked for a draft, and so
costs no time while speculation has backed off.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax

from infer.engine.device.capacity import Buckets
from infer.engine.device.runner import Runner
from infer.engine.request_state import RequestState
from infer.engine.scheduler import Drafts, Scheduler
from infer.engine.sequence import Sequence
from infer.engine.speculation.drafter import Compile


class _Copy(NamedTuple):
    """The draft model's side of one of the engine's sequences."""

    sequence: Sequence  # It holds only tokens that the larger model has checked.
    guesses: list[int]  # The last draft.


class DraftModel:
    longest = 4
    guesses_unread_tokens = False

    def __init__(self, runner: Runner) -> None:
        self.runners: tuple[Runner, ...] = (runner,)
        self._runner = runner
        self.forget()

    @classmethod
    def resized(cls, buckets: Buckets) -> Buckets:
        """Returns buckets in which a burst is at most a whole draft."""
        return dataclasses.replace(buckets, burst=min(buckets.burst, cls.longest))

    def forget(self) -> None:
        self._scheduler = Scheduler(self._runner.limits)
        self._copies: dict[Sequence, _Copy] = {}

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._copies:
            self._scheduler.remove(self._copies.pop(sequence).sequence)

    def can_draft(self, sequence: Sequence) -> bool:
        limits = self._runner.limits
        return sequence.length + self.longest < min(limits.context, limits.longest)

    def draft(
        self, requests: Mapping[Sequence, RequestState], count: int, compile_for: Compile
    ) -> Drafts:
        for idle in self._copies.keys() - requests.keys():
            self.remove(idle)  # Its full pages stay in the prefix cache.
        own_requests = {self._caught_up(each, count): requests[each] for each in requests}
        runner = self._runner
        launched = []
        while (step := self._scheduler.schedule()).spans:  # Each feeds the next on the device.
            packed = runner.packer.pack(step, self._scheduler.memory, own_requests)
            packed.logprobs = None
            compile_for(runner, packed.programs)
            launched.append((packed, runner.finish(packed, runner.launch(packed)).tokens))
        guesses = dict(self._copies.values())
        for packed, tokens in launched:
            columns = jax.device_get(tokens).reshape(-1, packed.shape.rows).T
            for (own, drawn), column in zip(packed.outputs, columns, strict=False):
                guesses[own].extend(column[:drawn].tolist())
        drafts = {each: tuple(self._copies[each].guesses) for each in requests}
        return {each: draft for each, draft in drafts.items() if min(draft, default=-1) >= 0}

    def _caught_up(self, sequence: Sequence, count: int) -> Sequence:
        """Returns its own sequence, with the new tokens. It keeps the keys of the right guesses."""
        if sequence not in self._copies:
            own = Sequence([], 0, 0, rope_length=sequence.rope_length)
            self._copies[sequence] = _Copy(own, [])
            self._scheduler.add(own)
        own, guesses = self._copies[sequence]
        new_tokens = sequence.tokens[len(own.tokens) :]
        wrong = (i for i, (a, b) in enumerate(zip(guesses, new_tokens, strict=False)) if a != b)
        valid = len(own.tokens) + next(wrong, len(guesses))
        own.computed = min(own.computed, valid, len(sequence.tokens) - 1)
        own.tokens += new_tokens
        own.length = len(own.tokens)
        own.end = own.logits_from = own.length + count
        guesses.clear()
        return own
