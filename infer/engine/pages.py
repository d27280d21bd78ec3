"""Hands out the cache's pages, and finds those that already hold a prefix."""

import array
import collections
import hashlib
from collections.abc import Iterable, Sequence


def digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all before them, on which its keys also depend."""
    return hashlib.sha256(previous + array.array("i", tokens).tobytes()).digest()


class PageAllocator:
    """A page that nobody uses is free, but keeps its contents until it is handed out again."""

    def __init__(self, count: int) -> None:
        self.users = [0] * count
        self._free = collections.OrderedDict.fromkeys(range(count))  # The first goes first.
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        pages = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            self.users[page] = 1
            if page in self._digests:
                del self._by_digest[self._digests.pop(page)]
        return pages

    def release(self, pages: Sequence[int]) -> None:
        """Pages with no known prefix are reused first; then the oldest, from their prefix's end."""
        for page in reversed(pages):
            self.users[page] -= 1
            if not self.users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digests)

    def publish(self, page: int, name: bytes) -> None:
        """Offers a full page to other sequences. Nobody writes it from then on."""
        if name not in self._by_digest:
            self._by_digest[name], self._digests[page] = page, name

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for name in names:
            if name not in self._by_digest:
                break
            pages.append(self._by_digest[name])
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] += 1
            self._free.pop(page, None)
