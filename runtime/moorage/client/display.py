"""Lists of jobs and workers as tables, for terminals and notebooks."""

import html
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

from moorage_protocol.format.dates import show_time
from moorage_protocol.format.units import show_bytes, show_seconds
from moorage_protocol.model.explanations import model_text
from moorage_protocol.model.views import (
    ActiveJob,
    JobInfo,
    KeyInfo,
    PoolInfo,
    SecretInfo,
    TenantInfo,
    WorkerInfo,
    state_text,
)

T = TypeVar("T")
_NOTEBOOK_ROWS = 50


class Table(list[T]):
    columns: ClassVar[dict[str, Callable[[Any], object]]]

    def rows(self, limit: int | None = None) -> Iterator[list[str]]:
        for item in self[:limit]:
            cells = (column(item) for column in self.columns.values())
            yield ["-" if cell in (None, "") else str(cell) for cell in cells]

    def _repr_html_(self) -> str:
        lines = ["".join(f"<th>{head}</th>" for head in self.columns)]
        for row in self.rows(_NOTEBOOK_ROWS):
            lines.append("".join(f"<td>{html.escape(cell)}</td>" for cell in row))
        more = f"and {len(self) - _NOTEBOOK_ROWS} more" if len(self) > _NOTEBOOK_ROWS else ""
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>{more}"


class Jobs(Table[JobInfo]):
    columns: ClassVar = {
        "job": lambda job: job.id,
        "name": lambda job: job.name if job.index is None else f"{job.name}[{job.index}]",
        "state": state_text,
        "user": lambda job: job.user,
        "submitted": lambda job: show_time(job.submitted),
        "elapsed": lambda job: None if job.seconds is None else show_seconds(job.seconds),
        "priority": lambda job: job.priority,
        "needs": lambda job: job.needs,
        "expires": lambda job: (
            "unfetched" if job.unfetched else job.expires and show_time(job.expires)
        ),
        "worker": lambda job: job.worker and model_text(job.worker, job.simulated),
        "tags": lambda job: ",".join(job.tags),
        "note": lambda job: job.address or job.cause,
    }


class Workers(Table[WorkerInfo]):
    columns: ClassVar = {
        "worker": lambda w: w.id,
        "state": lambda w: w.state,
        "device": lambda w: model_text(w.model, w.simulated),
        "memory": lambda w: show_bytes(w.memory),
        "free": lambda w: show_bytes(max(w.available - w.reserved, 0)),
        "jobs": lambda w: len(w.jobs),
        "resident": lambda w: ", ".join(resident.key for resident in w.residents),
        "labels": lambda w: ", ".join("=".join(filter(None, pair)) for pair in w.report.labels),
        "note": lambda w: w.quarantine or (w.reserved_for and f"reserved for {w.reserved_for}"),
    }


def _of(held: str, most: int | None, show: Callable[[int], str] = str) -> str:
    return held if most is None else f"{held} of {show(most)}"


def _storage(tenant: TenantInfo) -> str | None:
    if (most := tenant.allowance.storage) is None:
        return None
    return (
        show_bytes(most)
        if tenant.stored is None
        else _of(show_bytes(tenant.stored), most, show_bytes)
    )


def _suspends(tenant: TenantInfo) -> str:
    terms = {"slice": tenant.allowance.time_slice_ms, "idle": tenant.allowance.suspend_idle_ms}
    return ", ".join(f"{name} {show_seconds(ms / 1000)}" for name, ms in terms.items() if ms)


class Tenants(Table[TenantInfo]):
    columns: ClassVar = {
        "tenant": lambda t: t.name,
        "weight": lambda t: t.allowance.weight,
        "gpus": lambda t: _of(f"{t.gpus:g}", t.allowance.gpus),
        "memory": lambda t: _of(show_bytes(t.memory), t.allowance.memory, show_bytes),
        "queued": lambda t: _of(str(t.waiting), t.allowance.queued),
        "priority": lambda t: None if (most := t.allowance.priority) is None else f"up to {most}",
        "max time": lambda t: (most := t.allowance.max_time_ms) and show_seconds(most / 1000),
        "storage": _storage,
        "suspends": _suspends,
        "level": lambda t: f"{t.used / t.allowance.weight:.0f}",
    }


def _nodes(pool: PoolInfo) -> str:
    counts = Counter(node.state for node in pool.nodes)
    return ", ".join(f"{count} {state}" for state, count in counts.items()) or "0"


class Pools(Table[PoolInfo]):
    columns: ClassVar = {
        "pool": lambda p: p.name,
        "provider": lambda p: p.provider,
        "node": lambda p: f"{p.workers} x {p.model}",
        "nodes": _nodes,
        "bounds": lambda p: f"{p.min} to {p.max}",
        "price": lambda p: f"{p.price:g}",
        "cost": lambda p: f"{p.cost:.2f}",
        "note": lambda p: p.problem and f"{'backs off' if p.until else 'has failed'}: {p.problem}",
    }


class Sessions(Table[JobInfo]):
    columns: ClassVar = {
        "session": Jobs.columns["job"],
        **{column: Jobs.columns[column] for column in ("name", "user", "worker")},
        "state": lambda job: job.cause if job.state == "succeeded" else state_text(job),
        "recovery": lambda job: "chat" if job.kind == "chat" else job.session.recovery,
        "generation": lambda job: job.session.generation,
        "steps": lambda job: job.session.steps,
        "checkpoint": lambda job: job.session.checkpoint_step,
        "pending": lambda job: job.session.pending_calls,
        "active": lambda job: show_time(job.session.last_active),
    }


class KeyList(Table[KeyInfo]):
    columns: ClassVar = {
        "key": lambda key: key.name,
        "role": lambda key: key.role,
        "tenant": lambda key: key.tenant,
        "created": lambda key: f"{show_time(key.created)} by {key.by}",
        "revoked": lambda key: key.revoked and f"{show_time(key.revoked)} by {key.revoked_by}",
        "public": lambda key: key.public[:16],
        "note": lambda key: "" if key.confirmed or key.revoked else "not confirmed",
    }


class SecretList(Table[SecretInfo]):
    columns: ClassVar = {
        "secret": lambda secret: secret.name,
        "tenant": lambda secret: secret.tenant,
        "set": lambda secret: f"{show_time(secret.changed)} by {secret.by}",
    }


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _now_and_peak(now: int, peak: int) -> str:
    return f"{show_bytes(now)} / {show_bytes(peak)}" if peak else ""


def _energy(job: ActiveJob) -> str | None:
    joules = job.activity.usage.energy_joules
    return None if joules is None else f"{joules / 3600:,.1f} Wh"


class ActiveJobs(Table[ActiveJob]):
    columns: ClassVar = {
        "job": lambda job: job.job,
        "name": lambda job: job.name,
        "user": lambda job: job.user,
        "tenant": lambda job: job.tenant,
        "worker": lambda job: model_text(job.worker, job.simulated),
        "state": lambda job: job.state,
        "time": lambda job: show_seconds(round(job.seconds)),
        "idle": lambda job: show_seconds(s) if (s := int(job.activity.idle_seconds)) > 1 else "",
        "gpu": lambda job: _percent(job.activity.gpu_utilization),
        "device / peak": lambda job: _now_and_peak(
            job.activity.device_memory, job.activity.usage.peak_device_memory
        ),
        "cpus": lambda job: f"{job.activity.cpus:.1f}",
        "cpu time": lambda job: show_seconds(job.activity.usage.cpu_seconds),
        "host / peak": lambda job: _now_and_peak(
            job.activity.host_memory, job.activity.usage.peak_host_memory
        ),
        "energy": _energy,
    }
