"""What a busy worker is told to fetch for queued jobs."""

import contextlib

from moorage.coordinator.job_files import inputs_for
from moorage.core.state.records import Job
from moorage.store.errors import MissingSegment
from moorage.store.ledger import Ledger
from moorage_protocol.model import input_names
from moorage_protocol.model.work import Ref
from moorage_protocol.wire import messages as m


def queued_inputs(ledger: Ledger, job: Job, files: tuple[Ref, ...]) -> m.QueuedInputs:
    work, names = job.work, {}
    with contextlib.suppress(MissingSegment):  # Its attempt will say so.
        entries = filter(None, map(ledger.finished_jobs.get, input_names.results_read(work)))
        endings = ((entry.job.work.id, entry.outcome.ending) for entry in entries)
        results = [(other, end.payload) for other, end in endings if end and end.payload]
        names = input_names.by_digest(work, results, inputs_for(ledger, job))
    named = tuple(names.get(ref.digest, "") for ref in files)
    return m.QueuedInputs(work.id, work.tenant, work.input, files, named)
