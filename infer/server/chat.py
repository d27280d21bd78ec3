"""`/v1/chat/completions`: answers messages, with thinking and tool calls apart from the text."""

import uuid
from collections.abc import Iterator
from typing import Any

from infer.engine.transcript import Score, Transcript
from infer.server.bodies import ChatBody
from infer.server.errors import bad, blaming
from infer.server.markup import HARMONY, THINK, Parser, Thinking, is_harmony
from infer.server.reply import Choice, Json, Reply, finite
from infer.server.served import Served
from infer.server.tools import Toolbox, grammar
from infer.text import chat_template
from infer.text.tokenizer import Tokenizer


def prepare(served: Served, content: bytes) -> Reply:
    body, intake, tokenizer = ChatBody.parse(content), served.intake, served.intake.tokenizer
    served.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise bad("top_logprobs", "it needs logprobs to be true")
    logprobs = body.top_logprobs or 0 if body.logprobs else None
    options = served.options(body, max_new_tokens=intake.context, logprobs=logprobs)
    tools = Toolbox.of(body, tokenizer)
    template = {"template_arguments": _template_arguments(body), "tools": None}
    if tools.style:  # The template prints them, so they keep just the keys that they came with.
        template["tools"] = [tool.model_dump(exclude_unset=True) for tool in body.tools]
    with blaming("messages"):
        prompt = intake.encode(list(map(_message, body.messages)), template, False)

    thinking = _thinking(prompt, tokenizer)
    if rules := grammar(body, tools, thinking, tokenizer):
        with blaming("tools" if tools.style else "response_format"):
            intake.grammars.check(rules)
    choices = [
        _Choice(i, transcript, tokenizer, tools, thinking)
        for i, transcript in enumerate(
            served.transcripts(body, [prompt], "messages", options, rules)
        )
    ]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return Reply(body, served.name, choices, "chatcmpl", kind)


def _message(message: Any) -> Json:
    """Templates know OpenAI's `developer` by its older name."""
    return message.model_dump() | ({"role": "system"} if message.role == "developer" else {})


def _template_arguments(body: ChatBody) -> Any:
    effort, values = body.reasoning_effort, {}
    if effort is not None:
        values = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if "chat_template" in body.chat_template_kwargs:
        raise bad("chat_template_kwargs", "a request cannot supply a template")
    with blaming("chat_template_kwargs"):
        return chat_template.checked(values | body.chat_template_kwargs)


def _thinking(prompt: list[int], tokenizer: Tokenizer) -> Thinking | None:
    """A template may leave thinking to the model, open it, or close it to turn it off."""
    ending = tokenizer.backend.decode(prompt[-16:], skip_special_tokens=False).rstrip()
    if is_harmony(tokenizer.template):
        return HARMONY
    if ending.endswith((THINK.opening, THINK.closing)):
        return THINK._replace(opening="") if ending.endswith(THINK.opening) else None
    has_token = tokenizer.backend.token_to_id(THINK.opening) is not None
    return THINK if has_token or THINK.closing in (tokenizer.template or "") else None


class _Choice(Choice):
    def __init__(
        self,
        index: int,
        transcript: Transcript,
        tokenizer: Tokenizer,
        tools: Toolbox,
        thinking: Thinking | None,
    ) -> None:
        super().__init__(index, transcript, tokenizer)
        self._parser = Parser(thinking, tools.style, [each.name for each in tools.functions])
        self._is_single, self._calls, self._has_begun = tools.is_single, 0, False

    def whole(self) -> Json:
        delta, logprobs, reason = self._news()
        for call in delta.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None}
        return self._choice("message", message | delta, logprobs, reason)

    def chunks(self) -> Iterator[Json]:
        delta, logprobs, reason = self._news()
        if not self._has_begun and (self.transcript.drawn or reason):
            self._has_begun = True
            yield self._choice("delta", {"role": "assistant", "content": ""})
        if delta or (logprobs and logprobs["content"]):
            yield self._choice("delta", delta, logprobs)
        if reason:
            yield self._choice("delta", {}, None, reason)

    def _choice(self, key: str, value: Json, logprobs: Any = None, reason: Any = None) -> Json:
        return {"index": self.index, key: value, "logprobs": logprobs, "finish_reason": reason}

    def _news(self) -> tuple[Json, Json | None, str | None]:
        text, scores, reason = self.read()
        delta: Json = {}
        for kind, piece, name in self._parser.feed(text, final=reason is not None):
            if kind != "call":
                delta[kind] = delta.get(kind, "") + piece
            elif not (self._is_single and self._calls):
                call = {"index": self._calls, "id": f"call_{uuid.uuid4().hex[:24]}"}
                call |= {"type": "function", "function": {"name": name, "arguments": piece}}
                delta.setdefault("tool_calls", []).append(call)
                self._calls += 1
        logprobs = None
        if self.transcript.options.logprobs is not None:
            entries = [
                self._entry(each) for each in scores if not self.transcript.ends_at(each.token)
            ]
            logprobs = {"content": entries, "refusal": None}
        return delta, logprobs, "tool_calls" if self._calls and reason == "stop" else reason

    def _entry(self, score: Score) -> Json:
        def described(token: int, logprob: float) -> Json:
            spelling = list(self.spelling(token))
            return {"token": self.name(token), "logprob": finite(logprob), "bytes": spelling}

        top = [described(*each) for each in score.top.items()]
        return described(score.token, score.logprob) | {"top_logprobs": top}
