"""The policy for chats and turns.

A chat is read once, which pins its model, and holds nothing after that. Each turn is read, and then
routed to an engine. A chat's turns go one at a time, and only one that succeeds becomes a step.
"""

from moorage.core.policy import engine_choice, engine_sizing, quotas, retries
from moorage.core.policy.kinds.interface import JobKind
from moorage.core.policy.outcomes import CANCELLED, CLOSED, Decisions, finish, refusal, renegotiate
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage_protocol.model import events as e
from moorage_protocol.model.work import Ending, Outcome


def _negotiate(cluster: Cluster, cause: int, job: Job) -> Decisions:
    """Add to the job's needs all that is now known to follow from it."""
    state, work, text = cluster.state, job.work, job.text
    assert text
    needs = state.needs[work.needs]
    if text.model and (model := state.models[text.model]).pin.format:
        return renegotiate(cluster, cause, job, *engine_choice.choose(cluster, needs, model, text))
    if text.model:
        needs = engine_sizing.with_model(needs, state.models[text.model])
    elif work.session:
        needs = engine_sizing.with_turn(state.needs[state.jobs[work.session].work.needs], needs)
        if needs.engine:  # Any reader will do, and then the turn's own options choose an engine.
            needs = engine_sizing.with_serving(needs.replace(engine=None), text.serving)
    else:
        needs = engine_sizing.with_serving(needs, text.serving)
    return renegotiate(cluster, cause, job, needs)


def _go_on(cluster: Cluster, cause: int, job: Job, counted: int) -> Decisions:
    if refused := refusal(cluster, job):
        yield from finish(cluster, cause, job.work.id, refused)
    elif not job.work.wait and (miss := quotas.beyond(cluster, job)):
        yield from finish(cluster, cause, job.work.id, Outcome("refused", miss=miss))
    elif job.session and job.session.built:
        yield e.Parked(cause, job.work.id, counted)
    else:
        yield e.Queued(cause, job.work.id, counted)


def _abandoned(cluster: Cluster, job: Job) -> Outcome | None:
    """A cancellation that was logged first wins, even over a finished reply."""
    if job.cancelling:
        return CANCELLED
    if (chat := cluster.state.jobs.get(job.work.session)) and chat.cancelling:
        return Outcome("failed", dependency=chat.work.id)
    return None


def on_read(cluster: Cluster, event: e.InputRead, cause: int) -> Decisions:
    job = cluster.state.jobs[event.job]
    if outcome := _abandoned(cluster, job):
        yield from finish(cluster, cause, job.work.id, outcome)
    else:
        yield from _negotiate(cluster, cause, job)
        yield from _go_on(cluster, cause, job, job.counted)


class TurnKind(JobKind):
    """A turn of a chat is negotiated and released by that chat."""

    def prepare(self, cluster: Cluster, cause: int, job: Job) -> Decisions:
        yield from () if job.work.session else _negotiate(cluster, cause, job)

    def release(self, cause: int, job: Job) -> Decisions:
        yield from () if job.work.session else super().release(cause, job)

    def attempt_ended(self, cluster: Cluster, cause: int, job: Job, ending: Ending) -> Decisions:
        work, status = job.work, ending.status
        if outcome := _abandoned(cluster, job):
            yield from finish(cluster, cause, work.id, outcome)
        elif (counted := retries.counted_for_retry(job, ending)) is not None:
            yield from _go_on(cluster, cause, job, counted)
        elif status == "succeeded":
            if (chat := cluster.state.jobs.get(work.session)) and chat.session:
                yield e.StepTaken(cause, work.session, chat.session.steps + 1, work.id)
            yield from finish(cluster, cause, work.id, Outcome("succeeded", ending))
        else:
            yield from finish(cluster, cause, work.id, Outcome("failed", ending))


class ChatKind(TurnKind):
    def cancel(self, cluster: Cluster, cause: int, job: Job) -> Decisions:
        return self.advance(cluster, cause, job)

    def advance(self, cluster: Cluster, cause: int, job: Job) -> Decisions:
        """End the chat if it is to end, or else let its next turn go."""
        assert job.session
        chat_id, sessions = job.work.id, cluster.sessions
        calls = sessions.calls.get(chat_id)
        if job.phase == "running":
            return
        if calls and calls.sent:
            for ticket, running in list(calls.sent.items()) if job.cancelling else ():
                if not running.attempts[-1].stopping:
                    yield e.StopOrdered(cause, running.work.id, ticket)
        elif job.cancelling:
            yield from finish(cluster, cause, chat_id, CANCELLED)
        elif not calls and job.session.closing:
            yield from finish(cluster, cause, chat_id, CLOSED)
        elif job.session.built:
            while (turn := sessions.next_call(chat_id)) and turn.phase == "blocked":
                yield from _negotiate(cluster, cause, turn)
                yield from _go_on(cluster, cause, turn, 0)
            if job.session.closing and chat_id not in sessions.calls:
                yield from finish(cluster, cause, chat_id, CLOSED)
