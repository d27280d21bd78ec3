"""The envelope that OpenAI's two routes with `choices` share."""

import abc
import time
from collections.abc import Iterator, Sequence

from infer.server.bodies import Body
from infer.server.errors import ApiError
from infer.server.reply import Choice, Json, Reply, dumps, new_id


class ChoicesReply[C: Choice](Reply[C]):
    last_line = "data: [DONE]\n\n"

    def __init__(
        self, body: Body, choices: Sequence[C], model: str, id_prefix: str, kind: str
    ) -> None:
        super().__init__(body, choices)
        created = int(time.time())
        self._envelope = {
            "id": new_id(id_prefix),
            "object": kind,
            "created": created,
            "model": model,
        }

    @abc.abstractmethod
    def whole_choice(self, choice: C) -> Json: ...

    @abc.abstractmethod
    def chunks(self, choice: C) -> Iterator[Json]:
        """Yields the choice in each event that is due."""

    def whole(self) -> Json:
        choices = list(map(self.whole_choice, self.choices))
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def events(self) -> Iterator[Json]:
        """Yields the events that are due. As with OpenAI, each has one choice."""
        counts = self.body.stream_options.include_usage
        envelope = self._envelope | {"usage": None} if counts else self._envelope
        for choice in self.choices:
            if not choice.is_finished:
                yield from (envelope | {"choices": [chunk]} for chunk in self.chunks(choice))
        if counts and self.is_finished:
            yield envelope | {"choices": [], "usage": self._usage()}

    def failure(self, error: ApiError) -> Json:
        return error.body

    def line(self, event: Json) -> str:
        return f"data: {dumps(event)}\n\n"

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": self.prompt_tokens + self.new_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
