"""Alibaba's GPU traces: the pods of 2023, and the tasks of its platform PAI in 2020.

The layouts are in github.com/alibaba/clusterdata, under cluster-trace-gpu-v2023 and -v2020.
"""

import math
import re
from pathlib import Path

from moorage.simulation.inputs.tables import Sheet, column, present, require, whole_number
from moorage.simulation.inputs.traces.recording import RecordedJob, Recording, Resources
from moorage_protocol.capabilities.card_names import choices
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text_files import at_line, read_text_file
from moorage_protocol.limits import GIB

PODS = ("gpu_milli", "num_gpu", "creation_time", "scheduled_time", "deletion_time")
PAI_TASKS = (
    *("job_name", "task_name", "inst_num", "status", "start_time", "end_time"),
    *("plan_cpu", "plan_mem", "plan_gpu", "gpu_type"),
)
_PAI_STATES = ("Terminated", "Failed", "Running", "Waiting")
_PAI_JOBS = ("job_name", "inst_id", "user", "status", "start_time", "end_time")
_PAI_JOBS_FILE = "pai_job_table.csv"
_WITHOUT_JOB = f"Not in a {_PAI_JOBS_FILE} beside it, so without a user, and submitted at its start"


def _models(spec: str) -> tuple[str, ...]:
    """V100M16 and V100M32 are the V100 with 16 and 32 GB."""
    return tuple(re.sub(r"(?<=\d)M\d+$", "", name) for name in choices(spec) if name)


def read_pods(sheet: Sheet) -> Recording:
    require(sheet.columns, PODS, "the header")
    recording = Recording("Alibaba's trace of 2023")
    for cells in sheet.rows():
        require(cells, PODS[:2], "this row")
        gpus: float = whole_number(cells["numgpu"], "num_gpu")
        resources = Resources(
            min(sheet.amount(cells, "gpu_milli") / 1000, 1) if gpus == 1 else gpus,
            sheet.amount(cells, "cpu_milli") / 1000,
            sheet.amount(cells, "memory_mib") * (1 << 20),
            gpu_models=_models(present(cells.get("gpuspec"))),
        )
        times = [sheet.time(cells, name) for name in PODS[2:]]
        name, phase = cells.get("name", ""), cells.get("podphase", "")
        recording.add(RecordedJob(name, "", phase, resources, *times))
    return recording


def is_pai_task(line: str) -> bool:
    """PAI's tables are published without their headers."""
    rows = (line.split(delimiter) for delimiter in ",;\t")
    return any(len(row) >= len(PAI_TASKS) and row[3].strip('" ') in _PAI_STATES for row in rows)


def _submissions(path: Path) -> dict[str, tuple[str, int | None]]:
    """Each job's user and time of submission."""
    text = read_text_file(path)
    if not (sheet := Sheet(text, [column("inst_id")])).columns:
        sheet = Sheet(text, (), _PAI_JOBS)
    try:
        return {
            cells.get("jobname", ""): (cells.get("user", ""), sheet.time(cells, "start_time"))
            for cells in sheet.rows()
        }
    except InvalidValue as error:
        raise at_line(path, sheet.line, error) from None


def read_pai(sheet: Sheet, folder: Path) -> Recording:
    """A row is a task: some instances, each with that percentage of a GPU and of a CPU."""
    require(sheet.columns, PAI_TASKS[:-1], "the header")
    recording, submissions = Recording("Alibaba's trace of 2020"), {}
    if (folder / _PAI_JOBS_FILE).is_file():
        submissions = _submissions(folder / _PAI_JOBS_FILE)
    for cells in sheet.rows():
        count = whole_number(cells.get("instnum", 1), "inst_num")
        gpus = sheet.amount(cells, "plan_gpu") / 100
        resources = Resources(
            gpus if gpus < 1 else math.ceil(gpus) * count,
            sheet.amount(cells, "plan_cpu") / 100 * count,
            sheet.amount(cells, "plan_mem") * GIB * count,
            count,
        )
        started, ended = (sheet.time(cells, name) or None for name in ("start_time", "end_time"))
        user, submitted = submissions.get(cells.get("jobname", ""), ("", None))
        if started and ended and not submitted:
            recording.assumed[_WITHOUT_JOB] += 1
        # Nothing says until when a task ran that is still marked as running.
        state = cells.get("status", "") if ended else ""
        times = submitted or started, started, ended
        recording.add(RecordedJob(cells.get("taskname", ""), user, state, resources, *times))
    return recording
