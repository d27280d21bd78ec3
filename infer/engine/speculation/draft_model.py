"""Drafts by a smaller model, which has a scheduler and a cache of its own.

It draws with each request's own settings and random numbers, so where its logits are close to the
larger model's, so are its sampled tokens. It reads a sequence only when asked for a draft, and so
costs no time while speculation has backed off.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping

import jax

from infer.engine.device.capacity import Buckets
from infer.engine.device.runner import Runner
from infer.engine.scheduler import Drafts, Scheduler, Sequence
from infer.engine.transcript import Transcript


class DraftModel:
    longest = 4
    guesses_unread_tokens = False

    def __init__(self, runner: Runner) -> None:
        self.runners, self._runner = (runner,), runner
        self.forget()

    @classmethod
    def resized(cls, buckets: Buckets) -> Buckets:
        """A burst is at most a whole draft."""
        return dataclasses.replace(buckets, burst=min(buckets.burst, cls.longest))

    def forget(self) -> None:
        self._scheduler = Scheduler(self._runner.limits)
        # Its own sequence for each of the engine's, and the tokens that it last drafted there.
        self._own: dict[Sequence, tuple[Sequence, list[int]]] = {}

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._own:
            self._scheduler.remove(self._own.pop(sequence)[0])

    def can_draft(self, sequence: Sequence) -> bool:
        limits = self._runner.limits
        return sequence.length + self.longest < min(limits.context, limits.pages * limits.page_size)

    def draft(
        self,
        transcripts: Mapping[Sequence, Transcript],
        count: int,
        compile_for: Callable[[Runner, list[Hashable]], None],
    ) -> Drafts:
        for idle in self._own.keys() - transcripts.keys():
            self.remove(idle)  # Its full pages stay in the prefix cache.
        asked = {self._caught_up(each, count): each for each in transcripts}
        runner, launched = self._runner, []
        while (step := self._scheduler.schedule()).spans:  # Each feeds the next on the device.
            packed = runner.packer.pack(step, lambda own: transcripts[asked[own]])
            packed.scores = False
            compile_for(runner, runner.programs_for(packed))
            launched.append((packed.outputs, runner.finish(packed, *runner.launch(packed))[0]))
        for outputs, tokens in launched:
            for (own, drawn), column in zip(outputs, jax.device_get(tokens).T, strict=False):
                self._own[asked[own]][1].extend(column[:drawn].tolist())
        drafts = {each: tuple(self._own[each][1]) for each in transcripts}
        return {each: draft for each, draft in drafts.items() if min(draft, default=-1) >= 0}

    def _caught_up(self, sequence: Sequence, count: int) -> Sequence:
        """Its own sequence holds only checked tokens, and keeps the keys of the right guesses."""
        if sequence not in self._own:
            self._own[sequence] = Sequence([], 0, 0, horizon=sequence.horizon), []
            self._scheduler.add(self._own[sequence][0])
        own, guesses = self._own[sequence]
        news = sequence.tokens[len(own.tokens) :]
        wrong = (i for i, (a, b) in enumerate(zip(guesses, news, strict=False)) if a != b)
        valid = len(own.tokens) + next(wrong, len(guesses))
        own.computed = min(own.computed, valid, len(sequence.tokens) - 1)
        own.tokens += news
        own.length = len(own.tokens)
        own.end = own.scores_from = own.length + count
        guesses.clear()
        return own
