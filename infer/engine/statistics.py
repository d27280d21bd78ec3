"""The engine's present load."""

import dataclasses

from infer.engine.loop.roster import Roster


@dataclasses.dataclass(frozen=True)
class Statistics:
    """What an engine holds at one moment. Pages that only the prefix cache keeps count as free."""

    requests_running: int
    requests_waiting: int
    cache_pages: int  # The sum over all pools.
    cache_pages_used: int
    cache_bytes_used: int  # What those pages, and any recurrent states, take on each device.
    cache_usage_ratio: float  # The share of the fullest pool that is in use.
    drafted_tokens: int  # The count since the engine was made.
    accepted_tokens: int

    @classmethod
    def of(cls, roster: Roster) -> "Statistics":
        scheduler = roster.scheduler
        pools = [(p.size, p.size.pages - p.allocator.free) for p in scheduler.memory.pools]
        return cls(
            requests_running=len(scheduler.running),
            requests_waiting=len(scheduler.waiting),
            cache_pages=sum(size.pages for size, _ in pools),
            cache_pages_used=sum(used for _, used in pools),
            cache_bytes_used=scheduler.memory.bytes_used,
            cache_usage_ratio=max(used / size.pages for size, used in pools),
            drafted_tokens=roster.drafted,
            accepted_tokens=roster.accepted,
        )
