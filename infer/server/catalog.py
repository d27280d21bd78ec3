"""The models of one server: at most one that generates, and any number of encoders."""

import contextlib
import dataclasses
import time
from typing import Any

from infer.encoder.api import Encoder
from infer.server.batcher import Batcher, JaxSettings
from infer.server.errors import ApiError, bad
from infer.server.served import Served


class ServedEncoder:
    def __init__(
        self, name: str, encoder: Encoder, settings: JaxSettings = contextlib.nullcontext
    ) -> None:
        self.name = name
        self.encoder = encoder
        self.batcher = Batcher(encoder.runner, settings)


@dataclasses.dataclass(frozen=True)
class Catalog:
    generator: Served | None
    encoders: tuple[ServedEncoder, ...] = ()
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))

    def cards(self) -> dict[str, dict[str, Any]]:
        """Returns what `/v1/models` says of each model, by its name."""
        limits = {self.generator.name: self.generator.engine.context} if self.generator else {}
        limits |= {each.name: each.encoder.max_tokens for each in self.encoders}
        common = {"object": "model", "created": self.created, "owned_by": "pallas-kernels"}
        return {name: {"id": name, **common, "max_model_len": n} for name, n in limits.items()}

    def card(self, name: str) -> dict[str, Any]:
        if name not in (cards := self.cards()):
            known = ", ".join(map(repr, cards))
            message = f"there is no model {name[:100]!r} here; this server has {known}"
            raise ApiError(404, message, "model", "model_not_found")
        return cards[name]

    def for_generating(self, name: str | None) -> Served:
        return self._chosen([self.generator] if self.generator else [], name, "generate text")

    def for_embedding(self, name: str | None) -> ServedEncoder:
        able = [each for each in self.encoders if not each.encoder.reranks]
        return self._chosen(able, name, "give embeddings")

    def for_reranking(self, name: str | None) -> ServedEncoder:
        able = [each for each in self.encoders if each.encoder.reranks and each.encoder.width == 1]
        return self._chosen(able, name, "give one score for a query and a document")

    def _chosen[M: (Served, ServedEncoder)](self, able: list[M], name: str | None, work: str) -> M:
        """Returns the model of this name or, with no name, the first that can do the work."""
        if chosen := next((each for each in able if each.name == name or not name), None):
            return chosen
        if name:
            self.card(name)
        if able:
            raise bad("model", f"{name!r} does not {work}; {able[0].name!r} does")
        raise bad("model", f"this server has no model that can {work}")
