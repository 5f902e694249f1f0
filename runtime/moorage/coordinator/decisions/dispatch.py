"""All that a worker needs to carry out a placement."""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage.coordinator.job_files import inputs_for
from moorage.coordinator.peers.connections import Peer
from moorage.coordinator.peers.token_streams import TokenStreams
from moorage.coordinator.upkeep.retention import state_of, steps_of
from moorage.core.policy import engine_choice
from moorage.core.state.records import ChatState, Job
from moorage.store.ledger import Ledger
from moorage_protocol import limits
from moorage_protocol.wire import messages as m

_OVERHEAD = 200
_NO_INPUTS = m.Inputs(0)


def _results(ledger: Ledger, jobs: tuple[str, ...], holder: str) -> Iterator[m.Dependency]:
    for job in jobs:
        entry = ledger.finished_jobs.get(job)
        ref = entry.outcome.ending.payload if entry and entry.outcome.ending else None
        yield m.Dependency(job, ref, ledger.payload_refs.get(holder, ref) if ref else None)


def _inputs(ledger: Ledger, job: Job) -> Iterator[m.Dependency | m.Replay]:
    """Each step is followed by its own dependencies."""
    work, payload_refs, holder = job.work, ledger.payload_refs, steps_of(job.work.id)
    if work.traits.takes_results:
        yield from _results(ledger, work.after[work.unread :], work.id)
    for step in job.session.history if job.session else ():
        data = payload_refs.get(holder, step.input)
        sketch = payload_refs.get(holder, step.sketch) if step.sketch else None
        rest = step.digest, step.micros, sketch
        yield m.Replay(step.job, step.attempt, step.input, data, (), *rest)
        yield from _results(ledger, step.after, holder)


def _pages(ledger: Ledger, job: Job) -> Iterator[m.Inputs]:
    inputs, more = _inputs(ledger, job), True
    while more:
        groups: list[list[m.Dependency]] = [[]]
        steps, room = [], limits.INPUT_PAGE
        while room > 0 and (piece := next(inputs, None)):
            room -= _OVERHEAD + len(piece.data or b"")
            if isinstance(piece, m.Dependency):
                groups[-1].append(piece)
            else:
                room -= len(piece.sketch or b"")
                steps.append(piece)
                groups.append([])
        pairs, more = zip(steps, groups[1:], strict=True), room <= 0
        whole = tuple(replace(step, dependencies=tuple(own)) for step, own in pairs)
        yield m.Inputs(job.attempts[-1].ticket, tuple(groups[0]), whole, more)


def _restore(ledger: Ledger, job: Job, first: tuple[m.Replay, ...]) -> m.Restore | None:
    if not (session := job.session):
        return None
    ref, step = session.checkpoint, session.steps - len(session.history)
    data = ledger.payload_refs.get(state_of(job.work.id), ref) if ref else None
    return m.Restore(ref, step, first, data, session.accepts_replay)


def _text_dispatch(ledger: Ledger, job: Job, text: ChatState, streams: TokenStreams) -> m.Dispatch:
    work, attempt, state = job.work, job.attempts[-1], ledger.cluster.state
    placed, salt = attempt.placed, ledger.salts.of(work.tenant)
    order: m.Reading | m.Generating
    if placed.route and text.prepared:
        pin, data = state.models[text.model].pin, None
        prepared = ledger.payload_refs.get(work.id, text.prepared)
        outside = state.needs[work.needs].engine
        order = m.Generating(
            *(text.serving, salt, pin, placed.route, text.prepared, prepared),
            *streams.so_far(work.id),
            prompt_tokens=text.prompt.tokens if text.prompt else 0,
            outside=outside.name if outside else "",
            is_shared=text.is_shared,
        )
    else:
        chat = state.jobs[work.session].session if work.session else None
        transcript, formats = (
            chat.checkpoint if chat else None,
            engine_choice.formats(ledger.cluster),
        )
        room = engine_choice.gpu_room(ledger.cluster) if formats and not transcript else None
        order = m.Reading(text.serving, salt, transcript, formats, room)
        data = ledger.inline.get(job.seq)
    return m.Dispatch(attempt.ticket, placed.attempt, work, placed.hold, data, text=order)


def _rank(ledger: Ledger, job: Job, worker: str) -> m.Rank:
    attempt, workers = job.attempts[-1], ledger.cluster.state.workers
    names, host = attempt.placed.workers, workers[worker].offer.host
    offers = [workers[name].offer for name in names if name in workers]
    mates = [offer for offer in offers if offer.host == host]
    return m.Rank(
        names.index(worker),
        [mate.name for mate in mates].index(worker),
        len(mates),
        list(dict.fromkeys(offer.host for offer in offers)).index(host),
        attempt.host,
        attempt.port,
        tuple(mate.gpu for mate in mates),
    )


def is_due(job: Job, worker: str) -> bool:
    """False for a rank that waits for the first one's port."""
    gang, attempt = job.work.gang, job.attempts[-1]
    return not gang or gang.one_process or bool(attempt.port) or worker == attempt.placed.workers[0]


def is_in_use(job: Job, worker: str) -> bool:
    """Whether it holds a device for a gang's one process, and that has not ended.

    It is told to stop only afterwards, or the next job would share the device with that process.
    """
    gang, attempt = job.work.gang, job.attempts[-1]
    first = attempt.placed.workers[0]
    return bool(gang and gang.one_process) and first not in (worker, *(attempt.ranks or ()))


def _restarts(job: Job) -> int:
    """Only the latest attempts are kept, so a long history is counted otherwise."""
    kept = sum(bool(each.ending and each.ending.status != "building") for each in job.attempts)
    return max(kept, job.counted)


def dispatch_of(
    ledger: Ledger, job: Job, streams: TokenStreams, peer: Peer, worker: str
) -> m.Dispatch:
    if job.text:
        return _text_dispatch(ledger, job, job.text, streams)
    work, attempt = job.work, job.attempts[-1]
    parent = ledger.cluster.state.jobs[work.session] if work.session else None
    first = _NO_INPUTS
    if (work.after or job.session) and (first := next(pages := _pages(ledger, job))).more:
        peer.inputs[attempt.ticket] = pages
    return m.Dispatch(
        attempt.ticket,
        attempt.placed.attempt,
        work,
        attempt.placed.hold,
        ledger.inline.get(job.seq),
        attempt.placed.rule == "ahead",
        first.dependencies,
        next((past.port for past in job.attempts[-2::-1] if past.port), 0),
        _restore(ledger, job, first.steps),
        parent.attempts[-1].ticket if parent else 0,
        rank=_rank(ledger, job, worker) if work.gang else None,
        more=first.more,
        micros=attempt.placed.cost,
        restarts=_restarts(job) if len(job.attempts) > 1 else 0,
        inputs=inputs_for(ledger, job) if work.has_outputs or work.takes_files else (),
    )
