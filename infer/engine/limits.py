"""How much the engine takes on at once."""

import dataclasses
import math

# An H100's sustained rates. Mostly their ratio matters, which is similar on other GPUs.
_BYTES_PER_SECOND = 3e12
_FLOPS_PER_SECOND = 650e12
BYTES_IN_A_BURST = 72 * 10**9  # An H100 reads this in 24 ms.
_SECONDS_FOR_ANY_STEP = 1.5e-3  # Launches, the head and sampling.


@dataclasses.dataclass(frozen=True)
class StepCost:
    """An estimate of a step's time without attention, which is the same however steps are cut."""

    weight_bytes: int = 0
    flops_per_token: float = 0

    def seconds(self, tokens: int) -> float:
        """Reading the weights overlaps the matmuls, but only in part where the two are alike."""
        overlapped = math.hypot(self.reading(self.weight_bytes), self.multiplying(tokens))
        return _SECONDS_FOR_ANY_STEP + overlapped

    def multiplying(self, tokens: int) -> float:
        return tokens * self.flops_per_token / _FLOPS_PER_SECOND

    def reading(self, size: int) -> float:
        """Returns the seconds that this many bytes take to read."""
        return size / _BYTES_PER_SECOND


@dataclasses.dataclass(frozen=True)
class PoolSize:
    """The pages of all layers that declare one kind of state."""

    pages: int
    window: int | None = None
    page_bytes: int = 0  # What one page takes on each device, in all of these layers together.


@dataclasses.dataclass(frozen=True)
class Limits:
    pools: tuple[PoolSize, ...]
    page_size: int
    context: int
    rows: int  # Sequences that run at once, and tokens that a step can draw.
    tokens: tuple[int, ...]  # The sizes that a step can have, from the smallest up.
    burst: int = 1  # Decoding steps in one call, while there are at most `burst_rows` rows.
    burst_rows: int = 0
    cost: StepCost = dataclasses.field(default_factory=StepCost)
    # With recurrent layers: the bytes of a sequence's states, and how many more are kept for hits.
    slot_bytes: int = 0
    snapshots: int = 0
    drafts: int = 0  # With a drafting head: the tokens that each step of a burst drafts and checks.
    # If the tokens of a picture's view see each other, no step may divide one. This is the largest.
    whole_view: int = 0

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def is_slow_burst(self, cache_bytes: int) -> bool:
        """Returns whether reading this much of the cache in each step makes a burst too long."""
        return self.burst * (self.cost.weight_bytes + cache_bytes) > BYTES_IN_A_BURST

    def window_pages(self, window: int) -> int:
        """Returns the most pages that one token's window can touch."""
        return self.pages_for(window - 1) + 1

    def most_pages(self, pool: PoolSize) -> int:
        """Returns the most pages that one sequence holds in the pool: a page table's width."""
        most = min(pool.pages, self.pages_for(self.context))
        if pool.window is None:
            return most
        return min(most, self.window_pages(pool.window) + self.pages_for(self.tokens[-1]))

    @property
    def longest(self) -> float:
        """The most tokens that a sequence can cache. A pool that holds a window sets no limit."""
        bounded = (
            pool.pages * self.page_size
            for pool in self.pools
            if pool.window is None or pool.pages < self._least_pages(pool.window)
        )
        return min(bounded, default=math.inf)

    def cache_for(self, length: int) -> int:
        """Returns the least `cache_tokens` with which a sequence can cache this many tokens."""
        return max(
            min(length, self._least_pages(pool.window) * self.page_size) if pool.window else length
            for pool in self.pools
        )

    def _least_pages(self, window: int) -> int:
        """Returns the pages with which a sequence of any length can go on."""
        return self.window_pages(window + self.whole_view)
