"""The engine's Prometheus metrics."""

import time
from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from app.metrics import Metrics, builds_counter
from index.engine.replica import Replica
from index.engine.timings import Timings
from kernels.device import used_bytes
from scheduler.rebuilds.runs import Run


class EngineMetrics(Metrics, Collector):
    def __init__(self, replica: Replica, queue_depth: Callable[[], int]) -> None:
        super().__init__(replica.workspace.database)
        self._replica, self._queue_depth = replica, queue_depth
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)
        self._stages = self._histogram("stage_seconds", "Time of each stage, for a whole batch.", "stage")
        self._batches = self._histogram("batch_size", "Requests in a batch.", buckets=(1, 2, 4, 8, 16, 32, 64, 128))
        self._ranked = self._counter("ranked_users", "Users that a ranker encoded for a recommendation.")
        self._unknown = self._counter("unknown_values", "Their values that its vocabulary lacks.", "field")
        self._builds = builds_counter(self._unshared)
        lengths = (10, 30, 60, 300, 900, 3600, 14400)
        self._build_time = self._histogram("build_seconds", "Time of a rebuild.", buckets=lengths)

    def batch(self, size: int, waited: float, timings: Timings) -> None:
        self._batches.observe(size)
        stages = {"queue": waited, **timings.seconds}
        self.traffic.batch(stages)
        for stage, seconds in stages.items():
            self._of(self._stages, stage).observe(seconds)
        self._ranked.inc(timings.ranked_users)
        for name, count in timings.unknown_values.items():
            self._of(self._unknown, name).inc(count)

    def build(self, run: Run) -> None:
        self._builds.labels(run.state).inc()
        if run.state != "skipped" and run.started_at and run.finished_at:
            self._build_time.observe(run.finished_at - run.started_at)

    def collect(self) -> Iterator[Metric]:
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
