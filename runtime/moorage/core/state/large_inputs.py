"""Which jobs have inputs that are worth fetching before they start."""

from moorage.core.state.records import Job, State, endings_with_files
from moorage_protocol import limits
from moorage_protocol.model.work import Work


def _can_prefetch(state: State, work: Work) -> bool:
    """A gang has many workers, a call's is known, and a turn is routed by its prompt."""
    is_alone = not (work.gang or work.session or work.traits.is_inference)
    return is_alone and state.parameters.prefetches


def note_submitted(state: State, job: Job, takes_large: bool) -> None:
    sizes = (ref.size for ref in (job.work.input, *job.work.uses))
    if takes_large or max(sizes) >= limits.LARGE_INPUT:
        job.has_large_inputs = _can_prefetch(state, job.work)


def note_finished(state: State, job: Job, dependents: dict[str, None]) -> None:
    """Whose result a dependent reads is not looked up, which would be quadratic for a wide one."""
    ending = job.attempts[-1].ending if job.attempts else None
    result = ending.payload.size if ending and ending.payload else 0
    outputs = sum(each.outputs.size for each in endings_with_files(job) if each.outputs)
    if max(result, outputs) < limits.LARGE_INPUT:
        return
    for dependent in map(state.jobs.__getitem__, dependents):
        work = dependent.work
        reads = work.traits.takes_results and work.unread < len(work.after)
        if max(result * reads, outputs * bool(work.takes_files)) >= limits.LARGE_INPUT:
            dependent.has_large_inputs = _can_prefetch(state, work)
