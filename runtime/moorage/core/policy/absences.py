"""The policy on workers that are absent: work that one of them could run waits for it."""

from moorage.core.policy import gangs
from moorage.core.policy.eligibility import could_hold, for_gang, preference
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage.core.state.worker_index import WorkerClass
from moorage_protocol.capabilities.matching import match
from moorage_protocol.capabilities.rules import Miss


def capable(cluster: Cluster, job: Job) -> list[WorkerClass]:
    """The known classes, absent workers and all, that could run the job when idle."""
    known, needs = cluster.known, cluster.state.needs[job.work.needs]
    logged = cluster.state.verdicts[job.work.needs]
    classes = [
        cls
        for digest, cls in known.classes.items()
        if not (logged[digest] if digest in logged else match(needs, cls.report))
        if could_hold(cluster, job, cls)
    ]
    classes.sort(key=lambda cls: preference(needs, cls))
    return for_gang(known, needs, classes) if job.work.gang else classes


def judge(cluster: Cluster, job: Job) -> tuple[bool, Miss | None]:
    """Whether the known workers could run it, and what a gang lacks."""
    classes = capable(cluster, job)
    if not job.work.gang:
        return bool(classes), None
    miss = gangs.too_few(cluster.known, job, classes)
    return miss is None, miss


def is_here(cluster: Cluster, name: str) -> bool:
    return name in cluster.state.workers and cluster.state.workers[name].phase != "away"


def awaited(cluster: Cluster, job: Job) -> list[str]:
    """The workers that could run it and are away or absent, if too few others could."""
    gone, lacking = [], job.work.gang.size if job.work.gang else 1
    for name in (name for cls in capable(cluster, job) for name in cls.members):
        if not is_here(cluster, name):
            gone += [] if cluster.known.loads[name].worker.offer.node else [name]
        elif not (lacking := lacking - 1):
            return []
    return sorted(gone)
