"""An answer as the items and the events of OpenAI's Responses API."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from infer.chat.prompt import as_call
from infer.chat.scanner import Part
from infer.server.bodies import ChatBody
from infer.server.errors import ApiError
from infer.server.reply import Json, Reply, new_id
from infer.server.routes.answers import Answer

_TEXT_KINDS = {"content": "output_text", "thinking": "reasoning_text"}


class ResponseReply(Reply[Answer]):
    """A reply that is not streamed is the one in its last event, so the two cannot differ."""

    def __init__(
        self, body: ChatBody, choices: list[Answer], echoed: Json, on_end: Callable[[Json], None]
    ) -> None:
        super().__init__(body, choices)
        self._response = echoed | {"id": new_id("resp_"), "object": "response", "error": None}
        self._response |= {"created_at": int(time.time()), "status": "in_progress", "output": []}
        self._on_end = on_end
        self._numbers = itertools.count()
        self._has_begun = False
        self._done: list[Json] = []
        self._item: Json = {}  # The item that is open, as it was announced.
        self._kind = ""
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._unsent: list[Json] = []  # Log-probabilities, which can come after their text.

    def whole(self) -> Json:
        *_, last = self.events()
        return last["response"]

    def events(self) -> Iterator[Json]:
        parts, logprobs, reason = self.choices[0].progress()
        self._unsent += logprobs
        if not self._has_begun:
            self._has_begun = True
            yield self._event("created", response=self._response)
            yield self._event("in_progress", response=self._response)
        for part in parts:
            if part.kind != self._kind or part.kind == "call":
                yield from self._close("completed")
                yield from self._open(part)
            yield self._delta(part)
        if reason:
            status = "incomplete" if reason == "length" else "completed"
            yield from self._close(status)
            details = {"reason": "max_output_tokens"} if reason == "length" else None
            ending = {"status": status, "incomplete_details": details, "usage": self._usage()}
            self._on_end(response := self._response | ending | {"output": self._done})
            yield self._event(status, response=response)

    def failure(self, error: ApiError) -> Json:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._response | failed)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about_the_item(self, kind: str, **fields: Any) -> Json:
        place: Json = {} if self._kind == "call" else {"content_index": 0}
        place |= {"item_id": self._item["id"], "output_index": len(self._done)}
        return self._event(kind, **place, **fields)

    def _open(self, part: Part) -> Iterator[Json]:
        if part.kind == "call":
            item = {"type": "function_call", "id": new_id("fc_"), "call_id": as_call(part)["id"]}
            self._item = item | {"name": part.name, "arguments": ""}
        elif part.kind == "thinking":
            self._item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        else:
            self._item = {
                "type": "message",
                "id": new_id("msg_"),
                "role": "assistant",
                "content": [],
            }
        self._item["status"] = "in_progress"
        self._kind = part.kind
        self._pieces = []
        self._logprobs = []
        yield self._event("output_item.added", output_index=len(self._done), item=self._item)
        if part.kind != "call":
            yield self._about_the_item("content_part.added", part=self._text_part())

    def _delta(self, part: Part) -> Json:
        self._pieces.append(part.text)
        if part.kind == "call":
            return self._about_the_item("function_call_arguments.delta", delta=part.text)
        event = self._about_the_item(f"{_TEXT_KINDS[part.kind]}.delta", delta=part.text)
        if part.kind == "content":
            event["logprobs"] = self._take_logprobs()
        return event

    def _close(self, status: str) -> Iterator[Json]:
        if not self._kind:
            return
        if self._kind == "call":
            [arguments] = self._pieces
            item = self._item | {"arguments": arguments, "status": "completed"}
            name = item["name"]
            yield self._about_the_item(
                "function_call_arguments.done", name=name, arguments=arguments
            )
        else:
            if self._kind == "content":
                self._take_logprobs()
            part = self._text_part()
            item = self._item | {"content": [part], "status": status}
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._about_the_item(f"{part['type']}.done", **fields)
            yield self._about_the_item("content_part.done", part=part)
        yield self._event("output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._kind = ""

    def _take_logprobs(self) -> list[Json]:
        taken = self._unsent
        self._unsent = []
        self._logprobs += taken
        return taken

    def _text_part(self) -> Json:
        part: Json = {"type": _TEXT_KINDS[self._kind], "text": "".join(self._pieces)}
        if self._kind == "content":
            part |= {"annotations": [], "logprobs": list(self._logprobs)}
        return part

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self.choices[0].thinking_tokens()},
            "total_tokens": self.prompt_tokens + self.new_tokens,
        }
