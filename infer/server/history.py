"""The conversations that `previous_response_id` can continue. They are never written to disk."""

import collections
import json
import threading
from typing import Any

from infer.server.errors import ApiError

_MOST_BYTES = 2**27
_MOST_RESPONSES = 2**14
_LARGEST = 2**23  # The bytes of one conversation.


class History:
    """Each response's items, with all before it. The least recently used are dropped."""

    def __init__(self) -> None:
        self._stored = collections.OrderedDict[str, str]()
        self._bytes = 0
        self._lock = threading.Lock()

    def of(self, response: str) -> list[dict[str, Any]]:
        with self._lock:
            if (text := self._stored.get(response)) is None:
                message = f"the response {response[:100]!r} is not stored, or no longer"
                raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
            self._stored.move_to_end(response)
        return json.loads(text)

    def add(self, response: str, items: list[dict[str, Any]]) -> None:
        if len(text := json.dumps(items)) > _LARGEST:
            return
        with self._lock:
            self._stored[response] = text
            self._bytes += len(text)
            while self._bytes > _MOST_BYTES or len(self._stored) > _MOST_RESPONSES:
                self._bytes -= len(self._stored.popitem(last=False)[1])
