"""Why a job waits, ran where it did, or cannot run: worked out from the state on request."""

import functools
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from moorage.core.explain import chat_text, pool_text, session_text, suspension_text
from moorage.core.explain.queued_text import attempt_notes, queue_reasons, some
from moorage.core.policy import absences, eligibility, gangs, pool_offers
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Attempt, Job, State, TenantUsage, is_building, state_of
from moorage.core.state.tenant_usage import WHOLE
from moorage.core.state.worker_index import Load
from moorage_protocol.capabilities.matching import match, match_amounts
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.format.units import show_seconds
from moorage_protocol.model.explanations import ending_text, plural
from moorage_protocol.model.usage import Usage, total
from moorage_protocol.model.views import (
    AttemptInfo,
    ClassVerdict,
    Explanation,
    JobInfo,
    TenantInfo,
    WorkerInfo,
    WorkerState,
    state_text,
)
from moorage_protocol.model.work import WAITING, Outcome, Ref, Work, gang_of

_ADVICE = "Lower the needs, add a worker, or submit with wait=True (--wait)."
_KERNEL_ADVICE = "Change the launch or the kernel, or use a GPU that can run it."
_DEADLOCK_ADVICE = (
    'Have the waiting job hold less: needs="cpu,cpus=1" holds no worker, and needs="memory=..." '
    "only a share of one. Or submit with after=, and do not wait."
)
_QUOTA_ADVICE = "`moorage tenants` shows the quotas, and an operator can raise them."


def worker_info(load: Load) -> WorkerInfo:
    worker, device = load.worker, load.cls.report.device
    state: WorkerState = worker.phase
    if state == "present" and not worker.takes_work:
        state = "quarantined" if worker.quarantine else "draining" if load.attempts else "drained"
    return WorkerInfo(
        id=load.name,
        state=state,
        host=worker.offer.host,
        pid=worker.offer.pid,
        model=device.model,
        simulated=device.simulated,
        gpu=worker.offer.gpu,
        memory=device.memory,
        available=worker.available,
        reserved=worker.available if load.whole else load.memory_held,
        jobs=tuple(j.work.id for j in load.attempts.values() if not j.work.traits.runs_in_parent),
        residents=worker.residents,
        report=load.cls.report,
        reserved_for=load.reservation.job.work.id if load.reservation else None,
        quarantine=worker.quarantine,
        protocol=load.cls.report.protocol,
    )


def absent_infos(cluster: Cluster) -> list[WorkerInfo]:
    state = cluster.state
    infos = (worker_info(cluster.known.loads[name]) for name in sorted(state.absent))
    return [replace(i, state="absent", quarantine=state.quarantined.get(i.id, "")) for i in infos]


def tenant_infos(state: State) -> tuple[TenantInfo, ...]:
    """Those that have submitted work, or have an allowance."""
    given = {
        name: TenantUsage(e.allowance, 0) for name, e in state.allowances.items() if e.allowance
    }
    return tuple(
        TenantInfo(
            name,
            account.allowance,
            account.gpus / WHOLE,
            account.memory,
            account.waiting,
            (account.used + account.rate * (state.time - account.since)) / 1e6,
        )
        for name, account in sorted((given | state.accounts).items())
    )


def _cause(job: Job, outcome: Outcome | None, now: int) -> str:
    if job.phase == "held" and not outcome:
        return _why_held(job, now)
    if job.phase == "running" and not outcome:
        return suspension_text.cause(job)
    if job.phase == "backoff" and not outcome and (ending := job.attempts[-1].ending):
        return ending_text(ending)
    if outcome and job.session and outcome.state == "succeeded":
        return "closed" if job.session.closing == "closed" else "expired while idle"
    if outcome is None or outcome.state != "failed":
        return ""
    if outcome.ending:
        stopped = f"; it has killed {outcome.crashes} runners, so is not tried again"
        if job.work.starts_once and job.attempts and job.attempts[-1].room_for:
            return "was preempted where it could not be suspended, and has retries=0"
        return ending_text(outcome.ending) + stopped * bool(outcome.crashes)
    if outcome.dependency == job.work.session:
        return f"its session {outcome.dependency} ended first"
    return f"job {outcome.dependency}, which it depends on, did not succeed"


def _usage(attempt: Attempt) -> Usage | None:
    endings = attempt.ranks.values() if attempt.ranks else filter(None, [attempt.ending])
    return total([ending.usage for ending in endings if ending.usage])


@functools.lru_cache(maxsize=256)
def _needs_text(needs: Needs) -> str:
    """Without those that Moorage adds to nearly every job."""
    own = replace(needs, python="", guest=False)
    return str(own).replace(", ", ",") if own != Needs() else ""


def _seconds(state: State, attempt: Attempt) -> float:
    return attempt.ending.micros / 1e6 if attempt.ending else attempt.ms_run(state.time) / 1e3


def _why_held(job: Job, now: int) -> str:
    if job.held:
        return "it waits for `moorage release`"
    if job.is_early:
        return f"it starts in {show_seconds(max(job.work.start_ms - now, 0) / 1e3)}"
    assert job.work.member
    return f"its array runs {job.work.member.throttle} at a time"


def job_info(
    cluster: Cluster, job: Job, outcome: Outcome | None = None, finished: int | None = None
) -> JobInfo:
    state, work = cluster.state, job.work
    last = job.attempts[-1] if job.attempts and (outcome or job.phase == "running") else None
    return JobInfo(
        id=work.id,
        name=work.name,
        state=outcome.state if outcome else state_of(job),
        kind="kernel"
        if state.needs[work.needs].kernel
        else "service"
        if work.service
        else work.kind,
        user=work.submitter,
        tenant=work.tenant,
        tags=work.tags,
        submitted=job.time,
        finished=finished,
        attempts=job.attempts[-1].placed.attempt if job.attempts else 0,
        worker=last.placed.workers[0] if last else None,
        simulated=bool(last and state.reports[last.placed.report].device.simulated),
        address=f"{last.host}:{last.port}" if last and last.port and not outcome else None,
        cause=_cause(job, outcome, state.time),
        session=session_text.info(cluster, job),
        call_of=work.session or None,
        model=state.models[job.text.model] if job.text and job.text.model else None,
        parent=work.parent or None,
        usage=_usage(job.attempts[-1]) if job.attempts else None,
        priority=work.priority,
        needs=_needs_text(state.needs_of(work)),
        seconds=_seconds(state, last) if last else None,
        array=work.member.array if work.member else None,
        index=work.member.index if work.member else None,
        suspension=suspension_text.info(last, state.time) if last else None,
    )


def _attempt_info(state: State, job: Job, attempt: Attempt) -> AttemptInfo:
    placed = attempt.placed
    device = state.reports[placed.report].device
    notes = session_text.generation_notes(job, attempt) if job.work.kind == "session" else ()
    return AttemptInfo(
        number=placed.attempt,
        ticket=attempt.ticket,
        worker=placed.workers[0],
        host=attempt.host,
        gpu=attempt.gpu,
        model=device.model,
        simulated=device.simulated,
        hold=placed.hold,
        rule=placed.rule,
        placed=attempt.time,
        ending=attempt.ending,
        notes=(
            *(chat_text.route_notes(placed.route) if placed.route else notes),
            *attempt_notes(attempt),
        ),
        workers=placed.workers,
        route=placed.route,
        isolation=state.reports[placed.report].isolation,
    )


def _classes(
    state: State,
    needs: Needs,
    fleet: Iterable[tuple[str, int]],
    job: Job | None = None,
) -> tuple[ClassVerdict, ...]:
    """One row for the classes that look alike from these needs. Logged verdicts come first."""
    logged = state.verdicts.get(job.work.needs, {}) if job else {}
    rows: Counter[tuple[str, bool, tuple[Miss, ...]]] = Counter()
    sizes = dict(fleet)
    only_gpus = needs.gpus and needs.gpu is None
    only_gpus = only_gpus and any(state.reports[digest].device.gpu for digest in sizes)
    for digest, size in sizes.items():
        report = state.reports[digest]
        misses = logged[digest] if digest in logged else match(needs, report)
        misses += (
            eligibility.shortfalls(state, job, report) if job else match_amounts(needs, report)
        )
        misses += (Miss("gpu"),) if only_gpus and not report.device.gpu else ()
        rows[report.device.model, report.device.simulated, misses] += size
    verdicts = (ClassVerdict(model, sim, n, misses) for (model, sim, misses), n in rows.items())
    return tuple(sorted(verdicts, key=lambda verdict: (bool(verdict.misses), verdict.model)))


def _fleet(cluster: Cluster) -> list[tuple[str, int]]:
    return [(digest, len(cls.members)) for digest, cls in cluster.known.classes.items()]


def _verdict_summary(subject: str, classes: tuple[ClassVerdict, ...]) -> str:
    total = sum(verdict.workers for verdict in classes)
    if capable := sum(verdict.workers for verdict in classes if not verdict.misses):
        return f"{subject} can run on {capable} of {plural(total, 'worker')}"
    if not total:
        return f"{subject} cannot run: no worker has joined"
    return f"{subject} cannot run on {f'any of {total} workers' if total > 1 else 'the 1 worker'}"


def explain_needs(cluster: Cluster, needs: Needs) -> Explanation:
    classes = _classes(cluster.state, needs, _fleet(cluster))
    satisfiable = any(not verdict.misses for verdict in classes)
    subject = f"this launch of {needs.kernel.name}" if needs.kernel else f"a job that needs {needs}"
    summary = _verdict_summary(subject, classes)
    if satisfiable and (gang := gang_of(needs)):
        static = needs.static()
        able = [k for k in cluster.known.classes.values() if not match(static, k.report)]
        able = [cls for cls in able if not match_amounts(needs, cls.report)]
        able = eligibility.for_gang(cluster.known, needs, able)
        able.sort(key=lambda cls: eligibility.preference(needs, cls))
        work = Work(
            "-", "", "", "", "", Ref("", 0), "", 0, needs.cpus, needs.host_memory, gang=gang
        )
        if miss := gangs.too_few(cluster.known, Job(work, 0, 0, "queued"), able):
            summary, satisfiable = f"{subject} cannot run: {miss}", False
    matching = (k for k in cluster.known.classes.values() if not match(needs, k.report))
    members = (name for k in matching if not match_amounts(needs, k.report) for name in k.members)
    gone = sorted(name for name in members if not absences.is_here(cluster, name))
    reasons: tuple[str, ...] = (
        (f"Of those, these are away or absent: {some(gone)}.",) if gone else ()
    )
    for name, known in cluster.state.pools.items():
        misses = pool_offers.misses_of_needs(cluster, needs, known)
        reasons += (pool_text.verdict(name, misses),)
        if not (satisfiable or misses):
            summary, satisfiable = f"{subject} can run on nodes of the pool {name}", True
    return Explanation(None, needs, satisfiable, summary, classes, reasons)


def explain_job(
    cluster: Cluster, job: Job, outcome: Outcome | None, finished: int | None, error: str = ""
) -> Explanation:
    state, work = cluster.state, job.work
    # A call has its session's needs, and waits for what that waits for.
    parent = job if job.text else state.jobs.get(work.session, job)
    judged = job if state.needs[work.needs].kernel else parent
    info, needs = job_info(cluster, job, outcome, finished), state.needs_of(judged.work)
    subject = f"{work.kind if job.session or job.text else 'job'} {work.id} ({work.name})"
    summary = f"{subject} is {state_text(info)}"
    fleet = _fleet(cluster) if info.state in WAITING else []
    reasons: list[str] = []
    ahead: list[str] = []
    if outcome:
        fleet = list(outcome.fleet)
        summary = f"{subject} {'was ' if outcome.state == 'cancelled' else ''}{outcome.state}"
        summary += f": {info.cause}" if info.cause else ""
        if job.session and outcome.state == "succeeded":
            summary = f"{subject} is {info.cause}"
    elif work.session in state.postponed:
        reasons.append("Its session has ended, so it is about to fail.")
    elif job.phase == "queued" and work.traits.runs_in_parent:
        reasons += session_text.call_reasons(cluster, job, parent)
        reasons += queue_reasons(cluster, parent, ahead) if parent.phase == "queued" else ()
        reasons += suspension_text.reasons(cluster, parent) if parent.phase == "running" else ()
    elif job.phase == "queued":
        reasons += queue_reasons(cluster, job, ahead)
    elif job.phase == "blocked" and job.text and work.session:
        reasons += chat_text.turn_reasons(cluster, job)
    elif job.phase == "blocked":
        reasons.append(f"It waits for {some(sorted(job.waiting_for or ()))} to finish.")
    elif job.phase == "held":
        summary += f": {info.cause}"
    elif job.phase == "backoff" and is_building(job):
        summary = f"{subject} waits while {job.attempts[-1].host} builds its environment"
    elif job.phase == "backoff":
        summary = f"{subject} starts again in {show_seconds(max(job.until - state.time, 0) / 1e3)}"
    elif job.cancelling:
        reasons.append("It is being cancelled.")
    elif job.phase == "running" and (current := job.attempts[-1].suspension):
        summary += f"{' ' if current.stage == 'suspended' else ': '}{info.cause}"
        reasons += suspension_text.reasons(cluster, job)
    if work.kind == "engine":
        reasons.append(
            "It holds the GPUs of a model that is split over them. It ends when a worker of its is "
            "drained, or when the model is idle and others wait or `replica_idle` has passed."
        )
    elif work.service and job.phase == "running" and not job.attempts[-1].port:
        check = f"GET {work.health} has not succeeded" if work.health else "nothing listens"
        reasons.append(f"It has no address yet, since {check} on its MOORAGE_PORT.")
    if work.parent:
        reasons.append(f"It was submitted by job {work.parent}{', detached' * work.detached}.")
    if needs.kernel and not fleet:
        verdicts = state.verdicts.get(work.needs, {})
        present = cluster.fleet.classes.values()
        fleet = [(cls.digest, len(cls.members)) for cls in present if cls.digest in verdicts]
    reasons += chat_text.summary(job, info) if job.text else session_text.summary(info)
    classes = _classes(state, needs, fleet, judged)
    if info.state == "refused":
        summary, reasons = _verdict_summary(subject, classes), [_ADVICE]
        if work.session:
            reasons = ["The session is kept. Call it again once a capable worker has joined."]
        if needs.kernel:
            reasons = [f"{_KERNEL_ADVICE}{' The session is kept.' if work.session else ''}"]
        missed = {miss.need for verdict in classes for miss in verdict.misses}
        reasons[:0] = chat_text.advice(job, info, missed)
        if outcome and outcome.miss and not (classes and all(v.misses for v in classes)):
            summary = f"{subject} cannot run: {outcome.miss}"
            if outcome.miss.need.startswith("quota"):
                summary = f"{subject} of the tenant {work.tenant} is refused: {outcome.miss}"
                reasons, classes = [_QUOTA_ADVICE], ()
        reasons[:0] = pool_text.reasons(cluster, job)
        if outcome and outcome.awaited_by:
            summary = (
                f"{subject} is refused: job {outcome.awaited_by} waits for it, and all the room "
                "that it could have is held by jobs that wait so"
            )
            reasons, classes = [_DEADLOCK_ADVICE], ()
        if (
            info.kind not in ("command", "service", "kernel")
            and not job.text
            and "python" in missed
        ):
            reasons.insert(0, "A function also needs the Python series of the client that sent it.")
    satisfiable = info.state != "refused" and (
        any(not verdict.misses for verdict in classes) or info.state not in WAITING
    )
    attempts = tuple(_attempt_info(state, job, attempt) for attempt in job.attempts)
    return Explanation(
        info, needs, satisfiable, summary, classes, tuple(reasons), tuple(ahead), attempts, error
    )
