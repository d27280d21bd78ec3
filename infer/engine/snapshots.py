"""Copies of recurrent states at the ends of pages, from which later prompts go on.

A recurrent layer has one state for a whole sequence, so cached pages alone give no prefix hit.
Snapshots are large, so a prompt gets at most two:

- Near its end, for a chat's next turn, for its own copies, and for itself after an eviction.
- Where its cached pages end, if no snapshot is there yet. Prompts that share a start, such as a
  system prompt, part there.

The device's array of states has the running sequences' slots first, and then the snapshots.
"""

from collections.abc import Sequence
from typing import NamedTuple

from infer.engine.limits import Limits
from infer.engine.pages import PageAllocator


class Transition(NamedTuple):
    """The slots that one span reads and writes, as in `pk.StateRows`. -1 means none."""

    source: int = -1
    target: int = -1
    snapshot: int = -1
    snapshot_length: int = 0


class Snapshots:
    def __init__(self, limits: Limits) -> None:
        self.allocator = PageAllocator(limits.snapshots)
        self._first = limits.rows
        self._page_size = limits.page_size
        # By slot: the positions and keys of the snapshots that it is yet to take, in order.
        self._planned: list[list[tuple[int, bytes]]] = [[] for _ in range(limits.rows)]
        # By slot, until its next commit: the snapshot that it starts from, and one that it takes.
        self._reading: dict[int, int] = {}
        self._writing: dict[int, tuple[int, bytes]] = {}

    def resumable(self, keys: Sequence[bytes]) -> set[int]:
        """Returns each count of these pages after which there is a snapshot."""
        return {0} | {i for i, key in enumerate(keys, 1) if key in self.allocator.by_key}

    def coming(self, slot: int) -> list[bytes]:
        """Returns the keys of the slot's snapshots that others cannot read yet."""
        return [key for _, key in self._planned[slot]]

    def start(self, slot: int, keys: Sequence[bytes], reused: int, wanted: set[int]) -> None:
        """Starts a slot after `reused` pages, and plans a snapshot after each `wanted` count."""
        if reused:
            self._reading[slot] = snapshot = self.allocator.by_key[keys[reused - 1]]
            self.allocator.share([snapshot])
        counts = sorted(count for count in wanted if count > reused)
        self._planned[slot] = [(count * self._page_size, keys[count - 1]) for count in counts]

    def reach(self, slot: int) -> int | None:
        """Returns where the slot's next span must end, since a span takes only one snapshot."""
        planned = self._planned[slot]
        return planned[1][0] - 1 if len(planned) > 1 else None

    def transition(self, slot: int, start: int, end: int) -> Transition:
        """Returns the slots for a span of known tokens, and takes any snapshot that falls in it."""
        source = slot if start else -1
        if slot in self._reading:
            source = self._first + self._reading[slot]
        planned = self._planned[slot]
        if planned and planned[0][0] <= end:
            position, key = planned[0]
            if self.allocator.free and key not in self.allocator.by_key:
                [snapshot] = self.allocator.allocate(1)
                self._writing[slot] = snapshot, key
                return Transition(source, slot, self._first + snapshot, position - start)
            del planned[0]
        return Transition(source, slot)

    def commit(self, slot: int) -> None:
        """Lets go of what the slot's last span used, and offers its snapshot to others."""
        if slot in self._reading:
            self.allocator.release([self._reading.pop(slot)])
        if slot in self._writing:
            snapshot, key = self._writing.pop(slot)
            self.allocator.publish(snapshot, key)
            self.allocator.release([snapshot])
            del self._planned[slot][0]

    def clear(self, slot: int) -> None:
        self._planned[slot] = []
