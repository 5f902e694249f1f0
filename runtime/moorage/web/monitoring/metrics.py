"""Prometheus metrics. Only those of running attempts, which are bounded, name a job."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.web.openai.keep_warm import WarmModel
from moorage.web.openai.traffic import Traffic
from moorage.web.status_cache import Count
from moorage_protocol.model.usage import Activity
from moorage_protocol.model.views import (
    FINAL_STATES,
    JOB_STATES,
    ActiveJob,
    TenantInfo,
    WorkerInfo,
    WorkerState,
)

_WORKER_STATES = [state for literal in get_args(WorkerState) for state in get_args(literal)]
_MOST_TENANTS = 100
_OTHERS = "(others)"
_MOST_ATTEMPTS = 1000
_OF_ATTEMPTS: dict[str, tuple[str, Callable[[Activity], float | None]]] = {
    "gpu_utilization": ("Of its GPU now, from 0 to 1.", lambda now: now.gpu_utilization),
    "idle_seconds": (
        "Since it last used its GPU, or without one a CPU.",
        lambda now: now.idle_seconds,
    ),
    "cpu_seconds": ("So far.", lambda now: now.usage.cpu_seconds),
    "peak_host_memory_bytes": ("So far.", lambda now: now.usage.peak_host_memory),
    "peak_device_memory_bytes": ("So far.", lambda now: now.usage.peak_device_memory),
    "energy_joules": ("Of its GPU, so far.", lambda now: now.usage.energy_joules),
}


def _gauge(name: str, text: str, label: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(f"moorage_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _workers(workers: Sequence[WorkerInfo]) -> Iterator[Metric]:
    states = Counter(worker.state for worker in workers)
    yield _gauge("workers", "Workers.", "state", {state: states[state] for state in _WORKER_STATES})
    memory = Counter[tuple[str, str, str]]()
    for worker in workers:
        if worker.state != "away":
            device = worker.model, str(worker.simulated).lower()
            memory[*device, "total"] += worker.memory
            memory[*device, "available"] += worker.available
            memory[*device, "reserved"] += worker.reserved
            memory[*device, "resident"] += sum(resident.size for resident in worker.residents)
    family = GaugeMetricFamily(
        "moorage_device_memory_bytes",
        "Summed over the workers with each model of device.",
        labels=["device", "simulated", "kind"],
    )
    for labels, size in memory.items():
        family.add_metric(labels, size)
    yield family


def _tenants(tenants: Sequence[TenantInfo]) -> Iterator[Metric]:
    busiest = heapq.nlargest(_MOST_TENANTS, tenants, key=lambda t: (t.gpus, t.waiting))
    named = {tenant.name for tenant in busiest}
    for name, field, text in (
        ("tenant_gpus", "gpus", "Devices that a tenant holds or has reserved."),
        ("tenant_memory_bytes", "memory", "Device memory that a tenant holds or has reserved."),
        ("tenant_waiting_jobs", "waiting", "A tenant's jobs that wait."),
    ):
        values: dict[str, float] = {}
        for tenant in tenants:
            label = tenant.name if tenant.name in named else _OTHERS
            values[label] = values.get(label, 0) + getattr(tenant, field)
        yield _gauge(name, text, "tenant", values)


def _attempts(active: Sequence[ActiveJob]) -> Iterator[Metric]:
    """Those that hold a GPU come first, and then those that have run longest."""
    shown = heapq.nlargest(_MOST_ATTEMPTS, active, key=lambda row: (row.holds_gpu, row.seconds))
    for name, (text, read) in _OF_ATTEMPTS.items():
        labels = ["job_id", "tenant", "user", "worker"]
        family = GaugeMetricFamily(f"moorage_attempt_{name}", text, labels=labels)
        for row in shown:
            if (value := read(row.activity)) is not None:
                family.add_metric([row.job, row.tenant, row.user, row.worker], value)
        yield family


class _Cluster(Collector):
    def __init__(self, count: Count | None, warm_models: Sequence[WarmModel]) -> None:
        self._count, self._warm_models = count, warm_models

    def collect(self) -> Iterator[Metric]:
        up = self._count is not None
        yield GaugeMetricFamily("moorage_coordinator_up", "1 if the coordinator answers.", int(up))
        if self._count is None:  # A gap in the graphs is truer than the last figures.
            return
        status, workers, tenants, active = self._count
        yield GaugeMetricFamily("moorage_epoch", "Starts of the coordinator.", status.epoch)
        yield CounterMetricFamily("moorage_log_events", "The length of the log.", status.events)
        if status.bucket:
            is_up = not status.bucket_problem
            yield GaugeMetricFamily("moorage_bucket_up", "Whether the bucket answers.", is_up)
        yield _gauge("jobs", "Unfinished jobs.", "state", {s: status.jobs[s] for s in JOB_STATES})
        finished = CounterMetricFamily("moorage_jobs_finished", "Outcomes.", labels=["state"])
        for state in FINAL_STATES:
            finished.add_metric([state], status.jobs[state])
        yield finished
        yield from _workers(workers)
        yield from _tenants(tenants)
        yield from _attempts(active)
        loaded = GaugeMetricFamily(
            "moorage_model_loaded", "1 if a model to keep loaded is.", labels=["model", "tenant"]
        )
        for model in self._warm_models:
            loaded.add_metric([model.served.alias, model.tenant], model.is_loaded(workers))
        yield loaded


def render(count: Count | None, warm_models: Sequence[WarmModel], traffic: Traffic) -> bytes:
    return generate_latest(_Cluster(count, warm_models)) + generate_latest(traffic.registry)
