"""Events that any job can have."""

import contextlib
import itertools

from msgspec.structs import replace

from moorage.core.state import gang_ranks, large_inputs, worker_faults
from moorage.core.state.apply import chats
from moorage.core.state.caches import PASSES
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Attempt, Inconsistent, Job, SessionState, State, code_key
from moorage_protocol import limits
from moorage_protocol.model import events as e
from moorage_protocol.model.work import Work

_ATTEMPTS_KEPT = 20
_OF_RUNNING = "timeout_ms", "retries", "starts_once", "member"
_RUNS_KEPT = 4
_RUNTIMES_KEPT = 4096


def _unwant(cluster: Cluster, job: Job) -> None:
    if left := cluster.wanted[needs := job.work.needs] - 1:
        cluster.wanted[needs] = left
    else:
        del cluster.wanted[needs]


def on_submitted(cluster: Cluster, event: e.JobSubmitted) -> None:
    work, state = event.work, cluster.state
    if work.id in state.jobs or work.needs not in state.needs:
        raise Inconsistent(f"job {work.id} exists already, or its needs do not")
    job = Job(work, state.seq, state.time, "blocked" if work.after else "queued")
    if work.is_gated:
        job.phase, job.held = "blocked", work.hold
        cluster.gates.set_early(job, work.start_ms > state.time)
    if work.after:
        job.waiting_for = set(work.after).difference(job for job, _ in event.settled)
    if work.uses or event.takes_large or work.input.size >= limits.LARGE_INPUT:
        large_inputs.note_submitted(state, job, event.takes_large)
    if work.terms:
        job.session = SessionState(state.time)
    if work.traits.is_inference:
        chats.begin(cluster, job)
    cluster.index(job)
    cluster.enter(job, state.accounts.get(work.tenant) or cluster.accounts.open(work.tenant))


def on_negotiated(cluster: Cluster, event: e.Negotiated) -> None:
    job = cluster.state.jobs[event.job]
    if job.phase not in ("blocked", "settling") or event.needs not in cluster.state.needs:
        raise Inconsistent(f"job {event.job} cannot take the needs {event.needs} now")
    _unwant(cluster, job)
    job.work = replace(job.work, needs=event.needs)
    cluster.wanted[event.needs] = cluster.wanted.get(event.needs, 0) + 1
    chats.on_negotiated(cluster, job, event)


def on_refusal_postponed(cluster: Cluster, event: e.RefusalPostponed) -> None:
    cluster.state.jobs[event.job].to_review, cluster.to_review[event.job] = True, None


def on_reviewed(cluster: Cluster, event: e.JobsReviewed) -> None:
    for job_id in event.jobs:
        del cluster.to_review[job_id]
        cluster.state.jobs[job_id].to_review = False
        if job_id in cluster.sessions.live:
            cluster.sessions.touch(job_id)


def on_cancel(cluster: Cluster, event: e.CancelRequested) -> None:
    cluster.state.jobs[event.job].cancelling = True


def on_reserved(cluster: Cluster, event: e.Reserved | e.Unreserved) -> None:
    cluster.reservations.change(event)


def on_placed(cluster: Cluster, event: e.Placed) -> None:
    state, fleet = cluster.state, cluster.fleet
    job, load = state.jobs[event.job], fleet.loads[event.workers[0]]
    if job.reservations and event.hold == "share" and load.name not in job.reserved_workers:
        cluster.accounts.spare(job)
    account, offer = cluster.leave(job, "running"), load.worker.offer
    job.phase, attempt = "running", Attempt(state.seq, state.time, event, offer.host, offer.gpu)
    if job.work.gang:
        attempt.devices = sum(fleet.loads[n].cls.report.device.memory for n in event.workers)
    if job.attempts:
        del job.attempts[: 1 - _ATTEMPTS_KEPT]
    job.attempts.append(attempt)
    if job.session or job.work.session:
        cluster.sessions.enter(job)
    if fleet.hold(load, job, attempt):
        cluster.accounts.begin(account, job, attempt)
    if event.route:
        load.worker.routed = state.seq
    for name in event.workers[1:]:
        fleet.hold(fleet.loads[name], job, attempt)
    if cluster.queue.to_prefetch and not event.cost:
        cluster.caches.due.update(event.workers)
    if event.rule == "prefetched":
        load.worker.passes = (*load.worker.passes, state.seq)[-PASSES * limits.PREFETCHES :]
    if job.work.kind == "engine":  # Its turns can start.
        cluster.queue.wake(job.work.tenant)


def on_listening(cluster: Cluster, event: e.ServiceStarted) -> None:
    cluster.current(event.job, event.ticket).attempts[-1].port = event.port


def on_credential(cluster: Cluster, event: e.CredentialIssued) -> None:
    cluster.current(event.job, event.ticket)
    credentials = cluster.state.credentials
    for public in [*itertools.islice(credentials, 2)]:  # So those that have ended never pile up.
        is_valid, attempt = cluster.holder_of(public), credentials.pop(public)
        if is_valid:
            credentials[public] = attempt
    credentials[event.public] = event.job, event.ticket


def on_stopping(cluster: Cluster, event: e.StopOrdered) -> None:
    job = cluster.current(event.job, event.ticket)
    attempt = job.attempts[-1]
    with cluster.recounting(job) if attempt.suspensions else contextlib.nullcontext():
        attempt.stopping, attempt.room_for = True, event.room_for
    job.preempted += bool(event.room_for)
    for name in gang_ranks.running(job.attempts[-1]) if job.work.preemptible else ():
        load = cluster.fleet.loads[name]
        load.cls.stale.add(load)


def on_ended(cluster: Cluster, event: e.AttemptEnded) -> None:
    load, ending = cluster.fleet.loads[event.worker], event.ending
    job = load.jobs.get(event.ticket) or load.suspended.get(event.ticket)
    if job is None or job.work.id != event.job:
        cluster.current(event.job, event.ticket)
        raise Inconsistent(f"attempt {event.ticket} is not on {event.worker}")
    work, worker, status = job.work, load.worker, ending.status
    if not (work.session or job.text):
        worker.stalled = status == "returned"
    elif job.attempts[-1].placed.hold == "reader" and status == "succeeded":
        raise Inconsistent(f"the reading of {event.job} succeeded without a finding")
    if status != "succeeded" or worker.faults or len(job.attempts) > 1:
        worker_faults.note(cluster.state, job, worker, ending)
    cluster.end_attempt(job, ending, event.worker)
    terms = cluster.state.parameters  # An urgent job's time says what it is worth a move.
    alone = not (work.gang or (work.memory and not terms.times_shares))
    alone = alone or (work.priority > 0 and terms.suspends and not work.gang)
    if alone and work.kind == "function" and status in ("succeeded", "raised", "timed_out"):
        note_runs(cluster.state, work, (ending.micros,))


def note_runs(state: State, work: Work, micros: tuple[int, ...]) -> None:
    runtimes, key = state.runtimes, code_key(work)
    runtimes[key] = (runtimes.pop(key, ()) + micros)[-_RUNS_KEPT:]
    if len(runtimes) > _RUNTIMES_KEPT:
        del runtimes[next(iter(runtimes))]


def on_lost(cluster: Cluster, event: e.AttemptLost) -> None:
    cluster.end_attempt(cluster.current(event.job, event.ticket), event.ending, event.worker)


def on_queued(cluster: Cluster, event: e.Queued) -> None:
    job = cluster.state.jobs[event.job]
    job.counted, job.avoid = event.counted, event.avoid
    cluster.set_phase(job, "held" if cluster.gates.is_closed(job) else "queued")


def on_hold_changed(cluster: Cluster, event: e.HoldChanged) -> None:
    job = cluster.state.jobs[event.job]
    job.held = event.held
    if job.held and job.phase == "queued":
        cluster.set_phase(job, "held")
    cluster.gates.note(job)


def on_start_time(cluster: Cluster, event: e.StartTimeCame) -> None:
    cluster.gates.set_early(job := cluster.state.jobs[event.job], False)
    cluster.gates.note(job)


def on_updated(cluster: Cluster, event: e.JobUpdated) -> None:
    """A queued job is held for the change, and the policy queues it again."""
    job, work = cluster.state.jobs[event.job], event.work
    fields = _OF_RUNNING if job.phase == "running" else e.CHANGEABLE
    allowed = replace(job.work, **{field: getattr(work, field) for field in fields})
    if work != allowed or work.needs not in cluster.state.needs:
        raise Inconsistent(f"job {event.job} cannot be changed so")
    if job.phase == "queued":
        cluster.set_phase(job, "held")
    cluster.gates.set_early(job, False)
    _unwant(cluster, job)
    job.work, job.updated = work, True
    cluster.wanted[work.needs] = cluster.wanted.get(work.needs, 0) + 1
    cluster.gates.set_early(job, work.start_ms > cluster.state.time)
    cluster.gates.note(job)


def on_entered(cluster: Cluster, event: e.JobEntered) -> None:
    cluster.current(event.job, event.ticket)


def on_backed_off(cluster: Cluster, event: e.BackedOff) -> None:
    job = cluster.state.jobs[event.job]
    job.counted, job.streak, job.until = event.counted, event.streak, event.until
    cluster.set_phase(job, "backoff")


def on_dependents_postponed(cluster: Cluster, event: e.DependentsPostponed) -> None:
    cluster.state.postponed[event.job] = "failed"  # Until its finish says.


def on_dependents_due(cluster: Cluster, event: e.DependentsDue) -> None:
    cluster.dependents.take_next(event.job)


def on_finished(cluster: Cluster, event: e.JobFinished) -> None:
    state = cluster.state
    job = state.jobs[event.job]
    if job.phase != "settling" or job.session or job.work.session:
        cluster.leave(job, None)
    del state.jobs[event.job]
    if job.is_early:
        cluster.gates.set_early(job, False)
    if job.work.member:
        cluster.gates.note(job)
    if job.work.kind == "engine":
        del cluster.engine_jobs[job.work.code]
    if job.session:
        job.session.history = []
    if job.text and job.text.prompt:  # The index of finished jobs has no use for the blocks.
        job.text.prompt = replace(job.text.prompt, blocks=())
    state.finished[event.outcome.state] = state.finished.get(event.outcome.state, 0) + 1
    _unwant(cluster, job)
    if job.to_review:
        del cluster.to_review[event.job]
    if event.job in state.postponed:
        state.postponed[event.job] = event.outcome.state
    if cluster.dependents.of:
        cluster.dependents.finished(job)
