"""`/v1/completions`: continues texts or token ids, and scores them."""

import codecs
from collections.abc import Iterator

from infer.engine.grammar import schema_grammar
from infer.engine.intake import as_batch
from infer.engine.request_state import RequestState, TokenLogprob
from infer.server.bodies import CompletionBody
from infer.server.errors import bad, blaming
from infer.server.reply import Choice, Json, Reply, finite
from infer.server.served import MOST_CHOICES, Served
from infer.text.tokenizer import Tokenizer

MOST_ECHOED_LOGPROBS = 2**20
_DEFAULT_LIMIT = 16  # OpenAI's.


def prepare(served: Served, body: CompletionBody) -> Reply:
    engine = served.engine
    served.check_name(body.model)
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
    grammar = ""
    if body.answer_schema is not None:
        with blaming("response_format"):
            grammar = schema_grammar(body.answer_schema)
            engine.check_grammar(grammar)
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
    return Reply(body, served.name, choices, "cmpl", "text_completion")


class _Choice(Choice):
    def __init__(self, index: int, state: RequestState, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(index, state, tokenizer)
        self._echo = echo
        self._echoes_logprobs = state.options.prompt_logprobs
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def whole(self) -> Json:
        return next(self.chunks())

    def chunks(self) -> Iterator[Json]:
        text, entries, reason = self.read()
        if text or entries or reason:
            text = self._echo + text
            self._echo = ""
            logprobs = None if self.state.options.logprobs is None else self._logprobs(entries)
            yield {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        """Lists the entries with any closing EOS, since evaluation harnesses drop the last one."""
        first = self.state.prompt[: self._echoes_logprobs]  # Nothing predicts it.
        if first:
            entries = self.state.prompt_logprobs + entries
            self._echoes_logprobs = False
        tokens = first + [entry.token for entry in entries]
        unknown = [None] * len(first)
        return {
            "tokens": list(map(self.name, tokens)),
            "token_logprobs": [*unknown, *(finite(entry.logprob) for entry in entries)],
            "top_logprobs": [*unknown, *map(self._top, entries)],
            "text_offset": list(map(self._place, tokens)),
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            top.setdefault(self.name(token), finite(logprob))
        return top

    def _place(self, token: int) -> int:
        start = self._offset
        if token not in self.tokenizer.hidden_tokens:
            self._offset += len(self._decoder.decode(self.spelling(token)))
        return start
