"""`/v1/chat/completions`: answers messages, with thinking and tool calls apart from the text."""

from collections.abc import Iterator
from typing import Any

from infer.chat.messages import THINKING
from infer.chat.prompt import as_call, as_message
from infer.server.bodies import ChatBody
from infer.server.reply import Json
from infer.server.routes.answers import Answer, Progress, answers
from infer.server.routes.choices import ChoicesReply
from infer.server.served import Served


def prepare(served: Served, body: ChatBody) -> ChoicesReply:
    return _Reply(body, answers(served, body), served.name)


class _Reply(ChoicesReply[Answer]):
    def __init__(self, body: ChatBody, choices: list[Answer], model: str) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, choices, model, "chatcmpl-", kind)
        self._has_logprobs = body.logprobs
        self._begun: set[int] = set()

    def whole_choice(self, choice: Answer) -> Json:
        progress = choice.progress()
        message = as_message(progress.parts) | {"refusal": None}
        if choice.calls and not message["content"]:
            message["content"] = None
        return _choice(choice, "message", message, self._logprobs(progress), progress.finish_reason)

    def chunks(self, choice: Answer) -> Iterator[Json]:
        calls = choice.calls
        progress = choice.progress()
        if choice.index not in self._begun and (choice.state.drawn or progress.finish_reason):
            self._begun.add(choice.index)
            yield _choice(choice, "delta", {"role": "assistant", "content": ""})
        delta: Json = {}
        for part in progress.parts:
            if part.kind == "call":
                delta.setdefault("tool_calls", []).append({"index": calls, **as_call(part)})
                calls += 1
            else:
                key = THINKING if part.kind == "thinking" else "content"
                delta[key] = delta.get(key, "") + part.text
        if delta or progress.logprobs:
            yield _choice(choice, "delta", delta, self._logprobs(progress))
        if progress.finish_reason:
            yield _choice(choice, "delta", {}, None, progress.finish_reason)

    def _logprobs(self, progress: Progress) -> Json | None:
        return {"content": progress.logprobs, "refusal": None} if self._has_logprobs else None


def _choice(
    choice: Answer, key: str, value: Json, logprobs: Any = None, reason: Any = None
) -> Json:
    return {"index": choice.index, key: value, "logprobs": logprobs, "finish_reason": reason}
