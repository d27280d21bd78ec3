"""Turns a chat request into answers, which all the chat routes read as thinking, text and calls."""

import codecs
import collections
import itertools
import json
from typing import Any, NamedTuple

from infer.chat import template
from infer.chat.messages import ROLES, normalized
from infer.chat.prompt import ChatPrompt
from infer.chat.repairs import with_instructions
from infer.chat.scanner import Part
from infer.chat.tools import Function, Toolbox
from infer.engine.options import ChatOptions
from infer.engine.request_state import RequestState, TokenLogprob
from infer.server.bodies import AllowedTools, ChatBody, Tool
from infer.server.errors import bad, blaming
from infer.server.reply import Choice, Json, finite, name_of
from infer.server.served import Served

# Without this, a model that may also call tools does not know that it can answer at all.
_ANSWER_IN_JSON = "When you need no further tool, answer with only JSON that fits this schema: {}"


class Progress(NamedTuple):
    """What an answer has gained since it was last read."""

    parts: list[Part]
    logprobs: list[Json]  # Those of the content's tokens.
    finish_reason: str | None  # "stop", "tool_calls" or "length".


def answers(served: Served, body: ChatBody) -> list["Answer"]:
    """Checks and tokenizes a request, and returns its `n` answers, which are not yet submitted."""
    engine = served.engine
    if body.top_logprobs and not body.logprobs:
        raise bad("top_logprobs", "it needs logprobs to be true")
    logprobs = body.top_logprobs or 0 if body.logprobs else None
    options = served.options(body, max_new_tokens=engine.context, logprobs=logprobs)
    tools = toolbox_of(body)
    content = body.content_rule()
    messages, chat_options = chat_of(body, tools)
    with blaming("messages"):
        prompt = engine.encode_chat(messages, **chat_options)
    if tools.functions and not prompt.format.reads_calls:
        raise bad("tools", "this model's chat template calls them in a way that is not supported")
    prompt = prompt.expecting(tools=tools, content=content)
    with blaming("tools" if tools.functions else body.content_field):
        if prompt.grammar:
            engine.check_grammar(prompt.grammar, for_chats=True)
    states = served.states(body, [prompt], "messages", options)
    return [Answer(i, state, prompt) for i, state in enumerate(states)]


def chat_of(body: ChatBody, tools: Toolbox) -> tuple[list[Json], ChatOptions]:
    """Returns the messages and the options that decide a request's prompt."""
    messages = [each.model_dump() for each in body.messages]
    options = ChatOptions(
        template_arguments=_template_arguments(body),
        continue_final_message=body.continue_final_message,
    )
    if tools.functions:
        options["tools"] = [tool.model_dump() for tool in body.tools]
        if body.answer_schema is not None and not tools.is_required:
            schema = json.dumps(body.answer_schema, ensure_ascii=False)
            count = int(ROLES[messages[0]["role"]] == "system")
            with blaming("messages"):
                system = normalized(messages[:count]) if count else []
            messages[:count] = with_instructions(system, _ANSWER_IN_JSON.format(schema))
    return messages, options


def _template_arguments(body: ChatBody) -> Any:
    values: dict[str, Any] = {} if body.add_generation_prompt else {"add_generation_prompt": False}
    if (effort := body.reasoning_effort) is not None:
        values |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if "chat_template" in body.chat_template_kwargs:
        raise bad("chat_template_kwargs", "a request cannot supply a template")
    with blaming("chat_template_kwargs"):
        return template.checked(values | body.chat_template_kwargs)


def toolbox_of(body: ChatBody) -> Toolbox:
    known = {tool.function.name: Function.of(tool.model_dump()) for tool in body.tools}
    if len(known) < len(body.tools):
        raise bad("tools", "two functions have the same name")
    match choice := body.tool_choice:
        case Tool():
            mode = "required"
            tools = [choice]
        case AllowedTools(allowed_tools=allowed):
            mode = allowed.mode
            tools = allowed.tools
        case _:
            mode = choice
            tools = body.tools
    names = [tool.function.name for tool in tools]
    if unknown := [name for name in names if name not in known]:
        raise bad("tool_choice", f"tools has no function {unknown[0]!r}")
    if mode == "required" and not names:
        raise bad("tool_choice", "a call is required, but there are no tools")
    if mode == "none" or not names:
        return Toolbox()
    is_single = isinstance(choice, Tool) or not body.parallel_tool_calls
    functions = tuple(known[name] for name in names)
    return Toolbox(functions, mode == "required", is_single, len(functions) < len(known))


class Answer(Choice):
    def __init__(self, index: int, state: RequestState, prompt: ChatPrompt) -> None:
        super().__init__(index, state, prompt.tokenizer)
        self.calls = 0
        self._is_single = prompt.expected.tools.is_single
        self._parser = prompt.parser()
        self._thought_until = 0  # Where in the answer its thinking ends.
        self._spans = _ContentTokens(self) if state.options.logprobs is not None else None

    def progress(self) -> Progress:
        text, entries, reason = self.read()
        parts = []
        for part in self._parser.feed(text, final=reason is not None):
            if part.kind == "thinking":
                self._thought_until = part.start + len(part.text)
            if not (part.kind == "call" and self._is_single and self.calls):
                self.calls += part.kind == "call"
                parts.append(part)
        spans = self._spans
        logprobs = spans.settled(text, entries, parts, self._parser.taken) if spans else []
        return Progress(
            parts, logprobs, "tool_calls" if self.calls and reason == "stop" else reason
        )

    def thinking_tokens(self) -> int:
        """Returns how many of a finished answer's tokens come before the end of its thinking."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        length = 0
        for count, token in enumerate(self.state.token_ids):
            if length >= self._thought_until:
                return count
            length += len(decoder.decode(self.shown(token)))
        return len(self.state.token_ids)

    def described(self, entry: TokenLogprob, spelling: bytes) -> Json:
        def described(spelling: bytes, logprob: float) -> Json:
            return {"token": name_of(spelling), "logprob": finite(logprob), "bytes": list(spelling)}

        _, own, likeliest = entry
        top = [described(self.spelling(token), logprob) for token, logprob in likeliest]
        return described(spelling, own) | {"top_logprobs": top}


class _ContentTokens:
    """Picks the tokens that spell an answer's content, and trims those that reach beyond it."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._first = ""  # The answer's first character.
        self._unsettled = collections.deque[TokenLogprob]()
        self._spans = collections.deque[range]()  # The characters that are content.
        self._place = 0

    def settled(
        self, text: str, entries: list[TokenLogprob], parts: list[Part], taken: float
    ) -> list[Json]:
        answer = self._answer
        self._first = self._first or text[:1]
        self._unsettled += [each for each in entries if not answer.state.ends_at(each[0])]
        content = (part for part in parts if part.kind == "content")
        self._spans += [range(part.start, part.start + len(part.text)) for part in content]
        results = []
        while self._unsettled and self._first:
            spelling = answer.shown(self._unsettled[0][0])
            if not self._place and self._first != " ":  # The decoder has dropped this space.
                spelling = spelling.removeprefix(b" ")
            before = self._decoder.getstate()
            piece = self._decoder.decode(spelling)
            places = range(self._place, self._place + max(len(piece), 1))
            if places.stop > taken:
                self._decoder.setstate(before)
                break
            entry = self._unsettled.popleft()
            self._place += len(piece)
            while self._spans and self._spans[0].stop <= places.start:
                self._spans.popleft()
            near = list(itertools.islice(self._spans, len(places)))
            kept = [i - places.start for i in places if any(i in span for span in near)]
            if 0 < len(kept) < len(piece):
                spelling = "".join(piece[i] for i in kept).encode() + self._decoder.getstate()[0]
            if kept and spelling:
                results.append(answer.described(entry, spelling))
        return results
