"""`/v1/chat/completions`: answers messages, with thinking and tool calls apart from the text."""

import uuid
from collections.abc import Iterator
from typing import Any

from infer.engine.request_state import RequestState, TokenLogprob
from infer.server.bodies import ChatBody
from infer.server.errors import bad, blaming
from infer.server.markup import HARMONY, THINK, Parser, Thinking, is_harmony
from infer.server.reply import Choice, Json, Reply, finite
from infer.server.served import Served
from infer.server.tools import Toolbox, grammar
from infer.text import chat_template
from infer.text.tokenizer import Tokenizer


def prepare(served: Served, body: ChatBody) -> Reply:
    engine = served.engine
    tokenizer = engine.tokenizer
    served.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise bad("top_logprobs", "it needs logprobs to be true")
    logprobs = body.top_logprobs or 0 if body.logprobs else None
    options = served.options(body, max_new_tokens=engine.context, logprobs=logprobs)
    tools = Toolbox.of(body, tokenizer)
    arguments = _template_arguments(body)
    shown_tools = None
    if tools.style:  # The template prints them, so they keep just the keys that they came with.
        shown_tools = [tool.model_dump(exclude_unset=True) for tool in body.tools]
    with blaming("messages"):
        prompt = engine.encode_chat(list(map(_message, body.messages)), shown_tools, arguments)

    thinking = _thinking(prompt, tokenizer)
    if rules := grammar(body, tools, thinking, tokenizer):
        with blaming("tools" if tools.style else "response_format"):
            engine.check_grammar(rules)
    states = served.states(body, [prompt], "messages", options, rules)
    choices = [_Choice(i, state, tokenizer, tools, thinking) for i, state in enumerate(states)]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return Reply(body, served.name, choices, "chatcmpl", kind)


def _message(message: Any) -> Json:
    """Returns a message for the template, which knows OpenAI's `developer` as `system`."""
    return message.model_dump() | ({"role": "system"} if message.role == "developer" else {})


def _template_arguments(body: ChatBody) -> Any:
    values = {}
    if (effort := body.reasoning_effort) is not None:
        values = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if "chat_template" in body.chat_template_kwargs:
        raise bad("chat_template_kwargs", "a request cannot supply a template")
    with blaming("chat_template_kwargs"):
        return chat_template.checked(values | body.chat_template_kwargs)


def _thinking(prompt: list[int], tokenizer: Tokenizer) -> Thinking | None:
    """Returns the tags of the answer's thinking, or None if it can have none.

    A template may leave thinking to the model, open it, or close it to turn it off.
    """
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
        state: RequestState,
        tokenizer: Tokenizer,
        tools: Toolbox,
        thinking: Thinking | None,
    ) -> None:
        super().__init__(index, state, tokenizer)
        self._parser = Parser(thinking, tools.style, [each.name for each in tools.functions])
        self._is_single = tools.is_single
        self._calls = 0
        self._has_begun = False

    def whole(self) -> Json:
        delta, logprobs, reason = self._update()
        for call in delta.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None}
        return self._choice("message", message | delta, logprobs, reason)

    def chunks(self) -> Iterator[Json]:
        delta, logprobs, reason = self._update()
        if not self._has_begun and (self.state.drawn or reason):
            self._has_begun = True
            yield self._choice("delta", {"role": "assistant", "content": ""})
        if delta or (logprobs and logprobs["content"]):
            yield self._choice("delta", delta, logprobs)
        if reason:
            yield self._choice("delta", {}, None, reason)

    def _choice(self, key: str, value: Json, logprobs: Any = None, reason: Any = None) -> Json:
        return {"index": self.index, key: value, "logprobs": logprobs, "finish_reason": reason}

    def _update(self) -> tuple[Json, Json | None, str | None]:
        text, entries, reason = self.read()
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
        if self.state.options.logprobs is not None:
            content = [self._entry(each) for each in entries if not self.state.ends_at(each.token)]
            logprobs = {"content": content, "refusal": None}
        return delta, logprobs, "tool_calls" if self._calls and reason == "stop" else reason

    def _entry(self, entry: TokenLogprob) -> Json:
        def described(token: int, logprob: float) -> Json:
            spelling = list(self.spelling(token))
            return {"token": self.name(token), "logprob": finite(logprob), "bytes": spelling}

        top = [described(*each) for each in entry.top.items()]
        return described(entry.token, entry.logprob) | {"top_logprobs": top}
