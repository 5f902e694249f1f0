"""Submitting the jobs that hold the GPUs of split engines, and cancelling those in the way."""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage.core.policy import engine_gangs, quotas
from moorage.core.policy.eligibility import capable, demand
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage_protocol.ids import new_id
from moorage_protocol.model import events as e
from moorage_protocol.payloads.payload_store import PayloadFiles


def concerns(job: Job) -> bool:
    """Whether something may be due, when this job has been queued or has finished."""
    return job.work.traits.is_internal or bool(job.text and job.text.is_split)


def _is_idle_and_in_the_way(cluster: Cluster, held: Job) -> bool:
    """Of a more urgent job, or of one that has waited long. Loading again may take minutes."""
    state, load = cluster.state, cluster.fleet.loads.get(held.attempts[-1].placed.workers[0])
    if not load or held.work.code in load.engines:
        return False
    for job in (bucket.head for bucket in cluster.queue.all() if bucket.shape.engine != ""):
        is_due = job.work.priority > held.work.priority
        is_due |= state.time - job.time >= state.reserve_after_ms
        if is_due and load.cls in capable(cluster, job):
            own = [held] * (job.work.tenant == held.work.tenant)
            left = quotas.headroom_of(cluster, job).without(cluster, own)
            wants_device = demand(cluster, job, load.cls).hold in ("whole", "share")
            if wants_device and left.suffices(cluster, job):
                return True
    return False


def _is_overdue(cluster: Cluster, held: Job) -> bool:
    most = cluster.accounts.allowance_of(held.work.tenant).max_time_ms or 0
    return held.phase == "running" and 0 < most <= cluster.state.time - held.attempts[-1].time


def _must_go(cluster: Cluster, held: Job, turn: Job | None) -> bool:
    if held.phase == "queued":  # Another takes its place if the priority has changed.
        return not turn or turn.work.priority != held.work.priority
    if held.cancelling:
        return False
    return _is_overdue(cluster, held) or (not turn and _is_idle_and_in_the_way(cluster, held))


def due(cluster: Cluster) -> Iterator[tuple[e.Event, bytes | None]]:
    """Each fact with its payload. Record it before taking the next."""
    turns = engine_gangs.waiting_turns(cluster)
    for engine, held in list(cluster.engine_jobs.items()):
        if _must_go(cluster, held, turns.get(engine)):
            yield e.CancelRequested(held.work.id, "moorage"), None
    for engine, turn in turns.items():
        if engine not in cluster.engine_jobs and turn.phase == "queued":
            ref, data = PayloadFiles.inline([b""])
            work = replace(
                engine_gangs.engine_work(cluster, turn), id=new_id(), input=ref, wait=True
            )
            yield e.JobSubmitted(work), data
