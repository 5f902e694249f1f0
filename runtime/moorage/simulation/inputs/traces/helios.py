"""SenseTime's Helios traces and Shanghai AI Lab's Acme traces, which have the same columns.

The layouts are in github.com/S-Lab-System-Group/HeliosData and github.com/InternLM/AcmeTrace.
"""

from moorage.simulation.inputs.tables import Sheet, require, whole_number
from moorage.simulation.inputs.traces.recording import RecordedJob, Recording, Resources
from moorage_protocol.limits import GIB

COLUMNS = ("gpu_num", "node_num", "submit_time", "start_time", "end_time")


def read_table(sheet: Sheet) -> Recording:
    """The column `duration` is not used, because in Acme's Kalos it includes the wait."""
    require(sheet.columns, COLUMNS, "the header")
    recording = Recording("a Helios trace" if "vc" in sheet.columns else "an Acme trace")
    for cells in sheet.rows():
        require(cells, COLUMNS[:2], "this row")
        nodes = whole_number(cells["nodenum"], "node_num")
        resources = Resources(
            whole_number(cells["gpunum"], "gpu_num"),
            sheet.amount(cells, "cpu_num"),
            sheet.amount(cells, "mem_per_pod_GB") * GIB * nodes,
            nodes,
        )
        name, tenant = cells.get("jobid", ""), cells.get("vc") or cells.get("user", "")
        times = [sheet.date(cells, name) for name in COLUMNS[2:]]
        recording.add(RecordedJob(name, tenant, cells.get("state", ""), resources, *times), name)
    return recording
