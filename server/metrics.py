"""Prometheus metrics. No label takes a value that a client chose."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics(Collector):
    def __init__(self) -> None:
        self.held: Callable[[], dict[tuple[str, str], int]] = dict  # by worker and device
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self.device_memory = Gauge(
            "latentd_device_memory_bytes", "A device's memory", ["device"], registry=registry
        )
        self.takeovers = Counter(
            "latentd_jobs_taken_over", "Jobs that another run of a server left", registry=registry
        )
        self.requests = Counter(
            "latentd_requests", "Requests for pictures", ["route", "status"], registry=registry
        )
        self.jobs = Counter("latentd_jobs", "Pictures, by outcome", ["outcome"], registry=registry)
        self.queued = Gauge("latentd_jobs_queued", "Pictures in the queue", registry=registry)
        self.running = Gauge("latentd_jobs_running", "Pictures on a worker", registry=registry)
        self.ready_workers = Gauge("latentd_workers_ready", "Workers ready", registry=registry)
        self.restarts = Counter("latentd_worker_restarts", "Workers restarted", registry=registry)
        self.swaps = Counter("latentd_model_loads", "Models loaded on demand", registry=registry)
        self.wait_seconds = Histogram(
            "latentd_queue_wait_seconds", "Time in the queue", buckets=_SECONDS, registry=registry
        )
        self.pass_seconds = Histogram(
            "latentd_pass_seconds",
            "Time of one forward pass",
            ["stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.pass_rows = Histogram(
            "latentd_pass_rows",
            "Rows in one forward pass; a guided picture is two",
            ["stage"],
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )

    def collect(self) -> Iterator[GaugeMetricFamily]:
        held = GaugeMetricFamily(
            "latentd_worker_memory_bytes",
            "What a worker holds of a device",
            labels=["worker", "device"],
        )
        for labels, size in self.held().items():
            held.add_metric(labels, size)
        yield held
