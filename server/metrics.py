"""The Prometheus metrics. No label takes a value that a client chose."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from server.engines import load
from steering.results import Result

if TYPE_CHECKING:
    from steering.engine.engine import Engine
    from steering.model import Model

ENDPOINTS = ("/generate", "/verify", "/v1/chat/completions", "/v1/completions")


def _decades(lowest: int, highest: int) -> list[float]:
    return [float(f"{step}e{power}") for power in range(lowest, highest) for step in (1, 2, 5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: list[float], *labels: str) -> Histogram:
            return Histogram(name, text, labels, "sextus", buckets=buckets, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "sextus", registry=registry)

        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _decades(-3, 3)
        )
        self._between_tokens = histogram(
            "inter_token_latency_seconds", "From one token to the next.", _decades(-3, 1)
        )
        self._request = histogram(
            "e2e_request_latency_seconds", "From arrival to the result.", _decades(-2, 3)
        )
        self._intervention = histogram(
            "intervention_seconds",
            "What a request waited for its correction or its second pass.",
            _decades(-4, 1),
            "stage",
            "bundle",
        )
        self._norm = histogram(
            "correction_norm", "A correction's length.", _decades(-3, 4), "bundle"
        )
        self._probability = histogram(
            "confidence_probability",
            "The estimated chance that an answer is right.",
            [step / 20 for step in range(1, 21)],
            "bundle",
        )
        self._verdicts = counter("verdicts", "Verdicts given.", "label", "bundle")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._generated_tokens = counter("generation_tokens", "Tokens written.")
        self._queue = histogram("queue_seconds", "The wait for a first seat.", _decades(-3, 4))
        self._preemptions = counter("num_preemptions", "Running requests sent back to wait.")
        self.http = counter("http_requests", "Finished HTTP requests.", "endpoint", "status")
        self.answer_cache = counter("answer_cache", "Look-ups of answers.", "result")
        self.reloads = counter("bundle_reloads", "Changes of a bundle.", "bundle", "result")
        self.damaged = Gauge(
            "bundle_damaged",
            "1 while a bundle's folder cannot be loaded.",
            ["bundle"],
            "sextus",
            registry=registry,
        )
        # A series must exist at zero for `rate` to see its first event.
        for endpoint in ENDPOINTS:
            for status in (200, 400, 401, 429, 499, 500, 503):
                self.http.labels(endpoint, status)
        for result in ("hit", "miss"):
            self.answer_cache.labels(result)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(name, text, namespace="sextus", registry=self.registry).set_function(read)

    def watch(self, model: "Model") -> None:
        served = model.served
        gauges = {
            "num_requests_running": ("Requests in the batch.", lambda: load(served).running),
            "num_requests_waiting": ("Requests in the queue.", lambda: load(served).waiting),
            "kv_cache_usage_perc": ("The share in use, 0 to 1.", lambda: load(served).cache_usage),
        }
        for name, (text, read) in gauges.items():
            self.gauge(name, text, read)
        for bundle in served.bundles:
            for stage in ("correction", "second_pass"):
                self._intervention.labels(stage, bundle)
            for label in ("sure", "unsure"):
                self._verdicts.labels(label, bundle)
            for result in ("loaded", "failed"):
                self.reloads.labels(bundle, result)
            self.damaged.labels(bundle)
            self._norm.labels(bundle)
            self._probability.labels(bundle)

    def watch_queue(self, engine: "Engine") -> None:
        engine.watch(self._queue.observe, self._preemptions.inc)

    def token_timer(self, arrived: float) -> Callable[[], None]:
        """A function to call at each of one request's tokens."""
        histogram, last = self._first_token, arrived

        def token() -> None:
            nonlocal histogram, last
            now = time.perf_counter()
            histogram.observe(now - last)
            self._generated_tokens.inc()
            histogram, last = self._between_tokens, now

        return token

    def finished(self, result: Result, arrived: float) -> None:
        self._request.observe(time.perf_counter() - arrived)
        self._prompt_tokens.inc(result.usage.prompt_tokens)
        if steering := result.steering:
            self._intervention.labels("correction", steering.bundle).observe(steering.seconds)
            self._norm.labels(steering.bundle).observe(steering.norm)
        if verdict := result.confidence:
            self._intervention.labels("second_pass", verdict.bundle).observe(verdict.seconds)
            self._probability.labels(verdict.bundle).observe(verdict.probability)
            self._verdicts.labels(verdict.label, verdict.bundle).inc()
