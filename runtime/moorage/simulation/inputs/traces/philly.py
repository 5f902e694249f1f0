"""Microsoft's Philly trace. The layout is in github.com/msr-fiddle/philly-traces."""

import msgspec

from moorage.simulation.inputs.tables import present
from moorage.simulation.inputs.traces.recording import RecordedJob, Recording, Resources
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.times import date_micros


class _Server(msgspec.Struct):
    gpus: list[str]


class _Attempt(msgspec.Struct):
    detail: list[_Server]
    start_time: str | None = None
    end_time: str | None = None


class _Job(msgspec.Struct):
    jobid: str
    status: str
    vc: str
    attempts: list[_Attempt]
    submitted_time: str | None = None


def _time(text: str | None, job: _Job) -> int | None:
    try:
        return date_micros(text) if text and present(text) else None
    except ValueError:
        raise InvalidValue(f"job {job.jobid}: {text!r} is not a time") from None


def read_json(text: str) -> Recording:
    recording = Recording("the Philly trace")
    for job in msgspec.json.decode(text, type=list[_Job]):
        spans = [(_time(each.start_time, job), _time(each.end_time, job)) for each in job.attempts]
        servers = next((each.detail for each in reversed(job.attempts) if each.detail), [])
        if spans and not servers:
            recording.left_out["named no GPUs"] += 1
            continue
        resources = Resources(sum(len(server.gpus) for server in servers), nodes=len(servers))
        lengths = [end - start for start, end in spans if start and end and start <= end]
        started = next((start for start, _ in spans if start), None)
        ended, elapsed, state = spans[-1][1] if spans else None, None, job.status
        if spans and spans[-1][0] and not ended:
            started, state = spans[-1][0], "running"
        elif lengths:
            elapsed = sum(lengths)
            if len(spans) > 1:
                recording.assumed["Had several attempts, so run once for the time of all"] += 1
        times = _time(job.submitted_time, job), started, ended, elapsed
        recording.add(RecordedJob(job.jobid, job.vc, state, resources, *times))
    return recording
