"""Finding the jobs that can never start, because the jobs that wait for them hold all places."""

from collections.abc import Mapping, Sequence

from moorage.core.policy import absences, pool_offers, quotas
from moorage.core.policy import suspension_costs as costs
from moorage.core.policy.eligibility import Demand, capable, demand
from moorage.core.policy.placement import preemption
from moorage.core.policy.suspension import resuming
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage.core.state.worker_index import Load
from moorage_protocol.model.events import DeadlockFound, Event, StopOrdered


def _has_room(load: Load, wanted: Demand, holders: Sequence[Job]) -> bool:
    """Once all but the `holders` have ended."""
    report, host = load.cls.report, load.worker.offer.host
    here = [(j.attempts[-1].placed.hold, j) for j in holders if j.attempts[-1].ticket in load.jobs]
    near = [job for job in holders if job.attempts[-1].host == host]
    cpus = sum(job.attempts[-1].placed.cpus for job in near) + wanted.cpus
    memory = sum(job.work.host_memory for job in near) + wanted.host_memory
    if (wanted.cpus and cpus > report.cpus) or (wanted.host_memory and memory > report.host_memory):
        return False
    shares = [job.work.memory for hold, job in here if hold == "share"]
    if wanted.hold == "host" or not (shares or any(hold == "whole" for hold, _ in here)):
        return True
    is_shared = wanted.hold == "share" and shares and not report.device.exclusive
    return bool(is_shared) and sum(shares) + wanted.memory <= load.worker.available


class _Search:
    """Supposes that the `stuck` jobs never end, and that all other running ones do."""

    def __init__(self, cluster: Cluster, stuck: set[str]) -> None:
        self._cluster, self._stuck = cluster, stuck
        self._holders = [cluster.state.jobs[job] for job in sorted(stuck)]
        self._by_amounts: dict[object, bool] = {}

    def _lacks_room(self, job: Job) -> bool:
        cluster = self._cluster
        if job.text and job.text.is_split:
            holder = cluster.engine_jobs.get(job.text.engine)
            return bool(holder and holder.phase == "queued" and self._lacks_room(holder))
        work = job.work
        if (job.text and not job.text.engine) or not (classes := capable(cluster, job)):
            return False
        if not quotas.headroom_beside(cluster, work.tenant, self._holders).suffices(cluster, job):
            return True
        if cluster.state.pools and pool_offers.may_grow_for(cluster, job):
            return False
        lacking = work.gang.size if work.gang else 1
        for cls in absences.capable(cluster, job) if cluster.state.absent else classes:
            wanted = demand(cluster, job, cls)
            for name in cls.members:
                load = cluster.fleet.loads.get(name)
                if not (lacking := lacking - (not load or self._can_take(job, load, wanted))):
                    return False
        return True

    def _is_kept_suspended(self, job: Job) -> bool:
        if not ((current := job.attempts[-1].suspension) and current.claims):
            return False
        others = costs.load_of(self._cluster, job).jobs.values()
        ending = [other for other in others if other.work.id not in self._stuck]
        return len(ending) < len(others) and not resuming.fits_again(self._cluster, job, ending)

    def _can_take(self, job: Job, load: Load, wanted: Demand) -> bool:
        is_lent = job.reservations and job.reservations[0].event.preempts
        if (
            not is_lent
            and wanted.hold != "host"
            and any(map(self._is_kept_suspended, load.claims.values()))
        ):
            return False
        return _has_room(load, wanted, self._holders)

    def obstacles(self, job_id: str) -> list[str] | None:
        """The queued or suspended jobs that keep it from ever ending, or None if it will end."""
        jobs, due, seen = self._cluster.state.jobs, [job_id], {job_id}
        found: list[str] | None = None
        while due:
            if not (job := jobs.get(due.pop())):
                continue
            work = job.work
            others = {*(job.waiting_for or ()), work.session} - seen
            seen |= others
            due += sorted(others)
            if work.id in self._stuck:
                found = found or []
            elif job.phase == "running" and self._is_kept_suspended(job):
                return [work.id]
            elif job.phase == "queued" and not work.traits.runs_in_parent:
                engine = job.text and job.text.engine
                key = work.tenant, work.needs, work.memory, work.cpus, work.host_memory, work.gang
                if (key, engine) not in self._by_amounts:
                    self._by_amounts[key, engine] = self._lacks_room(job)
                if self._by_amounts[key, engine]:
                    return [work.id]
        return found


def find(cluster: Cluster, waits: Mapping[str, Sequence[str]]) -> list[DeadlockFound]:
    """`waits` has the running jobs that do nothing until one of the listed jobs ends.

    Only the youngest of those that are stuck is told, since the others can go on once it has ended.
    """
    jobs, stuck = cluster.state.jobs, {job for job in waits if waits[job]}
    while stuck:
        search = _Search(cluster, stuck)
        found = {job: [search.obstacles(other) for other in waits[job]] for job in stuck}
        if free := {job for job in stuck if None in found[job]}:
            stuck = stuck - free
            continue
        for job in sorted(stuck, key=lambda job: -jobs[job].seq):
            if queued := dict.fromkeys(other for each in found[job] for other in each or ()):
                return [DeadlockFound(other, job) for other in queued]
        break
    return []


def way_out(cluster: Cluster, cause: int, found: DeadlockFound) -> list[Event]:
    """Where a suspension is the cause. Otherwise a queued job is refused."""
    job, waiter = cluster.state.jobs[found.job], cluster.state.jobs.get(found.awaited_by)
    if not waiter or waiter.phase != "running":
        return []
    load, memory = costs.load_of(cluster, waiter), costs.HostMemory(cluster, cause)
    if job.phase == "queued":
        if not (load.claims and resuming.is_suited(cluster, job, load)):
            return []
        has_room = _has_room(load, demand(cluster, job, load.cls), [waiter])
        is_allowed = quotas.headroom_of(cluster, job).admits(cluster, job, load.cls)
        return preemption.reserve(cluster, cause, job, [load], memory) * (has_room and is_allowed)
    if waiter.attempts[-1].is_leaving or job.attempts[-1].stopping:
        return []
    if load is costs.load_of(cluster, job) and (
        order := memory.suspend(waiter, "waiting", found.job)
    ):
        return [order]
    return [
        StopOrdered(cause, found.job, job.attempts[-1].ticket, found.awaited_by)
    ] * job.work.preemptible
