"""One pool of the cache's pages: which are free, which hold a known prefix, and who has which."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from infer.engine.limits import Limits, PoolSize


class PageAllocator:
    """Hands out pages, and finds a full page by its key.

    A page that nobody uses is free, but keeps its contents until it is handed out again.
    """

    def __init__(self, count: int) -> None:
        self.users = [0] * count
        self.by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._free = collections.OrderedDict.fromkeys(range(count))  # The first goes first.

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        pages = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            self.users[page] = 1
            if page in self._keys:
                del self.by_key[self._keys.pop(page)]
        return pages

    def release(self, pages: Sequence[int]) -> None:
        """Frees pages. Those with no key are reused first, then the oldest, from a prefix's end."""
        for page in reversed(pages):
            self.users[page] -= 1
            if not self.users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to other sequences. Nobody writes it from then on."""
        if key not in self.by_key:
            self.by_key[key] = page
            self._keys[page] = key

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] += 1
            self._free.pop(page, None)


class Pool:
    """The pages of all layers with one kind of state, and each slot's row of their page table.

    A row lists consecutive pages of a sequence, from its page `first[slot]` on. That is above 0
    once pages behind the window have been freed. Attention depends only on distances, so the
    kernels take such a row as a shorter sequence, and can never read a freed page.
    """

    def __init__(self, size: PoolSize, limits: Limits) -> None:
        self.size = size
        self.allocator = PageAllocator(size.pages)
        self.table = np.zeros((limits.rows, limits.most_pages(size)), np.int32)
        self.first = [0] * limits.rows
        self.held: list[list[int]] = [[] for _ in range(limits.rows)]
        self._page_size = limits.page_size

    def first_read(self, position: int) -> int:
        """Returns the index of the first page that a token at this position reads."""
        window = self.size.window
        return max(position - window + 1, 0) // self._page_size if window else 0

    def next_freed(self, slot: int) -> int:
        """Returns the first position whose window has left the slot's first page behind."""
        assert self.size.window
        return (self.first[slot] + 1) * self._page_size + self.size.window - 1

    def end(self, slot: int) -> int:
        """Returns the index after that of the slot's last page."""
        return self.first[slot] + len(self.held[slot])

    def wanted(self, first: int, end: int) -> int:
        """Returns how many of the pages from `first` to `end` a sequence may hold at once."""
        return min(end - first, self.table.shape[1])

    def missing(self, slot: int, end: int) -> int:
        return max(self.wanted(self.first[slot], end) - len(self.held[slot]), 0)

    def resumable(self, keys: Sequence[bytes]) -> set[int]:
        """Returns each count of these pages after which a sequence would find all that it reads."""
        counts = {0}
        run_start = 0  # The pages from here to the present one are all cached.
        for count, key in enumerate(keys, 1):
            if key not in self.allocator.by_key:
                if self.size.window is None:
                    break
                run_start = count
            if run_start <= self.first_read(count * self._page_size):
                counts.add(count)
        return counts

    def start(self, slot: int, first: int, cached: list[int]) -> None:
        self.allocator.share(cached)
        self.first[slot] = first
        self._hold(slot, cached)

    def grow(self, slot: int, count: int) -> None:
        self._hold(slot, self.allocator.allocate(count))

    def publish(self, slot: int, index: int, key: bytes) -> None:
        self.allocator.publish(self.held[slot][index - self.first[slot]], key)

    def free_before(self, slot: int, first: int) -> None:
        if (count := first - self.first[slot]) > 0:
            held = self.held[slot]
            self.allocator.release(held[:count])
            del held[:count]
            self.first[slot] = first
            self.table[slot, : len(held)] = held

    def free_from(self, slot: int, end: int) -> None:
        kept = max(end - self.first[slot], 0)
        self.allocator.release(self.held[slot][kept:])
        del self.held[slot][kept:]

    def _hold(self, slot: int, pages: list[int]) -> None:
        held = self.held[slot]
        self.table[slot, len(held) : len(held) + len(pages)] = pages
        held += pages
