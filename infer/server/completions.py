"""`/v1/completions`: continues texts or token ids, and scores them."""

import codecs
from collections.abc import Iterator

from infer.engine.intake import as_batch
from infer.engine.transcript import Score, Transcript
from infer.server.bodies import CompletionBody
from infer.server.errors import bad, blaming
from infer.server.reply import Choice, Json, Reply, finite
from infer.server.served import MOST_CHOICES, Served
from infer.text.tokenizer import Tokenizer

MOST_ECHOED_LOGPROBS = 2**20
_DEFAULT_LIMIT = 16  # OpenAI's.


def prepare(served: Served, content: bytes) -> Reply:
    body, intake = CompletionBody.parse(content), served.intake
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
            intake.grammars.check(grammar := intake.grammars.of_schema(body.answer_schema))
    with blaming("prompt"):
        prompts = [intake.encode(prompt, None, False) for prompt in given]
    echoed = scored * body.n * sum(map(len, prompts)) * (1 + (body.logprobs or 0))
    if echoed > MOST_ECHOED_LOGPROBS:
        raise bad("logprobs", f"echo would give {echoed}; the limit is {MOST_ECHOED_LOGPROBS}")
    transcripts = served.transcripts(body, prompts, "prompt", options, grammar)
    texts = [
        (each if isinstance(each, str) else intake.tokenizer.decode(each)) if body.echo else ""
        for each in given
    ]
    choices = [
        _Choice(i, transcript, intake.tokenizer, texts[i // body.n])
        for i, transcript in enumerate(transcripts)
    ]
    return Reply(body, served.name, choices, "cmpl", "text_completion")


class _Choice(Choice):
    def __init__(self, index: int, transcript: Transcript, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(index, transcript, tokenizer)
        self._echo, self._echoes_scores = echo, transcript.options.prompt_logprobs
        self._decoder, self._offset = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def whole(self) -> Json:
        return next(self.chunks())

    def chunks(self) -> Iterator[Json]:
        text, scores, reason = self.read()
        if text or scores or reason:
            text, self._echo = self._echo + text, ""
            logprobs = None if self.transcript.options.logprobs is None else self._logprobs(scores)
            yield {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, scores: list[Score]) -> Json:
        """They include a closing EOS: evaluation harnesses drop the last entry, whatever it is."""
        first = self.transcript.prompt[: self._echoes_scores]  # Nothing predicts it.
        if first:
            scores, self._echoes_scores = self.transcript.prompt_scores + scores, False
        tokens, unknown = first + [score.token for score in scores], [None] * len(first)
        return {
            "tokens": list(map(self.name, tokens)),
            "token_logprobs": [*unknown, *(finite(score.logprob) for score in scores)],
            "top_logprobs": [*unknown, *map(self._top, scores)],
            "text_offset": list(map(self._place, tokens)),
        }

    def _top(self, score: Score) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (score.top | {score.token: score.logprob}).items():
            top.setdefault(self.name(token), finite(logprob))
        return top

    def _place(self, token: int) -> int:
        start = self._offset
        if token not in self.tokenizer.hidden_tokens:
            self._offset += len(self._decoder.decode(self.spelling(token)))
        return start
