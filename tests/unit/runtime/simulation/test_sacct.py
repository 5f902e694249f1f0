"""Slurm's accounting, in the ways that people export it."""

import re
from datetime import datetime

import pytest

from moorage.simulation.inputs.traces.formats import read_trace
from moorage_protocol.errors import InvalidValue
from moorage_protocol.limits import GIB
from moorage_protocol.model.work import Gang
from tests.support.paths import ROOT
from tests.support.traces import EXPORT, HEADER, ROWS, as_json, table


def without(*names):
    kept = [index for index, name in enumerate(ROWS[0]) if name not in names]
    return "\n".join("|".join(row[index] for index in kept) for row in ROWS)


def one_job(write, **changes):
    cells = dict(zip(ROWS[0], ROWS[4], strict=True)) | changes
    return read_trace(write("|".join(cells) + "\n" + "|".join(cells.values())))


def test_each_kind_of_row(write):
    workload = read_trace(write(EXPORT))
    train, sweep, prepare, again, serve = workload.tasks
    assert [
        (t.work.name, t.work.tenant, t.arrival / 1e6, t.duration / 1e6) for t in workload.tasks
    ] == [
        ("träin", "vision", 0, 93_600),
        ("sweep", "speech", 60, 1200),
        ("prepare", "speech", 120, 60),
        ("prepare", "speech", 120, 60),
        ("serve", "vision", 240, 93_600),
    ]
    assert train.work.gang == Gang(16, one_model=True)
    assert (train.work.cpus, train.work.host_memory, train.needs.gpu_models) == (8, 96 * GIB, ())
    assert (sweep.work.gang, sweep.needs.gpu_models, sweep.status) == (None, ("v100",), "exited")
    assert (prepare.needs.gpu, prepare.work.cpus, again.work.host_memory) == (False, 3, 4 * GIB)
    assert serve.work.gang == Gang(4, same_host=True, one_model=True)
    assert workload.host == (64, 768 * GIB)
    assert workload.notes == [
        "Read 4 jobs from Slurm's accounting. There they waited 0 / 10 min / 10 min "
        "(p50 / p95 / max).",
        "Left out: 3 rows that belonged to a job as its step; 3 rows that never started.",
        "Cancelled or preempted, so taken to succeed after as long a run: 1 job.",
        "On several nodes without whole GPUs, so made one job for each node: 1 job.",
        "Still running, so taken to end when the trace does: 1 job.",
    ]


WAYS = {
    "-p": EXPORT.replace("\n", "|\n"),
    "-X": "\n".join("|".join(row) for row in ROWS if "." not in row[0]),
    "--delimiter": EXPORT.replace("|", ";"),
    "fixed": table(ROWS, [12, 10, 9, 10, 19, 19, 19, 10, 10, 40, 100]),
    "--json, early": as_json(False),
    "--json, late": as_json(True),
    "no Elapsed": without("Elapsed"),
    "no JobID": without("JobID"),
    "joined": EXPORT + EXPORT,
    "with its command": f"$ sacct -P -o JobID,JobName,Submit\n{EXPORT}",
    "a spreadsheet's": "\r\n".join(",".join(f'"{cell}"' for cell in row) for row in ROWS),
    "Unix times": re.sub(
        r"2026-[\d:T-]+", lambda t: f"{datetime.fromisoformat(t[0] + 'Z').timestamp():.0f}", EXPORT
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_way_of_exporting_does_not_matter(write, way):
    assert read_trace(write(WAYS[way])).tasks == read_trace(write(EXPORT)).tasks


def test_a_job_in_two_exports_counts_once_with_its_whole_time(write):
    earlier = "|".join([*ROWS[4][:6], "Unknown", "00:05:00", "RUNNING", *ROWS[4][9:]])
    workload = read_trace(write(f"{EXPORT}{HEADER}\n{earlier}"))
    assert workload.tasks == read_trace(write(EXPORT)).tasks
    assert "1 row that repeated another" in workload.notes[1]


@pytest.mark.parametrize("name", ['"quoted', "a|b || c", "# one"])
def test_a_name_is_never_quoted(write, name):
    (task,) = one_job(write, JobName=name).tasks
    assert (task.work.name, task.work.tenant, task.duration) == (name, "speech", 1200e6)


def test_a_bar_that_may_be_in_either_of_two_cells_is_counted(write):
    with pytest.raises(InvalidValue, match=r"only 1 row that had a \| in one of jobname, constr"):
        one_job(write, Constraints="a100|h100")


def test_elapsed_is_right_when_the_clocks_change_unless_it_is_cut_short(write):
    assert one_job(write, End="2026-03-02T10:21:00").tasks[0].duration == 1200e6
    assert one_job(write, Elapsed="10-02:00:+").tasks[0].duration == 1200e6


def test_a_job_arrives_when_it_is_eligible(write):
    found = one_job(write, Submit="2026-03-01T00:00:00", Eligible="2026-03-02T09:00:30")
    assert "waited 30 s" in found.notes[0]


def test_parts_of_a_gpu(write):
    slice = "cpu=2,gres/gpu:a100_3g.20gb=1,gres/gpu=1"
    (task,) = one_job(write, ReqTRES=slice, AllocTRES=slice).tasks
    assert (task.work.memory, task.needs.gpu_models) == (20 * 10**9, ())
    assert "as many whole GPUs: 1 job" in one_job(write, AllocTRES="gres/gpu:1g.10gb=2").notes[-1]
    found = one_job(write, AllocTRES="cpu=2,gres/shard=3")
    assert found.tasks[0].needs.gpu
    assert "so given a whole one: 1 job" in found.notes[-1]


def test_a_site_that_does_not_account_for_gpus_is_told(write):
    assert "AccountingStorageTRES" in one_job(write, AllocTRES="cpu=2,node=1").notes[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            table([["JobID", "AllocCPUS", "State"], ["1", "2", "FAILED"]], [12, 10, 10]),
            "line 1: this is from sacct, but has no Submit, Start, Elapsed, AllocTRES. Export it",
        ),
        (
            table(ROWS, [12, 10, 9, 10, 19, 19, 19, 10, 10, 10, 10]),
            "line 3: AllocTRES is cut short",
        ),
        (without("JobID", "User"), "has no JobID"),
        (without("User").replace("12345678_100.extern", "12345678_10+"), "line 6: .* a step looks"),
        (EXPORT.partition("\n")[2], "sacct prints, with its header"),
        (EXPORT[:-60], "line 11: it has 7 cells"),
        (EXPORT.replace("2026-03-02T09:00:00", "Ystday 09:00"), "line 2: Submit: 'Ystday"),
        (EXPORT.replace("2026-03-02T09:00:00", "46083.375"), "line 2: .* a spreadsheet's number"),
        (EXPORT.replace("|00:20:00|", "|0.013888889|"), "line 5: .* a spreadsheet's part of a day"),
        (EXPORT.replace("gpu=16,", "gpu=x,"), "line 2: gres/gpu: 'x'"),
        (f"{HEADER}\n{'|'.join(ROWS[6])}", "no job that ran, only 1 row that never started"),
        (as_json(True)[:-9], "not as sacct --json has it"),
        ('{"jobs": [{"job_id": 1, "job_state": ["RUNNING"]}]}', r"field `time` - at `\$.jobs\[0"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_export_names_the_cause(write, content, message):
    with pytest.raises(InvalidValue, match=message):
        read_trace(write(content))


def test_it_runs_on_other_cards_and_on_hosts_that_its_jobs_fit(write, simulate):
    found = simulate("--fleet", "24xh100", "--trace", write(EXPORT))
    assert found["outcomes"] == {"failed": 1, "succeeded": 4}
    assert found["tenants"]["vision"]["device_seconds"] == (16 + 4) * 93_600
    assert found["tenants"]["speech"]["device_seconds"] == 1200
    assert "Asked for a card that the fleet lacks, so given any: 1 job." in found["notes"]
    assert "A host has 64 CPUs and 768.0 GiB" in found["notes"][-1]


def test_a_card_that_the_fleet_has_is_kept_and_so_is_the_size_of_its_hosts(write, simulate):
    fleet = '[[workers]]\ngpu = "h100"\ncount = 16\nhost_memory = "64G"\n[[workers]]\ngpu = "v100"'
    found = simulate("--fleet", write(fleet, "fleet.toml"), "--trace", write(EXPORT), "--limit", 2)
    assert found["outcomes"] == {"failed": 1, "refused": 1}
    assert found["busy_seconds"]["sim-16-v100"] == 1200


def test_the_documented_export_is_read(write, simulate):
    page = (ROOT / "docs/operating/simulating.md").read_text()
    export = re.search(r"(?s)JobID\|.*?(?=```)", page)[0]
    assert f"-o {export.split()[0].replace('|', ',')} " in page
    found = simulate("--fleet", "64xa100", "--trace", write(export))
    assert found["outcomes"] == {"failed": 1, "succeeded": 1}
