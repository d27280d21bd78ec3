"""`/v1/completions`: continues texts or token ids, and scores them."""

import codecs
from collections.abc import Iterator

from infer.engine.intake import as_batch
from infer.engine.request_state import RequestState, TokenLogprob
from infer.server.bodies import CompletionBody
from infer.server.errors import bad, blaming
from infer.server.reply import Choice, Json, Reply, finite, name_of
from infer.server.routes.choices import ChoicesReply
from infer.server.served import MOST_CHOICES, Served
from infer.text.tokenizer import Tokenizer

MOST_ECHOED_LOGPROBS = 2**20
_DEFAULT_LIMIT = 16  # OpenAI's.


def prepare(served: Served, body: CompletionBody) -> Reply:
    engine = served.engine
    if body.best_of not in (None, 1, body.n):
        raise bad("best_of", "this server does not rank choices, so it must equal n")
    if not isinstance(body.prompt, str | list) or body.prompt == []:
        raise bad("prompt", "it must be a string, token ids, or a list of either")
    if len(given := as_batch(body.prompt)) * body.n > MOST_CHOICES:
        raise bad("prompt", f"with all n copies, a request has at most {MOST_CHOICES} prompts")
    scored = body.echo and body.logprobs is not None
    options = served.options(
        body, max_new_tokens=_DEFAULT_LIMIT, logprobs=body.logprobs, prompt_logprobs=scored
    )
    if grammar := body.content_rule():
        with blaming(body.content_field):
            engine.check_grammar(grammar := f"start: {grammar}")
    with blaming("prompt"):
        prompts = [engine.encode(prompt) for prompt in given]
    echoed = scored * body.n * sum(map(len, prompts)) * (1 + (body.logprobs or 0))
    if echoed > MOST_ECHOED_LOGPROBS:
        raise bad("logprobs", f"echo would give {echoed}; the limit is {MOST_ECHOED_LOGPROBS}")
    states = served.states(body, prompts, "prompt", options, grammar)
    texts = [
        (each if isinstance(each, str) else engine.tokenizer.decode(each)) if body.echo else ""
        for each in given
    ]
    choices = [
        _Choice(i, state, engine.tokenizer, texts[i // body.n]) for i, state in enumerate(states)
    ]
    return _Reply(body, choices, served.name, "cmpl-", "text_completion")


class _Reply(ChoicesReply["_Choice"]):
    def whole_choice(self, choice: "_Choice") -> Json:
        return next(choice.chunks())

    def chunks(self, choice: "_Choice") -> Iterator[Json]:
        return choice.chunks()


class _Choice(Choice):
    def __init__(self, index: int, state: RequestState, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(index, state, tokenizer)
        self._echo = echo
        self._echoes_logprobs = state.options.prompt_logprobs
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def chunks(self) -> Iterator[Json]:
        text, entries, reason = self.read()
        if text or entries or reason:
            logprobs = None if self.state.options.logprobs is None else self._logprobs(entries)
            text = self._echo + text
            self._echo = ""
            yield {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        """Lists the entries with any closing EOS, since evaluation harnesses drop the last one."""
        first = self.state.prompt[: self._echoes_logprobs]  # Nothing predicts it.
        offsets = list(self._echoed_offsets()) if first else []
        self._offset = max(self._offset, len(self._echo))
        for token, *_ in entries:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self.shown(token)))
        if first:
            entries = self.state.prompt_logprobs + entries
            self._echoes_logprobs = False
        tokens = first + [token for token, *_ in entries]
        unknown = [None] * len(first)
        return {
            "tokens": [name_of(self.spelling(token)) for token in tokens],
            "token_logprobs": [*unknown, *(finite(logprob) for _, logprob, _ in entries)],
            "top_logprobs": [*unknown, *map(self._top, entries)],
            "text_offset": offsets,
        }

    def _echoed_offsets(self) -> Iterator[int]:
        """Yields where the prompt's tokens start. Its text may lack a BOS or a word's space."""
        offset = 0
        for token in self.state.prompt:
            yield offset
            piece = self._decoder.decode(self.spelling(token))
            if not self._echo.startswith(piece, offset):
                piece = piece.removeprefix(" ") * (token not in self.tokenizer.hidden_tokens)
            offset = min(offset + len(piece), len(self._echo))

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in *entry[2], entry[:2]:
            top.setdefault(name_of(self.spelling(token)), finite(logprob))
        return top
