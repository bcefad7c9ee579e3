"""What /metrics reports, for Prometheus."""

import time
from collections.abc import Callable

import prometheus_client as prometheus

from zoo.serve.worker import Worker

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, count_requests: Callable[[], int]) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"zoo_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"zoo_{name}", meaning, registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Requests answered.", "route", "status")
        self.cancelled = counter("cancelled_requests", "Requests whose client left.")
        self._prompt = counter("prompt_tokens", "Tokens of prompts.")
        self._cached = counter("cached_tokens", "Tokens of prompts that were found in the cache.")
        self._generated = counter("generated_tokens", "Tokens generated.")
        self._first = histogram("first_token_seconds", "From a request to its first token.")
        self._whole = histogram("request_seconds", "From a request to its end.")
        self._gauge("active_requests", "Requests under way or queued.", count_requests)

    def watch(self, worker: Worker) -> None:
        """Adds those of a language model."""
        gauge = self._gauge
        gauge("paused_requests", "Streams that nobody reads.", lambda: len(worker.paused))
        gauge("running_sequences", "Choices in a slot.", lambda: len(worker.scheduler.running))
        gauge("waiting_sequences", "Choices in the queue.", lambda: len(worker.scheduler.waiting))
        gauge("cache_pages", "Pages of the cache.", lambda: worker.scheduler.pages.count)
        gauge("available_pages", "Pages not in use.", lambda: worker.scheduler.pages.available)
        gauge("preemptions", "Times that pages ran out.", lambda: worker.scheduler.preemptions)
        if worker.scheduler.speculation:
            gauge("draft_tokens", "Tokens guessed.", lambda: worker.drafted[0])
            gauge("accepted_draft_tokens", "Guesses that were right.", lambda: worker.drafted[1])

    def record(
        self,
        arrival: float,
        prompt: int,
        cached: int = 0,
        generated: int = 0,
        first_token_time: float | None = None,
    ) -> None:
        """Of a request that has ended. Its times are by time.monotonic."""
        self._prompt.inc(prompt)
        self._cached.inc(cached)
        self._generated.inc(generated)
        self._whole.observe(time.monotonic() - arrival)
        if first_token_time:
            self._first.observe(first_token_time - arrival)

    def _gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(f"zoo_{name}", meaning, registry=self._registry).set_function(read)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)
