"""Slurm's accounting, as `sacct` prints it: with delimiters, in fixed columns, or as JSON."""

import functools
import re

import msgspec

from moorage.simulation.clock import SECOND
from moorage.simulation.inputs.tables import Sheet, column, present, whole_number
from moorage.simulation.inputs.traces.recording import (
    NEVER_STARTED,
    RecordedJob,
    Recording,
    Resources,
)
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import parse_bytes

COLUMNS = ("JobID", "JobIDRaw", "Submit", "AllocTRES", "ReqTRES")
"""Any of these shows that a table is from sacct."""
_EXPORT = (
    "Export it with: sacct -a -X -P -S now-30days -o "
    "JobID,JobName,Account,Submit,Eligible,Start,End,Elapsed,State,ReqTRES,AllocTRES"
)
_REQUIRED = (
    ("Submit",),
    ("Start",),
    ("Elapsed", "ElapsedRaw", "End"),
    ("AllocTRES", "ReqTRES"),
    ("JobID", "JobIDRaw", "User", "Partition"),
)
_FREE_TEXT = ("jobname", "constraints", "comment", "admincomment", "submitline", "workdir")
_TYPED = "gres/gpu:"
_MIG = re.compile(r"(?<![a-z\d])\dg[._](\d{1,3})gb")
_STEP = "belonged to a job as its step"


def _tres(text: str, name: str) -> dict[str, str]:
    """Trackable resources, as in cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=64G,node=1."""
    if text.endswith("+"):
        raise InvalidValue(f"{name} is cut short at {text!r}, which hides the GPUs. {_EXPORT}")
    items = [item.strip().lower().partition("=") for item in text.split(",") if item]
    if not all(value for _, _, value in items):
        raise InvalidValue(f"{name}: {text!r} is not a list such as cpu=8,gres/gpu=1,mem=64G")
    return {key: value for key, _, value in items}


def _types(tres: dict[str, str]) -> dict[str, int]:
    typed = (key for key in tres if key.startswith(_TYPED))
    return {key.removeprefix(_TYPED): whole_number(tres[key], key) for key in typed}


def _resources(allocated: str, requested: str) -> tuple[Resources, bool]:
    """With whether it shared a GPU in a way that says nothing of its part."""
    asked = _tres(requested, "ReqTRES") if not allocated or requested[-1:] != "+" else {}
    held = _tres(allocated, "AllocTRES") or asked
    types, wanted = _types(held), tuple(_types(asked))
    # The plain count includes the typed ones, but a site may record only either.
    gpus = whole_number(held.get("gres/gpu", 0), "gres/gpu") or sum(types.values())
    is_shared = not gpus and any(key.startswith(("gres/shard", "gres/mps")) for key in held)
    mig = _MIG.search(" ".join(types))
    resources = Resources(
        gpus or is_shared,
        whole_number(held.get("cpu", 0), "cpu"),
        0 if held.get("mem", "0") == "0" else parse_bytes(held["mem"], "mem"),
        whole_number(held.get("node", 1), "node"),
        () if mig else wanted,
        int(mig[1]) * 10**9 if mig else 0,
    )
    return resources, is_shared


class _Export:
    def __init__(self) -> None:
        self.recording = Recording("Slurm's accounting")
        self._resources = functools.cache(_resources)

    def add(
        self, job: RecordedJob, id: object, eligible: int | None, allocated: str, requested: str
    ) -> None:
        """`job` is still without its resources."""
        if job.started is None or not (allocated or requested):
            self.recording.left_out[NEVER_STARTED] += 1
            return
        resources, is_shared = self._resources(allocated, requested)
        if is_shared:
            self.recording.assumed["Had a shard or an MPS part of a GPU, so given a whole one"] += 1
        if resources.gpus > 1 and resources.memory:
            self.recording.assumed["Had several MIG parts, so given as many whole GPUs"] += 1
        if eligible and job.submitted and job.submitted < eligible <= job.started:
            job = job._replace(submitted=eligible)
        self.recording.add(job._replace(resources=resources), id)

    def done(self) -> Recording:
        if not self.recording.has_gpus:
            self.recording.notes.append(
                "No job has a GPU. Slurm records them only if AccountingStorageTRES has gres/gpu."
            )
        return self.recording


def _is_step(cells: dict[str, str], columns: list[str]) -> bool:
    """Its id is as in 12.batch. Where that is cut short, only a job has a user or a partition."""
    ids = [cells[name] for name in ("jobid", "jobidraw") if name in cells]
    if any("." in id or not id.endswith("+") for id in ids):
        return any("." in id for id in ids)
    if not (signs := [name for name in ("user", "partition") if name in columns]):
        raise InvalidValue(f"without all of its JobID, a step looks like a job. {_EXPORT}")
    return not any(name in cells for name in signs)


def _elapsed(sheet: Sheet, cells: dict[str, str]) -> int | None:
    """It is right across a change of the clocks and a suspension, which End less Start is not."""
    for name in ("ElapsedRaw", "Elapsed"):
        if (cell := present(cells.get(column(name)))) and cell != "INVALID" and cell[-1] != "+":
            if (
                re.fullmatch(r"\d*[.,]\d+(e-?\d+)?", cell, re.IGNORECASE)
                and sheet.micros(cell, name) % SECOND
            ):
                raise InvalidValue(
                    f"{name}: {cell!r} looks like a spreadsheet's part of a day. "
                    "Save it as a time, as in 01:30:00."
                )
            return sheet.micros(cell, name)
    return None


def _mend(columns: list[str], recording: Recording, cells: list[str]) -> list[str]:
    """sacct writes a | in a name or a constraint as it is."""
    free = [index for index, name in enumerate(columns) if name in _FREE_TEXT]
    if (extra := len(cells) - len(columns)) < 0 or not free:
        raise InvalidValue(f"it has {len(cells)} cells, and the header {len(columns)}. {_EXPORT}")
    if len(free) > 1:
        recording.left_out[f"had a | in one of {', '.join(columns[i] for i in free)}"] += 1
        return []
    start, end = free[0], free[0] + extra + 1
    return [*cells[:start], "|".join(cells[start:end]), *cells[end:]]


def read_table(sheet: Sheet) -> Recording:
    missing = [names[0] for names in _REQUIRED if set(map(column, names)).isdisjoint(sheet.columns)]
    if missing:
        raise InvalidValue(f"this is from sacct, but has no {', '.join(missing)}. {_EXPORT}")
    export = _Export()
    recording = export.recording
    for cells in sheet.rows(functools.partial(_mend, sheet.columns, recording)):
        if _is_step(cells, sheet.columns):
            recording.left_out[_STEP] += 1
            continue
        if (tenant := cells.get("account") or cells.get("user", "")).endswith("+"):
            recording.assumed["Had its tenant's name cut short, so two may count as one"] += 1
        id = cells.get("jobidraw") or cells.get("jobid", "")
        times = (sheet.date(cells, name) for name in ("Submit", "Start", "End"))
        job = RecordedJob(
            cells.get("jobname", id),
            tenant,
            cells.get("state", ""),
            Resources(),
            next(times),
            next(times),
            next(times),
            _elapsed(sheet, cells),
        )
        export.add(
            job,
            (cells.get("cluster"), id) if id and not id.endswith("+") else None,
            sheet.date(cells, "Eligible"),
            cells.get("alloctres", ""),
            cells.get("reqtres", ""),
        )
    return export.done()


class _Count(msgspec.Struct):
    type: str
    name: str | None = None
    count: int | None = None


class _Tres(msgspec.Struct):
    allocated: list[_Count]
    requested: list[_Count]


class _Times(msgspec.Struct):
    submission: int
    start: int
    end: int
    elapsed: int
    eligible: int = 0


class _State(msgspec.Struct):
    current: str | list[str]
    """Later releases have a list, with flags after the state."""


class _Job(msgspec.Struct):
    job_id: int
    time: _Times
    tres: _Tres
    state: _State
    name: str | None = None
    account: str | None = None
    user: str | None = None
    cluster: str | None = None


class _Document(msgspec.Struct):
    jobs: list[_Job]


def _as_text(counts: list[_Count]) -> str:
    """As in the table. Memory is counted in MiB."""
    return ",".join(
        f"{each.type}{f'/{each.name}' if each.name else ''}={each.count}"
        + "M" * (each.type == "mem")
        for each in counts
        if each.count and each.count > 0
    )


def _time(seconds: int) -> int | None:
    """Slurm has 0, and the two highest numbers of 32 bits, for a time that it does not know."""
    return seconds * SECOND if 0 < seconds < (1 << 32) - 2 else None


def read_json(text: str) -> Recording:
    export = _Export()
    for each in msgspec.json.decode(text, type=_Document).jobs:
        time, state = each.time, each.state.current
        job = RecordedJob(
            each.name or str(each.job_id),
            each.account or each.user or "",
            "".join(state),
            Resources(),
            _time(time.submission),
            _time(time.start),
            _time(time.end),
            _time(time.elapsed),
        )
        tres = _as_text(each.tres.allocated), _as_text(each.tres.requested)
        export.add(job, (each.cluster, each.job_id), _time(time.eligible), *tres)
    return export.done()
