"""The model as clients see it: its name, its default options, and the limits of one request."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from infer.engine.intake import Intake
from infer.engine.options import Options
from infer.engine.transcript import Transcript
from infer.server.bodies import Body
from infer.server.errors import ApiError, bad, blaming
from models.files.json_config import Settings

MOST_CHOICES = 1024
MOST_PROMPT_TOKENS = 2**22  # Of all the choices of a request.
_DEFAULTS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
    "max_new_tokens": int,
}


def defaults_of(generation: Settings) -> dict[str, Any]:
    """From generation_config.json. Where it is silent they are OpenAI's, which sample."""
    given = {name: generation.values.get(name) is not None for name in _DEFAULTS}
    values: dict[str, Any] = {
        name: generation.get(name, kind) for name, kind in _DEFAULTS.items() if given[name]
    }
    if values.get("top_k") == -1:
        del values["top_k"]
    if not generation.get("do_sample", bool, True):
        values["temperature"] = 0.0
    try:
        Options(**values).check()
    except ValueError as error:
        raise generation.error(str(error)) from None
    return {"temperature": 1.0} | values


@dataclasses.dataclass(frozen=True)
class Served:
    name: str
    intake: Intake
    defaults: dict[str, Any]
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))

    def card(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "pallas-kernels",
            "max_model_len": self.intake.context,
        }

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"there is no model {name[:100]!r} here; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def options(self, body: Body, **others: Any) -> dict[str, Any]:
        """The request's, then the checkpoint's, then `others`."""
        values = others | self.defaults | body.sampling
        values["json_schema"] = body.answer_schema
        if body.token_limit is not None:
            values["max_new_tokens"] = body.token_limit
        try:
            (options := Options(**values)).check()
            self.intake.check_ids(options)
        except ValueError as error:  # Its message starts with the option's name.
            raise ApiError(400, str(error), str(error).split()[0]) from None
        return values

    def transcripts(
        self,
        body: Body,
        prompts: Sequence[list[int]],
        field: str,
        options: dict[str, Any],
        grammar: str,
    ) -> list[Transcript]:
        if body.n * sum(map(len, prompts)) > MOST_PROMPT_TOKENS:
            raise bad(field, f"with all n copies, it has over {MOST_PROMPT_TOKENS} tokens")
        if body.token_limit is None:  # A default limit is no reason to refuse a request.
            room = max(self.intake.cache_tokens + 1 - max(map(len, prompts)), 1)
            options = options | {"max_new_tokens": min(options["max_new_tokens"], room)}
        with blaming(field):
            call = self.intake.call(options, body.stream)
            return [each for ids in prompts for each in call.transcripts(ids, False, grammar)]
