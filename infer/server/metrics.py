"""The figures of `/metrics`, in Prometheus's format."""

import prometheus_client as prometheus

from infer.engine.api import Engine

_SECONDS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self._common: dict = {"namespace": "pallas", "registry": self._registry}
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in accepted prompts.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens from the prefix cache.")
        self.cached = self._counter("requests_cached", "Choices that reused a prefix.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens drawn.")
        self.finished = self._counter("requests_finished", "Choices that ended.", "reason")
        self.refused = self._counter("requests_refused", "Error replies.", "status")
        self.encoder_tokens = self._counter("encoder_tokens", "Tokens accepted for encoders.")
        self.encoder_requests = prometheus.Gauge(
            "encoder_requests", "Requests that encoders have not finished.", **self._common
        )
        self.first_token = prometheus.Histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to each choice's first token.",
            buckets=_SECONDS,
            **self._common,
        )

    def watch(self, engine: Engine) -> None:
        """Adds a gauge for each field of the engine's statistics that it names."""

        def gauge(name: str, meaning: str) -> None:
            each = prometheus.Gauge(name, meaning, **self._common)
            each.set_function(lambda: getattr(engine.statistics(), name))

        gauge("requests_running", "Choices in the batch.")
        gauge("requests_waiting", "Choices in the queue.")
        gauge("cache_pages", "Pages in the KV cache.")
        gauge("cache_pages_used", "Pages that running choices hold.")
        gauge("cache_usage_ratio", "The share that they hold of the fullest pool.")
        gauge("drafted_tokens", "Tokens drafted so far.")
        gauge("accepted_tokens", "Tokens accepted so far.")

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, meaning, labels, **self._common)
