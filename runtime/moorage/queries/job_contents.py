"""What a job's page shows of its payloads. Reading them here does not count as fetching them."""

import contextlib

import msgspec
from msgspec.structs import replace

from moorage.core.state.records import Job, endings_with_files
from moorage.store.records import Records
from moorage_protocol.errors import PayloadError
from moorage_protocol.limits import KIB
from moorage_protocol.model.process_spec import decode_launch
from moorage_protocol.model.views import ITEMS, JobContents
from moorage_protocol.payloads import file_bundle
from moorage_protocol.payloads.payload_store import first_part

_TAIL = 64 * KIB
_FILES = 200


def _with_command(records: Records, job: Job, found: JobContents) -> JobContents:
    if job.work.session or job.work.traits.is_inference:
        return found
    with contextlib.suppress(PayloadError, ValueError, RecursionError, msgspec.MsgspecError):
        data = records.inline.get(job.seq) or records.payload_refs.files.start(job.work.input)
        launch = decode_launch(first_part(data))
        return replace(found, argv=(*launch.argv_as_typed,), cwd=launch.cwd)
    return found


def _with_output(records: Records, job: Job, found: JobContents) -> JobContents:
    chunks = records.output.tail(job.work.id, _TAIL)
    if not any(chunk.stream != ITEMS for chunk in chunks):
        return found
    return replace(found, output=tuple(chunks))


def _with_files(records: Records, job: Job, found: JobContents) -> JobContents:
    refs = filter(None, (ending.outputs for ending in endings_with_files(job)))
    files = file_bundle.newest_sizes(records.payload_refs.files.start(ref) for ref in refs)
    shown = tuple((file.path, size) for file, size in files[:_FILES])
    return replace(found, files=shown, file_count=len(files))


def contents(records: Records, job_id: str, scope: str) -> JobContents | None:
    entry = None if job_id in records.cluster.state.jobs else records.finished_jobs.get(job_id)
    job = entry.job if entry else records.cluster.state.jobs.get(job_id)
    if not job or scope not in ("", job.work.tenant):
        return None
    if entry and (request := records.erasures.of(entry)):
        return JobContents(gone=f"were erased by {request.by} (event {request.seq})")
    if entry and records.has_expired(entry):
        return JobContents(gone="are past the retention, and were deleted")
    found = _with_command(records, job, JobContents())
    for add in (_with_output, _with_files):
        try:
            found = add(records, job, found)
        except PayloadError as error:
            found = replace(found, problem=str(error))
    return found
