"""Prometheus metrics. No label takes a value that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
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
