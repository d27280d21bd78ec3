"""The figures of `/metrics`, in Prometheus's format."""

import functools
from collections.abc import Callable

import prometheus_client as prometheus

from infer.engine.scheduler import Scheduler
from infer.engine.speculation.speculator import Speculator

_SECONDS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self._common: dict = {"namespace": "pallas", "registry": self._registry}
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in accepted prompts.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens drawn.")
        self.finished = self._counter("requests_finished", "Choices that ended.", "reason")
        self.refused = self._counter("requests_refused", "Error replies.", "status")
        self.first_token = prometheus.Histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to each choice's first token.",
            buckets=_SECONDS,
            **self._common,
        )

    def watch(self, scheduler: Callable[[], Scheduler]) -> None:
        def gauge(name: str, meaning: str, value: Callable[[Scheduler], float]) -> None:
            prometheus.Gauge(name, meaning, **self._common).set_function(lambda: value(scheduler()))

        def used(scheduler: Scheduler) -> int:
            return scheduler.limits.pages - scheduler.allocator.free

        gauge("requests_running", "Choices in the batch.", lambda s: len(s.running))
        gauge("requests_waiting", "Choices in the queue.", lambda s: len(s.waiting))
        gauge("cache_pages", "Pages in the KV cache.", lambda s: s.limits.pages)
        gauge("cache_pages_used", "Pages that running choices hold.", used)
        gauge("cache_usage_ratio", "Their share of the cache.", lambda s: used(s) / s.limits.pages)

    def watch_drafts(self, speculator: Speculator) -> None:
        for name in "drafted", "accepted":
            gauge = prometheus.Gauge(f"{name}_tokens", f"Tokens {name} so far.", **self._common)
            gauge.set_function(functools.partial(getattr, speculator, name))

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, meaning, labels, **self._common)
