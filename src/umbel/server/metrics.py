"""What `/metrics` reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from umbel.server.service import Service

LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    """A registry with the requests' latency, and with the service's counts as they are at each scrape."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._computed_at_start = service.catalogue.default.stats.computed_tokens
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.latency = Histogram(
            "umbel_request_seconds",
            "Time to answer.",
            ["route", "status"],
            registry=self.registry,
            buckets=LATENCY_BUCKETS,
        )

    def collect(self) -> Iterator[Metric]:
        service = self._service
        stats = service.catalogue.default.stats
        counters = {
            "tokens_computed": ("Tokens run through the model.", stats.computed_tokens - self._computed_at_start),
            "tokens_reused": ("State tokens from the cache or from another request.", service.reused_tokens),
            "rounds": ("Forests run.", service.scheduler.rounds),
            "cache_hits": ("Look-ups that found at least one token.", stats.cache_hits),
            "cache_misses": ("Look-ups that found none.", stats.cache_misses),
            "cache_evictions": ("Entries dropped for room.", stats.cache_evictions),
            "store_hits": ("Look-ups for which the store had more than the cache.", stats.store_hits),
            "store_misses": ("Look-ups for which it had not.", stats.store_misses),
            "store_tokens": ("State tokens read from the store.", stats.store_tokens),
            "store_damaged": ("Files of the store that were damaged or foreign.", stats.store_damaged),
        }
        gauges = {
            "queue_requests": ("Requests accepted and not yet answered.", service.accepted),
            "queue_tokens": ("Tokens still to compute.", service.scheduler.tokens_left),
            "cache_bytes": ("Memory that the prefix cache holds.", stats.cache_bytes),
            "cache_entries": ("Entries in the prefix cache.", stats.cache_entries),
        }
        for name, (meaning, value) in counters.items():
            yield CounterMetricFamily(f"umbel_{name}", meaning, value)
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"umbel_{name}", meaning, value)
