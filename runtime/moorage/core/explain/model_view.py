"""The models that are loaded, and the engines that could serve one, for showing."""

from collections import Counter, defaultdict

from moorage.core.state.cluster import Cluster
from moorage_protocol.model.inference import ALL_TENANTS
from moorage_protocol.model.views import EngineRow, ModelRow
from moorage_protocol.model.work import resident_key

_NAMED_WORKERS = 4
_PREFIX = resident_key("")


def loaded(cluster: Cluster, scope: str) -> list[ModelRow]:
    """With a `scope`, only those that are loaded for that tenant alone."""
    sizes = defaultdict[tuple[str, str], list[tuple[str, int]]](list)
    turns = Counter[tuple[str, str]]()
    for load in cluster.fleet.loads.values():
        for resident in load.worker.residents if load.worker.phase != "away" else ():
            if resident.key.startswith(_PREFIX) and scope in ("", resident.tenant):
                sizes[resident.key, resident.tenant].append((load.name, resident.size))
        for job in load.jobs.values() if load.engines else ():
            if job.text and job.attempts[-1].placed.route:
                turns[
                    job.work.resident, ALL_TENANTS if job.text.is_shared else job.work.tenant
                ] += 1
    return [
        ModelRow(
            name=key.removeprefix(_PREFIX),
            tenant=tenant,
            workers=tuple(sorted({name for name, _ in replicas})[:_NAMED_WORKERS]),
            replicas=len(replicas),
            memory=sum(size for _, size in replicas),
            turns=turns[key, tenant],
        )
        for (key, tenant), replicas in sorted(sizes.items())
    ]


def engines(cluster: Cluster) -> tuple[EngineRow, ...]:
    """The outside ones, as their workers' probes found them."""
    counts = Counter[tuple[str, str, tuple[str, ...]]]()
    for cls in cluster.fleet.classes.values():
        for offer in cls.report.engines:
            counts[offer.name, offer.format, offer.features] += len(cls.members)
    return tuple(EngineRow(*engine, workers) for engine, workers in sorted(counts.items()))
