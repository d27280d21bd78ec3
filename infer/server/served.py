"""The model that generates, as clients see it: its default options, and a request's limits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from infer.chat.prompt import ChatPrompt
from infer.engine.api import Engine
from infer.engine.options import Options
from infer.engine.request_state import RequestState
from infer.server.bodies import Body
from infer.server.errors import ApiError, bad, blaming
from infer.server.history import History
from models.files.json_config import Settings

MOST_CHOICES = 1024
MOST_PROMPT_TOKENS = 2**22  # It bounds the sum over all choices of a request.
_LENGTHS = "min_tokens", "max_new_tokens"
_DEFAULTS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
    "max_new_tokens": int,
}


def defaults_of(generation: Settings) -> dict[str, Any]:
    """Reads the default options. Where the file is silent they are OpenAI's, which sample."""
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
    engine: Engine
    defaults: dict[str, Any]
    warms_pictures: bool = False  # Whether start-up compiles the programs for pictures too.
    history: History = dataclasses.field(default_factory=History)

    def options(self, body: Body, **others: Any) -> dict[str, Any]:
        """Returns checked options: the request's, else the checkpoint's, else `others`."""
        values = others | self.defaults | body.sampling
        if body.token_limit is not None:
            values["max_new_tokens"] = body.token_limit
        try:
            self.engine.check_options(**values)
        except ValueError as error:  # Its message starts with the option's name.
            raise ApiError(400, str(error), str(error).split()[0]) from None
        return values

    def states(
        self,
        body: Body,
        prompts: Sequence[list[int] | ChatPrompt],
        field: str,
        options: dict[str, Any],
        grammar: str = "",
    ) -> list[RequestState]:
        lengths = [len(each.ids if isinstance(each, ChatPrompt) else each) for each in prompts]
        if body.n * sum(lengths) > MOST_PROMPT_TOKENS:
            raise bad(field, f"with all n copies, it has over {MOST_PROMPT_TOKENS} tokens")
        if not body.chose_its_limit:  # A default limit is no reason to refuse a request.
            room = max(self.engine.longest_sequence - max(lengths), 1)
            options = options | {key: min(options[key], room) for key in _LENGTHS}
        with blaming(field):
            prepared = self.engine.prepare(prompts, stream=body.stream, grammar=grammar, **options)
            return [state for states in prepared for state in states]
