"""One completion in progress: its tokens and text as they arrive, and the reason that it ends."""

import collections
import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from infer.chat.prompt import ChatPrompt
from infer.engine.options import Options
from infer.text.detokenizer import Detokenizer
from infer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from infer.engine.grammar import Constraint

FinishReason = Literal["eos", "stop", "length", "context", "cancelled"]


@dataclasses.dataclass(frozen=True)
class Completion:
    """The new part of a text, without its closing EOS.

    The times leave out compilation, and pauses in which nobody was reading. Log-probabilities are
    the model's own, before temperature and penalties, and are None unless they were asked for. Two
    completions are equal if their text, tokens and reason are: the floats are not compared.

    If an EOS or a stop id ended the text, it is `end_token_id`, and `end_logprob` is its own. A
    chat's answer also has a `message` in OpenAI's form, with any thinking and calls apart.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    seconds_to_first_token: float = dataclasses.field(compare=False)
    tokens_per_second: float = dataclasses.field(compare=False)  # After the first; 0 if none.
    logprobs: list[float] | None = dataclasses.field(default=None, compare=False)
    top_logprobs: list[dict[int, float]] | None = dataclasses.field(default=None, compare=False)
    prompt_logprobs: list[float] | None = dataclasses.field(default=None, compare=False)
    end_token_id: int | None = dataclasses.field(default=None, compare=False)
    end_logprob: float | None = dataclasses.field(default=None, compare=False)
    message: dict[str, Any] | None = dataclasses.field(default=None, compare=False)


# A token, its log-probability, and those of the likeliest tokens in its place. The garbage
# collector stops tracking plain tuples of numbers. Anything else would pile up until it made a full
# pass, which takes most of a second beside JAX.
type TokenLogprob = tuple[int, float, tuple[tuple[int, float], ...]]


class StepLogprobs(NamedTuple):
    """The log-probabilities of one step's rows of logits, before temperature and penalties."""

    chosen: Any  # [rows]
    top: Any = None  # [rows, MOST_LOGPROBS], from the likeliest down, if some request wants any.
    top_ids: Any = None


class RequestState:
    """One completion while the engine makes it. `Engine.prepare` makes these.

    Only the thread that drives the engine changes it. Any thread may read the attributes below, and
    take pieces from the left of `pieces`. Nothing is added once `completion` is set.

    Attributes:
      prompt: The prompt's token ids.
      options: The request's options, with defaults filled in.
      token_ids: The new tokens so far, without a closing EOS or stop id.
      pieces: A deque of the new text that nobody has taken yet.
      drawn: How many tokens were drawn, with any closing EOS or stop id.
      logprobs: A `(token, logprob, top)` for each drawn token, if they were asked for. `top` has a
        `(token, logprob)` for each of the likeliest.
      prompt_logprobs: The same for each prompt token after the first.
      cached_tokens: How many of the prompt's tokens the prefix cache had, once a token is drawn.
      stop_string: The stop string that ended the text, if one did.
      completion: None until the request ends. `result` adds a chat's message to it.
      error: What ended it, if it failed.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        options: Options,
        key: np.ndarray,
        room: int,
        streams: bool = False,
        constraint: "Constraint | None" = None,
        chat: ChatPrompt | None = None,
    ) -> None:
        """`room` limits the new tokens. Text is made on the way only if it `streams`."""
        self.prompt = prompt
        self.options = options
        self.token_ids: list[int] = []
        self.pieces = collections.deque[str]()
        self.drawn = 0
        self.logprobs: list[TokenLogprob] = []
        self.prompt_logprobs: list[TokenLogprob] = []
        self.cached_tokens = 0
        self.stop_string: str | None = None
        self.completion: Completion | None = None
        self.error: Exception | None = None
        self.key = key  # The key of its random numbers.
        self.limit = min(options.max_new_tokens, room)
        self.constraint = constraint
        self._tokenizer = tokenizer
        self._chat = chat
        self.views = chat.views if chat else ()
        self._follows_text = streams or bool(options.stops)
        self._start_text()
        self._shown = 0  # The characters that have gone into `pieces`.
        self._end_token: int | None = None
        self._is_changing = False  # It stays set if an interrupt cuts a change short.
        self._endings: dict[int, FinishReason] = dict.fromkeys(options.stop_token_ids, "stop")
        if constraint or not options.ignore_eos:
            self._endings |= dict.fromkeys(tokenizer.eos_ids, "eos")
        self._at_limit: FinishReason = "length" if room >= options.max_new_tokens else "context"
        self._start_time = self._first_time = self._last_time = 0.0

    def result(self) -> Completion:
        """Returns the completion of a request that has ended, or raises the error that ended it."""
        if self.error:
            raise self.error
        return self._result

    @functools.cached_property
    def _result(self) -> Completion:
        assert self.completion
        if self._chat is None:
            return self.completion
        return dataclasses.replace(
            self.completion, message=self._chat.message(self.completion.text)
        )

    def ends_at(self, token: int) -> bool:
        """Returns whether this token is an EOS or a stop id that ends the request."""
        return token in self._endings

    # The engine calls the methods from here on.

    @property
    def must_go_on(self) -> bool:
        """Whether it has yet to reach `min_tokens`."""
        return len(self.token_ids) < self.options.min_tokens

    @property
    def penalizes(self) -> bool:
        return self.options.penalizes or self.must_go_on

    @property
    def biases(self) -> dict[int, float]:
        banned = self._endings if self.must_go_on else ()
        return self.options.biases | dict.fromkeys(banned, -math.inf)

    def begin(self, now: float) -> None:
        self._start_time = self._first_time = self._last_time = now
        if self.limit == 0 and not self.options.prompt_logprobs:
            self._finish(self._at_limit)

    def push(
        self, token: int, now: float, logprobs: StepLogprobs | None = None, row: int = 0
    ) -> None:
        """Takes a drawn token, after its constraint has. Any log-probabilities are in that row."""
        if self.completion:
            return
        if token < 0:
            length = len(self.prompt) + len(self.token_ids)
            raise FloatingPointError(
                f"the model's logits are not finite after {length} tokens: its weights are "
                "damaged, or it needs a dtype of more range"
            )
        if not self.drawn:
            self._first_time = now
        self._last_time = now
        if not self.limit:
            return self._finish(self._at_limit)
        if self.constraint and self.constraint.error:
            raise self.constraint.error
        self._is_changing = True
        self.drawn += 1
        if self.options.logprobs is not None:
            self.logprobs.append(self._logprob(token, logprobs, row))
        if reason := self._endings.get(token):
            self._end_token = token
            self._show(reason)
        else:
            self.token_ids.append(token)
            self._spell(token, self._reason_to_end())
        self._is_changing = False

    def resume(self) -> None:
        """Goes back to `token_ids`, after the steps in flight were dropped.

        The constraint may have taken a token that is now lost. If an interrupt cut `push` short,
        the text is made again too, and what has been shown is not shown twice.
        """
        if self.completion:
            return
        if self.constraint:
            self.constraint = self.constraint.after(self.token_ids)
        if self._is_changing:
            self.drawn = len(self.token_ids)
            del self.logprobs[self.drawn :]
            self._end_token = None
            self._start_text()
            for count, token in enumerate(self.token_ids, 1):
                self._spell(token, self._reason_to_end() if count == self.drawn else None)
            self._is_changing = False

    def push_prompt_logprobs(self, logprobs: StepLogprobs | None, rows: range) -> None:
        """Takes the log-probabilities of the prompt's next tokens, which are in these rows."""
        first = len(self.prompt_logprobs) + 1
        tokens = self.prompt[first : first + len(rows)]
        self.prompt_logprobs += map(self._logprob, tokens, [logprobs] * len(rows), rows)

    def cancel(self) -> None:
        if not self.completion:
            self._is_changing = True
            self._show("cancelled")

    def fail(self, error: Exception) -> None:
        if not self.completion:
            self.error = error
            self._finish("cancelled")

    def _logprob(self, token: int, logprobs: StepLogprobs | None, row: int) -> TokenLogprob:
        assert logprobs
        likeliest: tuple[tuple[int, float], ...] = ()
        if count := self.options.logprobs:
            ids, top = (each[row, :count].tolist() for each in (logprobs.top_ids, logprobs.top))
            likeliest = tuple(zip(ids, top, strict=True))
        return token, logprobs.chosen.item(row), likeliest

    def _reason_to_end(self) -> FinishReason | None:
        if self.constraint and self.constraint.is_complete:
            return "eos"
        return self._at_limit if len(self.token_ids) == self.limit else None

    def _start_text(self) -> None:
        # An answer is a text of its own, so SentencePiece drops the space before its first word.
        before = [] if self._chat and not self._chat.expected.continues else self.prompt
        options = self.options
        self._detokenizer = Detokenizer(self._tokenizer, before, options.stops, options.min_tokens)
        self._text: list[str] = []
        self._length = 0

    def _spell(self, token: int, reason: FinishReason | None) -> None:
        self._detokenizer.push(token)
        if reason or self._follows_text:
            self._show(reason)

    def _show(self, reason: FinishReason | None) -> None:
        if piece := self._detokenizer.take(final=reason is not None):
            self._text.append(piece)
            self._length += len(piece)
            if (new := self._length - self._shown) > 0:
                # An interrupt comes only at a call or a loop, so it cannot part these two lines.
                self.pieces += [piece[-new:]]
                self._shown = self._length
        self.stop_string = self._detokenizer.stopped_at
        if reason := "stop" if self.stop_string else reason:
            self._finish(reason)

    def _finish(self, reason: FinishReason) -> None:
        seconds = self._last_time - self._first_time
        has_logprobs = self.options.logprobs is not None
        logprobs = self.logprobs[: len(self.token_ids)]
        prompt_logprobs = [logprob for _, logprob, _ in self.prompt_logprobs]
        has_end_logprob = has_logprobs and self._end_token is not None
        self.completion = Completion(
            "".join(self._text),
            self.token_ids,
            reason,
            self._first_time - self._start_time,
            (self.drawn - 1) / seconds if seconds > 0 else 0.0,
            [logprob for _, logprob, _ in logprobs] if has_logprobs else None,
            [dict(top) for *_, top in logprobs] if has_logprobs else None,
            prompt_logprobs if self.options.prompt_logprobs else None,
            self._end_token,
            self.logprobs[-1][1] if has_end_logprob else None,
        )
        self.constraint = None
