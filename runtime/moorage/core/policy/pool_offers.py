"""What a pool's workers could run."""

from collections import Counter

from msgspec.structs import replace

from moorage.core.policy import engine_sizing
from moorage.core.policy.eligibility import Demand, holding, shortfalls
from moorage.core.state.buckets import Shape
from moorage.core.state.cluster import Cluster
from moorage.core.state.pools import PoolState
from moorage.core.state.records import Job
from moorage_protocol.capabilities.matching import match, match_amounts
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.format.units import show_bytes
from moorage_protocol.model.work import Gang, gang_of

_DECLARED = "gpu", "gpu_model", "gpu_models", "labels"
_OF_CARD = "compute_capability", "shared_memory", "f16", "bf16", "f64", "tensor_ops"
_ANY = 1 << 60


def report_of(known: PoolState) -> Report:
    """Until a worker has reported, an amount that was not declared is taken to suffice."""
    if known.found:
        return known.found
    offers = known.pool.offers
    host_memory = offers.host_memory or _ANY
    device = replace(offers.device, memory=offers.device.memory or host_memory)
    return replace(offers, device=device, cpus=offers.cpus or _ANY, host_memory=host_memory)


def _declared(needs: Needs, offers: Report) -> Needs:
    """The others, such as software, are known only once a worker has reported."""
    is_known = not offers.device.gpu or offers.device.compute_capability != (0, 0)
    kept = replace(Needs(), **{n: getattr(needs, n) for n in _DECLARED + _OF_CARD * is_known})
    return kept.replace(gpu=True) if needs.cuda else kept


def demand(cluster: Cluster, job: Job, report: Report) -> Demand:
    """What the job would reserve on each of its workers."""
    work = job.work
    if (text := job.text) and text.engine:
        plan = engine_sizing.plan_for(cluster.state.models[text.model], text.serving, report)
        return Demand("share", plan.memory, text.serving.cpus, plan.host_memory)
    hold, cpus = (None, 0) if text else holding(cluster, Shape.of(job), report)
    return Demand(hold, work.memory, cpus, work.host_memory)


def _misses(
    cluster: Cluster, needs: Needs, gang: Gang | None, known: PoolState
) -> tuple[Miss, ...]:
    """But for amounts that one worker lacks."""
    pool, report = known.pool, report_of(known)
    found = match(needs.static() if known.found else _declared(needs, report), report)
    if not known.most:
        found += (Miss("nodes", "1", "0"),)
    elif gang:
        gpus = [cls.report.device.gpu for cls in cluster.known.classes.values()]
        gpus += (each.pool.offers.device.gpu for each in cluster.state.pools.values())
        if report.device.gpu != (any(gpus) and needs.gpu is not False):
            found += (Miss("gpu"),)
        each = [pool.workers, report.cpus // needs.cpus if needs.cpus else pool.workers]
        each += [report.host_memory // needs.host_memory] if needs.host_memory else []
        if (most := min(each) * (1 if gang.same_host else known.most)) < gang.size:
            found += (Miss(f"gpus{' on one host' * gang.same_host}", str(gang.size), str(most)),)
    elif known.found and known.available < needs.memory <= report.device.memory:
        found += (Miss("free memory", show_bytes(needs.memory), show_bytes(known.available)),)
    return found


def misses(cluster: Cluster, job: Job, known: PoolState) -> tuple[Miss, ...]:
    """Why the pool could not run the job, even with all of its nodes."""
    found = _misses(cluster, cluster.state.needs_of(job.work), job.work.gang, known)
    return found + shortfalls(cluster.state, job, report_of(known))


def misses_of_needs(cluster: Cluster, needs: Needs, known: PoolState) -> tuple[Miss, ...]:
    return _misses(cluster, needs, gang_of(needs), known) + match_amounts(needs, report_of(known))


def able(cluster: Cluster, job: Job) -> list[PoolState]:
    return [known for known in cluster.state.pools.values() if not misses(cluster, job, known)]


def may_grow_for(cluster: Cluster, job: Job) -> bool:
    """Whether further workers may yet come for it."""
    ready = Counter(node.pool for node in cluster.state.nodes.values() if node.phase == "ready")
    return any(ready[known.pool.name] < known.most for known in able(cluster, job))
