"""What `explain` and the listings say about sessions."""

from collections.abc import Iterator

from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Attempt, Job, state_of
from moorage_protocol.format.units import show_bytes, show_seconds
from moorage_protocol.model.explanations import plural
from moorage_protocol.model.views import JobInfo, SessionInfo

_PARKING = {
    "drain": "its worker was drained",
    "asked": "a user asked for it",
    "idle_node": "its node was idle",
}


def info(cluster: Cluster, job: Job) -> SessionInfo | None:
    session, terms = job.session, job.work.terms
    if not session or not terms:
        return None
    calls = cluster.sessions.calls.get(job.work.id)
    return SessionInfo(
        recovery=terms.recovery,
        generation=job.attempts[-1].placed.attempt if job.attempts else 0,
        steps=session.steps,
        checkpoint_step=session.checkpoint_step if session.checkpoint else None,
        checkpoint_bytes=session.checkpoint.size + session.pack_bytes if session.checkpoint else 0,
        unchecked_steps=sum(not step.digest for step in session.history),
        pending_calls=len(calls.all) if calls else 0,
        pinned=session.pinned,
        last_active=session.active,
        memory=job.work.memory,
        transcript=session.checkpoint if job.text else None,
        differs=session.differs.detail if session.differs else "",
    )


def summary(job: JobInfo) -> Iterator[str]:
    if (session := job.session) and job.kind != "chat":
        saved = "no checkpoint"
        if session.checkpoint_step is not None:
            size = show_bytes(session.checkpoint_bytes)
            saved = f"checkpoint of {size} at step {session.checkpoint_step}"
        yield f"{plural(session.steps, 'step')}; recovery: {session.recovery}; {saved}"
        if session.unchecked_steps:
            yield f"{plural(session.unchecked_steps, 'step')} would be replayed unchecked"
        if session.pinned:
            yield "It cannot be saved, so is not parked to make room. Its logs() say why."
        if session.differs:
            yield f"It cannot be rebuilt as it was: {session.differs}. It waits to be resumed."
        elif job.state == "parked":
            yield "It holds no process, and resumes at its next call."


def _opening(job: Job, attempt: Attempt) -> str:
    assert job.session
    match attempt.progress:
        case ("replaying", step):
            return f"replaying step {step} of {job.session.steps}"
        case ("loading", _):
            return "loading its checkpoint"
        case ("building", _):
            return "running its constructor"
    return "being rebuilt" if job.session.built else "being built"


def generation_notes(job: Job, attempt: Attempt) -> Iterator[str]:
    if attempt.opened is not None:
        replay = f", {plural(attempt.replayed, 'step')} replayed" if attempt.replayed else ""
        yield f"opened at step {attempt.first_step} in {show_seconds(attempt.opened / 1e6)}{replay}"
        if attempt.drift:
            yield f"the replay differed by rounding: by at most {attempt.drift:.1e}, relatively"
    elif not attempt.ending:
        yield _opening(job, attempt)
    if order := attempt.parking:
        yield f"told to park: {_PARKING.get(order.why) or f'{order.room_for} needed the room'}"


def call_reasons(cluster: Cluster, call: Job, parent: Job) -> Iterator[str]:
    doing = state_of(parent)
    if doing == "running":
        attempt = parent.attempts[-1]
        if attempt.stopping or attempt.parking:
            doing = "ending its generation"
        elif attempt.opened is None:
            doing = _opening(parent, attempt)
    session = parent.work.id
    earlier = sum(other.seq < call.seq for other in cluster.sessions.calls_of(session))
    yield f"Its session {session} is {doing}, with {plural(earlier, 'call')} before this one."
