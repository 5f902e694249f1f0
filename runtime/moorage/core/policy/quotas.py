"""The policy on quotas: what a tenant may still take, and what it is refused."""

from collections.abc import Iterable
from typing import NamedTuple

from moorage.core.policy import absences, engine_gangs, gangs, pool_offers
from moorage.core.policy import suspension_costs as costs
from moorage.core.policy.eligibility import capable, demand
from moorage.core.policy.future_capacity import will_have_room
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job, TenantUsage
from moorage.core.state.tenant_usage import WHOLE, amounts, held, reserved_by
from moorage.core.state.worker_index import Fleet, WorkerClass
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.format.units import show_bytes

_ANY = 1 << 80


def _are_enough(fleet: Fleet, job: Job, classes: list[WorkerClass]) -> bool:
    return bool(classes) and not (job.work.gang and gangs.too_few(fleet, job, classes))


class Headroom(NamedTuple):
    gpus: int = _ANY
    """In thousandths."""
    memory: int = _ANY

    def share(self, device: int) -> int:
        """The largest share of such a device."""
        return min(self.memory, ((self.gpus + 1) * device - 1) // WHOLE) if self.gpus > 0 else 0

    def admits(self, cluster: Cluster, job: Job, cls: WorkerClass) -> bool:
        if self is UNLIMITED:
            return True
        wanted = demand(cluster, job, cls)
        gpus, memory = amounts(job, wanted.hold, wanted.memory, cls.report.device.memory)
        return not gpus or (gpus <= self.gpus and memory <= self.memory)

    def classes(self, cluster: Cluster, job: Job) -> list[WorkerClass]:
        return [cls for cls in capable(cluster, job) if self.admits(cluster, job, cls)]

    def suffices(self, cluster: Cluster, job: Job) -> bool:
        return _are_enough(cluster.fleet, job, self.classes(cluster, job))

    def without(self, cluster: Cluster, jobs: Iterable[Job]) -> "Headroom":
        """Once these of its running jobs have ended."""
        gpus, memory = self
        for job in jobs:
            more = held(cluster.state, job, job.attempts[-1])
            gpus, memory = gpus + more[0], memory + more[1]
        return Headroom(gpus, memory)


UNLIMITED = Headroom()
_NOTHING = Headroom(0, 0)


def _beside(account: TenantUsage, gpus: int, memory: int) -> Headroom:
    allowance = account.allowance
    return Headroom(
        _ANY if allowance.gpus is None else allowance.gpus * WHOLE - gpus,
        _ANY if allowance.memory is None else allowance.memory - memory,
    )


def headroom_beside(cluster: Cluster, tenant: str, jobs: Iterable[Job]) -> Headroom:
    """If only these of the running jobs held anything."""
    own = [held(cluster.state, job, job.attempts[-1]) for job in jobs if job.work.tenant == tenant]
    gpus, memory = sum(each[0] for each in own), sum(each[1] for each in own)
    return _beside(cluster.state.accounts[tenant], gpus, memory)


def _could_start(cluster: Cluster, job: Job) -> bool:
    """Beside the services and sessions that there are, in its tenant's quota and on the workers."""
    account = cluster.state.accounts[job.work.tenant]
    for classes in gangs.tiers(job, _beside(account, *account.lasting).classes(cluster, job)):
        loads = (
            load
            for cls in classes
            for _, name in cls.listed().hosts
            if will_have_room(load := cluster.fleet.loads[name], demand(cluster, job, cls))
        )
        if gang := job.work.gang:
            if len(gangs.gather(job, loads, gangs.whole_host)) == gang.size:
                return True
        elif next(loads, None):
            return True
    return False


def _find_saving(cluster: Cluster, tenant: str) -> Job | None:
    state, account = cluster.state, cluster.state.accounts[tenant]
    buckets = cluster.queue.tenants.get(tenant, {}).values()
    heads = (
        bucket.head for bucket in buckets if bucket.shape.engine != "" and not bucket.shape.reserved
    )
    for job in sorted(heads, key=lambda job: job.rank):
        if job.text and job.text.is_split:
            continue
        if state.time - job.time < state.reserve_after_ms:
            return None
        if _beside(account, account.gpus, account.memory).suffices(cluster, job):
            return None
        if _could_start(cluster, job):
            return job
    return None


def saving_for(cluster: Cluster, tenant: str) -> Job | None:
    """The tenant's first job, if it has waited long and only lacks quota that its others hold."""
    now = cluster.state.seq, cluster.state.time
    if (known := cluster.saving.get(tenant)) is None or known[0] != now:
        known = cluster.saving[tenant] = now, _find_saving(cluster, tenant)
    return known[1]


def is_outranked(cluster: Cluster, job: Job) -> bool:
    """Of a suspended job: whether its tenant's quota goes to a queued one first."""
    own = cluster.queue.tenants.get(job.work.tenant, {}).values()
    has_higher = any(bucket.head.work.priority > job.work.priority for bucket in own)
    return has_higher and not costs.is_overdue(cluster, job)


def _is_owed(cluster: Cluster, tenant: str) -> bool:
    """Whether its quota is saved for a suspended job, which only lacks what its others hold."""
    account = cluster.state.accounts[tenant]
    left = _beside(account, *account.lasting)
    for job in cluster.fleet.unclaimed.values():
        if job.work.tenant == tenant and not is_outranked(cluster, job):
            gpus, memory = held(cluster.state, job, job.attempts[-1])
            if not account.lasting[0] or (gpus <= left.gpus and memory <= left.memory):
                return True
    return False


def headroom(cluster: Cluster, tenant: str) -> Headroom:
    account = cluster.state.accounts[tenant]
    if not account.limited:
        return UNLIMITED
    if account.ahead:  # They are from before its quota, hold an unknown amount, and end soon.
        return _NOTHING
    if saving_for(cluster, tenant) or (cluster.fleet.unclaimed and _is_owed(cluster, tenant)):
        return _NOTHING
    return _beside(account, account.gpus, account.memory)


def headroom_of(cluster: Cluster, job: Job) -> Headroom:
    """What a job has reserved is counted already, and is its own to use."""
    account = cluster.state.accounts[job.work.tenant]
    if account.ahead or not (account.limited and job.reservations):
        return headroom(cluster, job.work.tenant)
    gpus, memory = reserved_by(job)
    return _beside(account, account.gpus - gpus, account.memory - memory)


def admits_again(cluster: Cluster, job: Job) -> bool:
    """For a suspended job. A quota that has become too low for it alone does not strand it."""
    account = cluster.state.accounts[job.work.tenant]
    left = _beside(account, account.gpus, account.memory)
    gpus, memory = held(cluster.state, job, job.attempts[-1])
    if account.limited and gpus and account.ahead:
        return False
    return not (gpus and account.gpus) or (gpus <= left.gpus and memory <= left.memory)


def beyond(cluster: Cluster, job: Job) -> Miss | None:
    """The quota that the job exceeds by itself, wherever it could run."""
    account = cluster.state.accounts[job.work.tenant]
    if not account.limited or (job.text and not job.text.model) or job.work.traits.runs_in_parent:
        return None
    most, job = _beside(account, 0, 0), engine_gangs.standing_in(cluster, job)
    classes = (absences.capable if cluster.state.absent else capable)(cluster, job)
    admitted = [cls for cls in classes if most.admits(cluster, job, cls)]
    if _are_enough(cluster.known, job, admitted):
        return None
    wants = [
        (pool_offers.demand(cluster, job, report), report)
        for report in map(pool_offers.report_of, pool_offers.able(cluster, job))
    ]
    if _are_enough(cluster.known, job, classes):
        cls = next(cls for cls in classes if cls not in admitted)
        wants.insert(0, (demand(cluster, job, cls), cls.report))
    taken = [amounts(job, want.hold, want.memory, report.device.memory) for want, report in wants]
    if not taken or any(not g or (g <= most.gpus and m <= most.memory) for g, m in taken):
        return None
    gpus, memory = taken[0]
    if gpus > most.gpus:
        return Miss("quota of GPUs", f"{gpus / WHOLE:g}", str(account.allowance.gpus))
    return Miss("quota of memory", show_bytes(memory), show_bytes(most.memory))


def at_submission(cluster: Cluster, job: Job) -> Miss | None:
    account, work = cluster.state.accounts[job.work.tenant], job.work
    allowance = account.allowance
    if work.traits.is_internal:  # The jobs that it is for were admitted.
        return None
    if allowance.queued is not None:
        engines = (each for each in cluster.engine_jobs.values() if each.phase == "queued")
        waiting = account.waiting - sum(each.work.tenant == work.tenant for each in engines)
        if waiting > allowance.queued:
            return Miss("quota of queued jobs", str(waiting), str(allowance.queued))
    if allowance.priority is not None and work.priority > allowance.priority and not work.session:
        return Miss("quota of priority", str(work.priority), str(allowance.priority))
    return beyond(cluster, job) if account.limited and not work.wait else None
