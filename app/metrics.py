"""Prometheus metrics. With several workers, counters and histograms are summed over all of them."""

import functools
import os
import time
from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from index.engine.pipeline import Tally
from index.engine.replica import Replica
from kernels.device import used_bytes
from scheduler.rebuilds.runs import FINAL_STATES, Run

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = tuple(float(f"{step}e{power}") for power in range(-4, 1) for step in (1, 1.5, 2, 3, 5, 7))


def builds_counter(registry: prometheus.CollectorRegistry | None) -> prometheus.Counter:
    builds = prometheus.Counter("adframe_builds", "Rebuilds finished.", ["state"], registry=registry)
    for state in FINAL_STATES:  # a series that first appears at 1 shows no rise, and so raises no alert
        builds.labels(state)
    return builds


class Metrics(Collector):
    def __init__(self, replica: Replica, queue_depth: Callable[[], int]) -> None:
        self._replica, self._queue_depth = replica, queue_depth
        self._of = functools.cache(lambda family, *labels: family.labels(*labels))  # `labels` takes a lock each time
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        own: prometheus.CollectorRegistry | None = self._registry
        if SHARED_FOLDER in os.environ:
            MultiProcessCollector(self._registry)
            own = None

        def counter(name: str, about: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"adframe_{name}", about, labels, registry=own)

        def histogram(
            name: str, about: str, *labels: str, buckets: tuple[float, ...] = _SECONDS
        ) -> prometheus.Histogram:
            return prometheus.Histogram(f"adframe_{name}", about, labels, registry=own, buckets=buckets)

        self._requests = counter("requests", "Requests answered.", "route", "status", "arm")
        self._latency = histogram("request_seconds", "From a request's head to its answer.", "route", "arm")
        self._stages = histogram("stage_seconds", "Time of each stage, for a whole batch.", "stage")
        self._batches = histogram("batch_size", "Requests in a batch.", buckets=(1, 2, 4, 8, 16, 32, 64))
        self._ranked = counter("ranked_users", "Users that a ranker encoded for a recommendation.")
        self._unknown = counter("unknown_values", "Their values that its vocabulary lacks.", "field")
        self._shown = counter("recommended_ads", "Ads that recommendations returned.", "arm")
        self._ctr = counter("recommended_ctr", "The sum of their click probabilities.", "arm")
        self._builds = builds_counter(own)
        self._build_time = histogram("build_seconds", "Time of a rebuild.", buckets=(10, 30, 60, 300, 900, 3600, 14400))

    def request(self, route: str, status: int, arm: str, seconds: float) -> None:
        self._of(self._requests, route, status, arm).inc()
        self._of(self._latency, route, arm).observe(seconds)

    def batch(self, size: int, waited: float, tally: Tally) -> None:
        self._batches.observe(size)
        for stage, seconds in (("queue", waited), *tally.seconds.items()):
            self._of(self._stages, stage).observe(seconds)
        self._ranked.inc(tally.ranked_users)
        for name, count in tally.unknown_values.items():
            self._of(self._unknown, name).inc(count)

    def recommended(self, arm: str, ctrs: list[float]) -> None:
        self._of(self._shown, arm).inc(len(ctrs))
        self._of(self._ctr, arm).inc(sum(ctrs))

    def build(self, run: Run) -> None:
        self._builds.labels(run.state).inc()
        if run.state != "skipped" and run.started_at and run.finished_at:
            self._build_time.observe(run.finished_at - run.started_at)

    def collect(self) -> Iterator[Metric]:
        """The gauges, as the process that answers the scrape sees them."""
        yield GaugeMetricFamily("adframe_queue_depth", "Requests waiting.", self._queue_depth())
        yield GaugeMetricFamily("adframe_device_bytes", "Memory held on the device.", used_bytes(self._replica.device))
        yield GaugeMetricFamily("adframe_staleness_seconds", "Since the catalogue was read.", self._replica.staleness())
        gauges = [
            GaugeMetricFamily(f"adframe_{name}", about, labels=["arm", "generation"])
            for name, about in (
                ("generation_age_seconds", "Since the generation was built."),
                ("generation_ads", "Ads in the generation."),
                ("overlay_ads", "Ads that are new or edited since."),
                ("overlay_waiting_ads", "Those of them that cannot be found until a rebuild."),
            )
        ]
        for arm, generation in zip(("active", "canary"), self._replica.generations(), strict=False):
            manifest, overlay = generation.manifest, generation.overlay
            values = (time.time() - manifest.created_at, manifest.ads, len(overlay), len(overlay.waiting))
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([arm, generation.id], value)
        yield from gauges

    def exposition(self) -> bytes:
        return prometheus.generate_latest(self._registry)
