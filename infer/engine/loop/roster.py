"""The unfinished requests: their sequences in the scheduler, and the tokens that reach them."""

import itertools
from collections.abc import Callable, Iterable

from infer.engine.device.drafting import REJECTED, UNCHECKED
from infer.engine.device.packing import Packed
from infer.engine.device.runner import Results
from infer.engine.limits import Limits
from infer.engine.request_state import RequestState, StepLogprobs
from infer.engine.scheduler import Scheduler
from infer.engine.sequence import Sequence
from infer.engine.speculation.speculator import Speculator
from models.text.rope import RopeConfig, rope_length


class Roster:
    """Pairs each request with a sequence. An error in one request's own work ends only that one.

    A request holds all that is needed to go on, so its sequence can be made again at any time.
    """

    def __init__(
        self, limits: Limits, ropes: tuple[RopeConfig, ...], speculator: Speculator | None
    ) -> None:
        self.scheduler = Scheduler(limits)
        self.requests: dict[Sequence, RequestState] = {}
        self.on_progress: Callable[[RequestState], object] = lambda _: None
        self.drafted = self.accepted = 0  # Tokens, since it was made.
        # In order of arrival. A request is listed first and struck last, so no interrupt loses it.
        self._unfinished: dict[RequestState, None] = {}
        self._sequences: dict[RequestState, Sequence] = {}
        self._ropes = ropes
        self._speculator = speculator

    def add(self, requests: list[RequestState], now: float) -> None:
        self._unfinished.update((each, None) for each in requests if not each.completion)
        for request in requests:
            self._enqueue(request)
        added = [self._sequences[each] for each in requests if each in self._sequences]
        self.scheduler.order_wave(added, now)

    def cancel(self, request: RequestState) -> None:
        try:
            request.cancel()
        except Exception as error:
            request.fail(error)
        self._report(request)

    def fail(self, request: RequestState, error: Exception) -> None:
        request.fail(error)
        self._report(request)

    def deliver(self, packed: Packed, results: Results, now: float) -> None:
        """Gives each request its tokens from a step, as far as any draft was right."""
        for sequence, places in packed.scoring.runs if packed.scoring else ():
            self._deliver_scores(sequence, results.scores, places)
        rows = packed.shape.rows
        columns = results.tokens.reshape(-1, rows).T.tolist()
        checks = []
        is_kept = False
        for row, (sequence, count) in enumerate(packed.outputs):
            if (request := self.requests.get(sequence)) is None:
                continue  # It ended while this step ran.
            # A row after a drafted token counts if the row before it counted, and drew that token.
            guess = packed.guesses.get(row)
            is_kept = guess is None or (is_kept and guess == sequence.tokens[-1])
            if guess is not None:
                checks.append((sequence, is_kept))
                self.drafted += 1
                if not is_kept:
                    continue
                self.accepted += 1
                self.scheduler.accept(sequence)
            drawn: Iterable[tuple[int, int]] = enumerate(columns[row][:count])
            if packed.shape.drafts:
                drawn = self._kept(sequence, columns[row], packed.shape.drafts)
            try:
                if not request.drawn:
                    request.cached_tokens = sequence.reused
                for step, token in drawn:
                    sequence.tokens.append(token)
                    request.push(token, now, results.logprobs, step * rows + row)
            except Exception as error:
                request.fail(error)
            if not request.completion and len(sequence.tokens) == sequence.end:
                self._remove(request)  # It goes on with other frequencies of RoPE, or may now stop.
                self._enqueue(request)
            self._report(request)
        if self._speculator:
            self._speculator.note(checks)

    def restart(self) -> None:
        """Forgets all that the cache holds, and queues the unfinished requests again."""
        self._sequences = {}
        self.requests = {}
        self.scheduler = Scheduler(self.scheduler.limits)
        if self._speculator:
            self._speculator.forget()
        for request in list(self._unfinished):
            try:
                request.resume()
            except Exception as error:
                request.fail(error)
            if request.completion:
                self._report(request)
            self._enqueue(request)

    def _kept(self, sequence: Sequence, column: list[int], drafts: int) -> list[tuple[int, int]]:
        """Advances a sequence by a drafting burst. Returns its new tokens, with their places."""
        for step in itertools.batched(column, drafts + 1):
            if step[0] != UNCHECKED:
                drafted = drafts - step.count(UNCHECKED)
                accepted = drafted - step.count(REJECTED)
                self.scheduler.advance(sequence, accepted)
                self.drafted += drafted
                self.accepted += accepted
        return [(i, token) for i, token in enumerate(column) if token not in (REJECTED, UNCHECKED)]

    def _deliver_scores(
        self, sequence: Sequence, scores: StepLogprobs | None, places: range
    ) -> None:
        if request := self.requests.get(sequence):
            try:
                request.push_prompt_logprobs(scores, places)
            except Exception as error:
                self.fail(request, error)

    def _report(self, request: RequestState) -> None:
        if request.completion and request in self._sequences:
            self._remove(request)
        self.on_progress(request)
        if request.completion:
            self._unfinished.pop(request, None)

    def _enqueue(self, request: RequestState) -> None:
        if request.completion or request in self._sequences:
            return
        try:
            sequence = self._sequence_of(request)
        except Exception as error:
            return self.fail(request, error)
        self._sequences[request] = sequence
        self.requests[sequence] = request
        self.scheduler.add(sequence)

    def _sequence_of(self, request: RequestState) -> Sequence:
        options = request.options
        prompt = len(request.prompt)
        tokens = request.prompt + request.token_ids
        context = self.scheduler.limits.context
        least_length, limit = rope_length(self._ropes, context, prompt, len(tokens))
        # Even a prompt that is only scored draws one token.
        end = int(min(prompt + max(request.limit, 1), limit + 1))
        if request.must_go_on:  # Until then, a bias bans the tokens that would end it.
            end = min(end, prompt + options.min_tokens)
        scored = len(request.prompt_logprobs)
        logits_from = scored if options.prompt_logprobs and scored < prompt - 1 else end
        may_burst = not request.constraint  # The host makes each mask from the token before.
        may_draft = may_burst and not request.penalizes  # A penalty depends on that token too.
        return Sequence(tokens, end, logits_from, may_burst, may_draft, least_length, request.views)

    def _remove(self, request: RequestState) -> None:
        sequence = self._sequences.pop(request)
        del self.requests[sequence]
        self.scheduler.remove(sequence)
        if self._speculator:
            self._speculator.remove(sequence)
