"""Tells a trace's format from its content, and has it read."""

import re
from dataclasses import replace
from pathlib import Path

import msgspec

from moorage.simulation.inputs.tables import Sheet, column, first_line
from moorage.simulation.inputs.traces import alibaba, helios, jobs, philly, requests, sacct
from moorage.simulation.inputs.traces.recording import Recording
from moorage.simulation.workload import TRACE_BLOCK, Workload
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text_files import at_line, read_text_file

_ARCHIVES = (".gz", ".tgz", ".tar", ".zip", ".bz2", ".xz", ".zst")
_JSON = re.compile(r"(\s*(#|//).*\n)*+\s*[{[]")
_HEAD = 100_000
"""So many characters are enough to tell one JSON format from another."""
_SIGNS = {
    "jobs": ("arrival",),
    "helios": ("gpu_num",),
    "pods": ("gpu_milli",),
    "pai": ("plan_gpu",),
    "sacct": sacct.COLUMNS,
    "azure": requests.AZURE,
}
"""A table has the first format of which it has a column."""
_KNOWN = {column(name) for names in (*_SIGNS.values(), jobs.REQUIRED) for name in names}


def _json(path: Path, text: str, block_tokens: int) -> Workload | Recording:
    if not (found := re.search(r'"(jobs|attempts)"\s*:\s*\[', text[:_HEAD])):
        return Workload(requests=requests.read_mooncake(path, text, block_tokens))
    try:
        return sacct.read_json(text) if found[1] == "jobs" else philly.read_json(text)
    except (msgspec.DecodeError, RecursionError) as error:
        source = "sacct --json" if found[1] == "jobs" else "Philly's cluster_job_log"
        raise InvalidValue(f"{path} is not as {source} has it: {error}") from None
    except InvalidValue as error:
        raise InvalidValue(f"{path}: {error}") from None


def _rows(path: Path, sheet: Sheet, limit: int | None) -> Workload | Recording:
    has = (name for name, signs in _SIGNS.items() if {*map(column, signs)} & {*sheet.columns})
    match next(has, "jobs"):
        case "helios":
            return helios.read_table(sheet)
        case "pods":
            return alibaba.read_pods(sheet)
        case "pai":
            return alibaba.read_pai(sheet, path.parent)
        case "sacct":
            return sacct.read_table(sheet)
        case "azure":
            return Workload(requests=requests.read_azure(sheet), notes=sheet.notes)
    return jobs.read_jobs(sheet, limit)


def _table(path: Path, text: str, limit: int | None) -> Workload | Recording:
    sheet = Sheet(text, _KNOWN, alibaba.PAI_TASKS if alibaba.is_pai_task(first_line(text)) else ())
    if not sheet.columns:
        raise at_line(
            path,
            1,
            f"expected a header with {' and '.join(jobs.REQUIRED)}; or what sacct prints, with its "
            "header; or a public trace: Alibaba's openb_pod_list or pai_task_table, Helios's "
            "cluster_log, Acme's trace_seren or trace_kalos, Philly's cluster_job_log, or the "
            "requests of Mooncake or Azure",
        )
    try:
        return _rows(path, sheet, limit)
    except InvalidValue as error:
        raise at_line(path, sheet.line, error) from None


def read_trace(path: Path, block_tokens: int = TRACE_BLOCK, limit: int | None = None) -> Workload:
    """Only its first `limit` jobs, if that is given."""
    if path.suffix.lower() in _ARCHIVES:
        raise InvalidValue(f"{path} is an archive. Unpack it, and give the trace that is in it.")
    text = read_text_file(path)
    found = _json(path, text, block_tokens) if _JSON.match(text) else _table(path, text, limit)
    try:
        workload = found.workload(limit) if isinstance(found, Recording) else found
    except InvalidValue as error:
        raise InvalidValue(f"{path}: {error}") from None
    if not workload:
        raise InvalidValue(f"{path} has no rows")
    return replace(workload, requests=workload.requests[:limit], block_tokens=block_tokens)
