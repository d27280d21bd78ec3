"""Gives sequences their slots and pages, shares prefixes, and frees the pages behind windows.

The device runs steps in order, which makes it safe to free or publish a page as soon as the steps
that use it have been scheduled.
"""

import array
import hashlib
from collections.abc import Iterable

import numpy as np

from infer.engine.limits import Limits
from infer.engine.pages import Pool
from infer.engine.sequence import Sequence
from infer.engine.snapshots import Snapshots, Transition


class Memory:
    """The cache as the host sees it, with a pool for each kind of state that the layers declare."""

    def __init__(self, limits: Limits) -> None:
        self.pools = [Pool(size, limits) for size in limits.pools]
        self.snapshots = Snapshots(limits) if limits.slot_bytes else None
        self._windowed = [pool for pool in self.pools if pool.size.window]
        self._limits = limits
        self._page_size = limits.page_size
        self._lookahead = int(limits.drafts > 0)  # A drafting head's entry has the next token too.
        self._free_slots = list(range(limits.rows))
        self._reach = [0] * limits.rows  # By slot: the position at which its pages end.
        self._published = [0] * limits.rows  # By slot: how many pages it has offered to others.

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    @property
    def bytes_used(self) -> int:
        """What the pages and slots of the running sequences take on each device."""
        pages = sum((p.size.pages - p.allocator.free) * p.size.page_bytes for p in self.pools)
        return pages + (self._limits.rows - self.free_slots) * self._limits.slot_bytes

    def reusable(self, sequence: Sequence) -> int:
        """Returns the length of the longest prefix that every layer has cached."""
        keys = self._reusable_keys(sequence)
        counts = self._in_every_pool(keys)
        if self.snapshots:
            counts &= self.snapshots.resumable(keys)
        if sequence.views and self._limits.whole_view:
            counts = {n for n in counts if not sequence.view_across(n * self._page_size)}
        return max(counts) * self._page_size

    def will_cache(self, sequence: Sequence, leaders: Iterable[tuple[Sequence, int]]) -> bool:
        """Returns whether a leader is about to compute the first page that this sequence lacks.

        It is also true if a leader is about to take a snapshot that would save this one work. Each
        leader is a running sequence, with the position that it goes on from.
        """
        keys = self._reusable_keys(sequence)
        index = max(self._in_every_pool(keys))
        missing = set(keys[self.reusable(sequence) // self._page_size :] if self.snapshots else ())

        def helps(leader: Sequence, start: int) -> bool:
            assert leader.slot is not None
            if self.snapshots and missing.intersection(self.snapshots.coming(leader.slot)):
                return True
            return (
                index < len(keys)
                and start < (index + 1) * self._page_size
                and self._reusable_keys(leader)[index : index + 1] == [keys[index]]
            )

        return any(helps(leader, start) for leader, start in leaders)

    def admit(self, sequence: Sequence) -> int | None:
        """Gives a waiting sequence a slot, its cached prefix, and pages for its other tokens.

        Returns what `reserve` does.
        """
        self._start_over(sequence)
        reused = self.reusable(sequence)
        keys = sequence.page_keys[: reused // self._page_size]
        end = self._limits.pages_for(sequence.length - sequence.offset)
        # Each running sequence may soon need a page, and would only evict this one again.
        headroom = self._limits.rows - self.free_slots
        prefixes = []
        for pool in self.pools:
            first = pool.first_read(reused)
            cached = [pool.allocator.by_key[key] for key in keys[first:]]
            in_use = sum(pool.allocator.users[page] > 0 for page in cached)
            if pool.wanted(first, end) - in_use + headroom > pool.allocator.free:
                return None
            prefixes.append((first, cached))

        sequence.slot = slot = self._free_slots.pop()
        sequence.computed += reused
        for pool, prefix in zip(self.pools, prefixes, strict=True):
            pool.start(slot, *prefix)
        self._published[slot] = len(keys)
        if self.snapshots:
            self._plan_snapshots(self.snapshots, slot, sequence, len(keys))
        self._note_reach(sequence)
        return self.reserve(sequence, sequence.length)

    def reserve(self, sequence: Sequence, upto: int) -> int | None:
        """Takes pages for the positions before `upto`, and returns the position that they reach.

        A pool with a window gives at most a window and one step, so that may be short of `upto`.
        If some pool has too few free pages, nothing is taken and the result is None.
        """
        slot = sequence.slot
        assert slot is not None
        if upto > self._reach[slot]:
            end = self._limits.pages_for(upto - sequence.offset)
            needs = [(pool, pool.missing(slot, end)) for pool in self.pools]
            if any(count > pool.allocator.free for pool, count in needs):
                return None
            for pool, count in needs:
                pool.grow(slot, count)
            self._note_reach(sequence)
        return self._reach[slot]

    def last_end(self, sequence: Sequence) -> int:
        """Returns the position at which the next span of a prompt must end at the latest."""
        assert sequence.slot is not None
        return (self.snapshots and self.snapshots.reach(sequence.slot)) or sequence.length

    def transition(self, sequence: Sequence, start: int, end: int) -> Transition | None:
        """Returns the slots of recurrent states for a span of a prompt, if the model has any."""
        if not self.snapshots:
            return None
        assert sequence.slot is not None
        sequence.same_pages_until = 0  # The next step must commit it.
        offset = sequence.offset
        return self.snapshots.transition(sequence.slot, start - offset, end - offset)

    def commit(self, sequence: Sequence) -> None:
        """Offers the sequence's full pages to others, and frees those behind its windows."""
        slot = sequence.slot
        assert slot is not None
        if self.snapshots:
            self.snapshots.commit(slot)
        full = min(sequence.computed, len(sequence.tokens) - self._lookahead) // self._page_size
        if full > self._published[slot] and not sequence.offset:
            keys = self._keys(sequence, full)
            for pool in self.pools:
                for index in range(self._published[slot], full):
                    pool.publish(slot, index, keys[index])
            self._published[slot] = full
        for pool in self._windowed:
            # Unread tokens do not count: a draft model takes back its wrong guesses.
            settled = min(sequence.computed, len(sequence.tokens) - 1)
            pool.free_before(slot, pool.first_read(settled - sequence.offset))
        self._note_reach(sequence)

    def trim(self, sequence: Sequence) -> None:
        """Frees the pages past the sequence's last token, which held only a rejected draft."""
        if (slot := sequence.slot) is not None:
            for pool in self.pools:
                pool.free_from(slot, self._limits.pages_for(sequence.length - sequence.offset))
            self._note_reach(sequence)

    def clear(self, sequence: Sequence) -> None:
        """Frees all of the sequence's pages, so that it is computed again in the same slot."""
        self.commit(sequence)
        slot = sequence.slot
        assert slot is not None
        for pool in self.pools:
            pool.free_from(slot, 0)
            pool.first[slot] = 0
        self._published[slot] = 0
        if self.snapshots:
            self.snapshots.clear(slot)
        self._start_over(sequence)
        self._note_reach(sequence)

    def release(self, sequence: Sequence) -> None:
        """Takes back the sequence's slot and pages. Its full pages stay in the prefix cache."""
        if (slot := sequence.slot) is not None:
            self.clear(sequence)
            self._free_slots.append(slot)
            sequence.slot = None

    def table(
        self, pool: int, slots: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots' rows of a pool's page table, as far as the positions `ends`.

        It also returns how many tokens of each slot lie before the first page of its row.
        """
        source = self.pools[pool]
        skipped = np.zeros_like(slots)
        if source.size.window:
            skipped = np.take(source.first, slots) * self._page_size
        return source.table[slots, : self._limits.pages_for((ends - skipped).max())], skipped

    def _in_every_pool(self, keys: list[bytes]) -> set[int]:
        """Returns each count of these pages after which the pools have all that is read."""
        return set.intersection(*(pool.resumable(keys) for pool in self.pools))

    def _plan_snapshots(
        self, snapshots: Snapshots, slot: int, sequence: Sequence, reused: int
    ) -> None:
        keys = []
        wanted = set()
        if not sequence.offset:
            # A chat's next turn may differ in the last few tokens, such as an opening <think>.
            last = max(len(sequence.tokens) - 1 - self._page_size // 8, 0) // self._page_size
            keys = self._keys(sequence, max(last, reused))
            wanted = {last, max(self._in_every_pool(keys))}
        snapshots.start(slot, keys, reused, wanted)

    def _start_over(self, sequence: Sequence) -> None:
        sequence.computed = sequence.offset = max(sequence.length - self._limits.context, 0)
        sequence.replayed = 0

    def _note_reach(self, sequence: Sequence) -> None:
        """Notes where the sequence's pages end, and up to which length they stay as they are."""
        slot = sequence.slot
        assert slot is not None
        reach = min(pool.end(slot) for pool in self.pools) * self._page_size
        changes = [reach, self._limits.context, *(pool.next_freed(slot) for pool in self._windowed)]
        if not sequence.offset:
            changes.append((self._published[slot] + 1) * self._page_size)
        self._reach[slot] = sequence.offset + reach
        sequence.same_pages_until = sequence.offset + min(changes)

    def _reusable_keys(self, sequence: Sequence) -> list[bytes]:
        """Returns the keys of the pages before the first position whose logits are wanted."""
        if sequence.length > self._limits.context:
            return []
        position = min(sequence.logits_from, len(sequence.tokens) - 1)
        return self._keys(sequence, position // self._page_size)

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """Returns the keys of the first pages.

        A key covers all that its page's values depend on: its tokens and pictures, all before them,
        the length for which RoPE's frequencies were chosen, and for a drafting head one token more.
        """
        keys = sequence.page_keys
        for index in range(len(keys), count):
            before = keys[-1] if keys else b"%d" % sequence.rope_length
            start = index * self._page_size
            tokens = sequence.tokens[start : start + self._page_size + self._lookahead]
            for view in sequence.views_between(start, start + self._page_size):
                before += view.key
            keys.append(hashlib.sha256(before + array.array("i", tokens).tobytes()).digest())
        return keys[:count]
