"""What `/metrics` tells. Nothing is counted token by token."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from runtime.generation.engine.reply import Completion

_SECONDS = tuple(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 5))
# By their keys in the engine's report.
_GAUGES = {
    "requests_running": "Requests that the engine is computing",
    "requests_waiting": "Requests that wait for a place or for pages",
    "cache_tokens": "The size of the KV cache",
    "cache_tokens_held": "What unfinished requests hold of the KV cache",
}
_COUNTERS = {
    "steps": "Passes through the model",
    "preemptions": "Times that a request gave up its pages",
    "drafted": "Drafted tokens that the model has scored",
    "accepted": "Drafted tokens that became part of a reply",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.refusals = self._counter("errors", "Requests that were refused or have failed", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts, and of inputs to embed")

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(name, about, labels, namespace="fusewright", registry=self.registry)


class EngineMetrics(Collector):
    def __init__(self, metrics: Metrics, report: Callable[[], dict[str, Any]]) -> None:
        self._metrics = metrics
        self._report = report
        home: dict[str, Any] = {"namespace": "fusewright", "registry": metrics.registry}
        self._replies = Counter("replies", "Choices that have ended", ["finish_reason"], **home)
        self._cached = Counter("cached_tokens", "Tokens of prompts that the prefix cache had", **home)
        self._generated = Counter("generated_tokens", "Tokens of the choices that were completed", **home)
        self._first = Histogram("time_to_first_token_seconds", "From a request's arrival", buckets=_SECONDS, **home)
        self._later = Histogram("time_per_token_seconds", "A choice's mean, after its first", buckets=_SECONDS, **home)
        metrics.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        report = self._report()
        for key, about in _GAUGES.items():
            yield GaugeMetricFamily(f"fusewright_{key}", about, report[key])
        for key, about in _COUNTERS.items():
            yield CounterMetricFamily(f"fusewright_{key}", about, report[key])

    def first_token(self, seconds: float) -> None:
        self._first.observe(seconds)

    def completed(self, done: Completion, seconds_since_first: float) -> None:
        self._replies.labels(done.finish_reason).inc()
        self._metrics.prompt_tokens.inc(done.prompt_tokens)
        self._cached.inc(done.cached_tokens)
        self._generated.inc(len(done.tokens))
        if len(done.tokens) > 1:
            self._later.observe(seconds_since_first / (len(done.tokens) - 1))

    def cancelled(self) -> None:
        self._replies.labels("cancelled").inc()
