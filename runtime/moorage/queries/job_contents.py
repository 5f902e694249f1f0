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
from moorage_protocol.payloads.payload_store import first_part, part_sizes

_TAIL = 64 * KIB
_FILES = 200
_LISTINGS = 512 * KIB
"""Longer lists of files would hold the coordinator up at each refresh."""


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
    if all(chunk.stream == ITEMS for chunk in chunks):  # What it printed may be further back.
        chunks = [replace(chunk, data=b"") for chunk in chunks[:1] if chunk.offset]
    return replace(found, output=tuple(chunks))


def _with_files(records: Records, job: Job, found: JobContents) -> JobContents:
    starts, size = [], 0
    for ref in filter(None, (ending.outputs for ending in endings_with_files(job))):
        starts.append(records.payload_refs.files.start(ref))
        if (size := size + (sizes := part_sizes(starts[-1]))[0] + KIB) > _LISTINGS:
            return replace(found, file_count=max(len(sizes) - 1, 1))
    files = file_bundle.newest_sizes(starts)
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
