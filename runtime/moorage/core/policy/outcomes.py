"""Deciding whether a job can run, that it is over, and what that means for its dependents."""

from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from moorage.core.policy import absences, engine_gangs, gangs, pool_offers
from moorage.core.policy.eligibility import capable, could_hold, granted
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage_protocol import limits
from moorage_protocol.capabilities.launch_checks import validate
from moorage_protocol.capabilities.matching import match, offered_to
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.model import events as e
from moorage_protocol.model.ranges import Entry
from moorage_protocol.model.work import Outcome
from moorage_protocol.record import Pairs, digest_of

Decisions = Iterator[Entry]
CANCELLED = Outcome("cancelled")
CLOSED = Outcome("succeeded")


def verdicts(cluster: Cluster, cause: int, needs: str) -> Decisions:
    """On each class of workers that these needs have not met yet."""
    state = cluster.state
    for report in sorted(cluster.fleet.classes.keys() - state.verdicts[needs].keys()):
        wanted, offered = state.needs[needs], state.reports[report]
        if wanted.kernel is None:
            yield e.Verdict(cause, needs, report, match(wanted, offered))
            continue
        more, stamp = validate(wanted.kernel, offered_to(wanted, offered), state.stamps)
        misses = tuple(dict.fromkeys(match(replace(wanted, kernel=None), offered) + more))
        yield e.Verdict(cause, needs, report, misses, stamp, stamp in state.stamps)


def refusal(cluster: Cluster, job: Job) -> Outcome | None:
    """The outcome of a job that no known worker could ever run."""
    work = job.work
    if work.wait or work.traits.runs_in_parent or (work.service and job.attempts):
        return None
    miss = None
    if job.text and (holder := engine_gangs.standing_in(cluster, job)) is not job:
        if absences.capable(cluster, job):
            return refusal(cluster, holder)
    elif work.gang:
        if (miss := gangs.too_few(cluster.fleet, job, capable(cluster, job))) is None:
            return None
    else:
        classes = granted(cluster, work.needs)
        if classes and not (work.memory or work.cpus or work.host_memory or job.text):
            return None
        for cls in reversed(classes):
            if could_hold(cluster, job, cls):
                return None
    if cluster.state.absent:
        could_run, miss = absences.judge(cluster, job)
        if could_run:
            return None
    if cluster.state.pools and pool_offers.able(cluster, job):
        return None
    sizes = ((digest, len(cls.members)) for digest, cls in cluster.known.classes.items())
    return Outcome("refused", fleet=tuple(sorted(sizes)), miss=miss)


def renegotiate(
    cluster: Cluster, cause: int, job: Job, needs: Needs, passed_over: Pairs = ()
) -> Decisions:
    if needs != cluster.state.needs[job.work.needs]:
        if (digest := digest_of(needs)) not in cluster.state.needs:
            yield e.NeedsDerived(cause, digest, needs)
        yield e.Negotiated(cause, job.work.id, digest, passed_over)
        yield from verdicts(cluster, cause, digest)


def _has_too_many(cluster: Cluster, job_id: str, so_far: int) -> bool:
    """A chat's turns could be placed after its end, so they always end with it."""
    calls, count = cluster.sessions.calls.get(job_id), len(cluster.dependents.of.get(job_id, ()))
    if not cluster.state.parameters.bounds_decisions or (calls and cluster.state.jobs[job_id].text):
        return False
    count += len(calls.all) if calls else 0
    return count > 0 and so_far + count > limits.DECISIONS


def finish(cluster: Cluster, cause: int, job_id: str, outcome: Outcome) -> Decisions:
    """Finish a job, and release or fail those that wait for it."""
    if job_id not in cluster.dependents.of and job_id not in cluster.sessions.calls:
        yield e.JobFinished(cause, job_id, outcome)
        return
    jobs = cluster.state.jobs
    finishing, doomed = deque([(job_id, outcome)]), set[str]()
    while finishing:
        job_id, outcome = finishing.popleft()
        if job_id not in jobs:  # It depended on two jobs that failed.
            continue
        if _has_too_many(cluster, job_id, cluster.state.seq - cause + len(finishing)):
            yield e.DependentsPostponed(cause, job_id)
            yield e.JobFinished(cause, job_id, outcome)
            continue
        dependents = list(cluster.dependents.of.get(job_id, ()))
        unmade = Outcome("failed", dependency=job_id)
        finishing += ((call.work.id, unmade) for call in cluster.sessions.calls_of(job_id))
        yield e.JobFinished(cause, job_id, outcome)
        for dependent in dependents:
            if outcome.state != "succeeded" and not jobs[dependent].work.tolerates(job_id):
                doomed.add(dependent)
                finishing.append((dependent, unmade))
            elif not jobs[dependent].waiting_for and dependent not in doomed:
                yield e.Queued(cause, dependent)
