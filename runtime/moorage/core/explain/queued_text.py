"""What `explain` says about a job in the queue, and about the policy's part in an attempt."""

import heapq
from collections.abc import Iterator

from moorage.core.explain import pool_text, suspension_text
from moorage.core.policy import absences, eligibility, engine_sizing, gangs, quotas
from moorage.core.policy.placement.queue_order import heads, order_of
from moorage.core.state.buckets import Shape
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Attempt, Job
from moorage.core.state.tenant_usage import WHOLE
from moorage.core.state.worker_index import Load
from moorage_protocol.format.units import show_bytes, show_seconds
from moorage_protocol.model.explanations import ending_text, plural
from moorage_protocol.model.work import ON_DEVICE

_LISTED = 5
_ABSENT = {
    "rejoining": "has not rejoined since the coordinator started",
    "leaving": "is shutting down",
    "away": "is away",
}


def some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def _obstacle(cluster: Cluster, job: Job, load: Load) -> str:
    """What keeps a capable worker from starting the job now."""
    work, worker, report = job.work, load.worker, load.cls.report
    hold, cpus = eligibility.holding(cluster, Shape.of(job), report)
    if worker.phase != "present":
        return _ABSENT[worker.phase]
    if worker.drained:
        return "is drained; `moorage drain --undo` ends that"
    if worker.quarantine:
        return f"is quarantined: {worker.quarantine}"
    if load.name == eligibility.avoided(cluster, job):
        return "keeps crashing jobs, this one too, so another worker is to try it"
    kept = load.reservation.job if load.reservation else job
    if kept is not job and (hold != "host" or load.host.reserved_cpus):
        return f"is reserved for job {kept.work.id}"
    if eligibility.fits(cluster, job, load) and (not work.gang or gangs.has_memory(job, load)):
        return "is free"
    if spared := suspension_text.sparing(cluster, job, load):
        return spared
    if load.claims and kept is job and not job.reservations and not load.whole:
        return f"is kept for the suspended job {min(load.claims.items())[1].work.id}"
    memory = work.memory
    if (text := job.text) and text.engine:
        if text.engine in load.engines:
            return f"has {plural(load.engines[text.engine].turns, 'turn')} of this model already"
        if eligibility.has_most_replicas(cluster, job, load):
            return f"would be one more than the max_replicas of {text.serving.max_replicas}"
        memory = engine_sizing.plan_for(
            cluster.state.models[text.model], text.serving, report
        ).memory
        hold, cpus = "share", text.serving.cpus
    on_device = (j for j in load.jobs.values() if j.attempts[-1].placed.hold in ON_DEVICE)
    holders = some([f"session {j.work.id}" if j.session else j.work.id for j in on_device])
    outside = f"{show_bytes(report.device.memory - worker.available)} in use outside Moorage"
    if hold != "host" and (load.whole or (hold == "whole" and load.memory_held)):
        return f"is busy with {holders}"
    if hold == "whole" and not gangs.has_memory(job, load):
        return f"has {outside}"
    if hold == "share" and load.free < memory:
        uses = [f"{show_bytes(load.memory_held)} reserved by {holders}"] if load.memory_held else []
        uses += [outside] if worker.available < report.device.memory else []
        return f"has {show_bytes(max(load.free, 0))} free: {'; '.join(uses)}"
    host = load.host
    if not eligibility.host_fits(load, cpus, 0):
        return f"is on a host with {host.cpus + host.reserved_cpus} of {report.cpus} CPUs reserved"
    reserved, total = show_bytes(host.memory + host.reserved_memory), show_bytes(report.host_memory)
    return f"is on a host with {reserved} of {total} of memory reserved"


def _quota(cluster: Cluster, job: Job) -> Iterator[str]:
    tenant = job.work.tenant
    account, classes = cluster.state.accounts[tenant], eligibility.capable(cluster, job)
    if not account.limited or not classes or (job.text and not job.text.engine):
        return
    left, allowance = quotas.headroom_of(cluster, job), account.allowance
    if miss := quotas.beyond(cluster, job):
        yield f"It waits for a higher quota for the tenant {tenant}: {miss}."
    elif not left.suffices(cluster, job) and quotas.UNLIMITED.suffices(cluster, job):
        held = [f"{account.gpus / WHOLE:g} of {allowance.gpus} GPUs"] * (allowance.gpus is not None)
        if allowance.memory is not None:
            held.append(f"{show_bytes(account.memory)} of {show_bytes(allowance.memory)}")
        first = quotas.saving_for(cluster, tenant)
        kept = f", and keeps the rest for job {first.work.id}" if first and first is not job else ""
        yield f"The tenant {tenant} has {' and '.join(held)} of its quota in use{kept}."


def _reservation(cluster: Cluster, job: Job) -> Iterator[str]:
    state = cluster.state
    if gang := job.work.gang:
        where = " on one host" if gang.same_host else ""
        yield f"It starts when {plural(gang.size, 'worker')}{where} can all take it."
    if job.reservations:
        why = "preempts other jobs" if job.reservations[0].event.preempts else "has waited long"
        yield f"It {why}, and has reserved {some(job.reserved_workers)}."
    elif (left := job.time + state.reserve_after_ms - state.time) > 0 and (gang or job.work.memory):
        yield f"In {show_seconds(left / 1000)} it may reserve a worker against later jobs."
    if job.preempted:
        yield f"It was preempted {plural(job.preempted, 'time')}, which cost it no attempt."


def queue_reasons(cluster: Cluster, job: Job, ahead: list[str]) -> Iterator[str]:
    """Also fills `ahead` with the first of the jobs that are in line before this one."""
    if (text := job.text) and text.is_split:
        holder = cluster.engine_jobs.get(text.engine)
        whose = f"job {holder.work.id}" if holder else "a job of its own"
        yield f"It waits for its engine, whose {text.serving.gpus} GPUs {whose} is to hold."
        if holder and holder.phase == "queued":
            yield from queue_reasons(cluster, holder, ahead)
        return
    classes = eligibility.capable(cluster, job)
    total = sum(len(cls.members) for cls in classes)
    yield from list(_quota(cluster, job)) or (_reservation(cluster, job) if total else ())
    miss = gangs.too_few(cluster.fleet, job, classes) if job.work.gang else None
    yield from pool_text.reasons(cluster, job)
    if awaited := absences.awaited(cluster, job):
        yield f"It waits for {some(awaited)} to come back."
        yield "If that will not happen, `moorage retire` has such work refused."
    elif not total and job.to_review:
        yield "It waits for workers that may be starting, and is refused if none can run it."
    elif not total:
        yield "It waits for a worker that can run it to join."
    elif miss:
        yield f"It waits for more workers to join: {miss}."
    listed = [name for cls in classes for name in heapq.nsmallest(_LISTED, cls.members)]
    for name in list(dict.fromkeys(job.reserved_workers + listed))[:_LISTED]:
        yield f"{name} {_obstacle(cluster, job, cluster.fleet.loads[name])}"
    if total > _LISTED:
        yield f"{plural(total - _LISTED, 'more worker')} cannot take it now"
    if prefetch := cluster.state.prefetches.get(job.work.id):
        yield f"Meanwhile {prefetch.worker} fetches its inputs, as far as its cache has room."
    order, earlier, favoured = order_of(cluster, job), [], set()
    for bucket in cluster.queue.all():
        if any(next(heads(cls, [bucket]), None) for cls in classes):
            reached = order_of(cluster, bucket.head)[1]
            orders = (((-j.work.priority, reached, j.seq), j.work.id) for j in bucket.jobs.values())
            earlier += [entry for entry in orders if entry[0] < order]
            favoured |= {bucket.tenant} if reached < order[1] else set()
    if job.work.traits.is_internal:  # Its turns wait for it.
        jobs = cluster.state.jobs
        earlier = [each for each in earlier if not ((t := jobs[each[1]].text) and t.is_split)]
    ahead += (job_id for _, job_id in heapq.nsmallest(_LISTED, earlier))
    if earlier:
        more = ", ..." if len(earlier) > _LISTED else ""
        yield f"{plural(len(earlier), 'queued job')} ahead of it: {', '.join(ahead)}{more}"
    if favoured:
        yield (
            f"At equal priority, {some(sorted(favoured))} goes first: for its weight it has used "
            f"less than the tenant {job.work.tenant}."
        )


def attempt_notes(attempt: Attempt) -> Iterator[str]:
    placed = attempt.placed
    if placed.over:
        yield f"for its weight, its tenant had used less than {placed.over}, which also waited"
    if placed.cached:
        yield f"the worker had {show_bytes(placed.cached)} of its inputs"
    if placed.rule == "gang":
        yield f"its ranks, in order: {', '.join(placed.workers)}"
        for name, ending in (attempt.ranks or {}).items():
            if ending.status not in ("succeeded", "stopped", "returned"):
                yield f"rank {placed.workers.index(name)} on {name} {ending_text(ending)}"
    yield from suspension_text.notes(attempt)
    if attempt.room_for:
        yield f"preempted by job {attempt.room_for}, which has a higher priority"
