"""Made-up rows in the layouts of the public traces of clusters."""

import pytest

from moorage.simulation.inputs.traces.formats import read_trace
from moorage_protocol.errors import InvalidValue
from moorage_protocol.limits import GIB
from moorage_protocol.model.work import Gang
from tests.support.traces import HELIOS, KALOS, PAI, PAI_JOBS, PHILLY, PODS, SEREN


def outline(workload):
    return [
        (t.work.name, t.work.tenant, t.arrival / 1e6, t.duration / 1e6, t.status)
        for t in workload.tasks
    ]


def test_alibabas_pods(write):
    workload = read_trace(write(PODS))
    assert outline(workload) == [
        ("whole", "default", 0, 100, "succeeded"),
        ("part", "default", 10, 50, "exited"),
        ("eight", "default", 20, 30, "succeeded"),
        ("host", "default", 30, 10, "succeeded"),
    ]
    whole, part, eight, host = workload.tasks
    assert (whole.work.cpus, whole.work.host_memory) == (3, 2 * GIB)
    assert (whole.needs.gpu_models, part.needs.gpu_share) == (("G2", "V100"), 0.25)
    assert (eight.work.gang, eight.work.cpus) == (Gang(8, same_host=True, one_model=True), 12)
    assert (host.needs.gpu, host.work.cpus) == (False, 4)
    assert workload.notes[1:] == ["Left out: 1 row that never started."]


def test_alibabas_tasks(write):
    alone = read_trace(write(PAI))
    assert [task.arrival / 1e6 for task in alone.tasks] == [0, 5, 5, 95]
    assert "submitted at its start: 3 jobs." in " ".join(alone.notes)
    write(PAI_JOBS, "pai_job_table.csv")
    workload = read_trace(write(PAI))
    assert outline(workload) == [
        ("ps", "ann", 0, 315, "succeeded"),
        ("worker", "ann", 0, 300, "succeeded"),
        ("worker", "ann", 0, 300, "succeeded"),
        ("PyTorchWorker", "bo", 50, 60, "exited"),
    ]
    ps, half, _, gang = workload.tasks
    assert (ps.needs.gpu, ps.work.cpus) == (False, 6)
    assert (half.needs.gpu_share, half.work.cpus, half.work.host_memory) == (0.5, 4, 1.5 * GIB)
    assert (gang.work.gang, gang.work.cpus) == (Gang(6, one_model=True), 4)
    assert workload.notes[1] == "Left out: 1 row that had no end; 1 row that never started."
    header = (
        "job_name,task_name,inst_num,status,start_time,end_time,plan_cpu,plan_mem,plan_gpu,gpu_type"
    )
    assert read_trace(write(f"{header}\n{PAI}")) == workload
    assert read_trace(write(PAI), limit=2).tasks == workload.tasks[:2]


@pytest.mark.parametrize(
    "saved",
    [
        PAI.replace(",", ";").replace(".", ","),
        PAI.replace(",", "\t"),
        PAI.replace(",", ", ").replace("\n", ",\n"),
        "\n".join('"' + line.replace(",", '","') + '"' for line in PAI.splitlines()),
    ],
    ids=["semicolons", "tabs", "padded", "quoted"],
)
def test_alibabas_tasks_have_no_header_also_after_a_spreadsheet(write, saved):
    assert read_trace(write(saved)) == read_trace(write(PAI))


def test_helios(write):
    workload = read_trace(write(HELIOS))
    assert outline(workload) == [("1", "vcA", 0, 3600, "succeeded"), ("2", "vcB", 5, 10, "exited")]
    assert workload.tasks[0].work.gang == Gang(16, one_model=True)
    assert workload.notes[1:] == [
        "Left out: 1 row that ended before the start; 1 row that never started."
    ]


def test_acme(write):
    seren, kalos = read_trace(write(SEREN)), read_trace(write(KALOS))
    assert (outline(seren), seren.host) == ([("1", "u1", 0, 60, "exited")], (128, 512 * GIB))
    assert (outline(kalos), kalos.host) == ([("dlca", "u2", 0, 60, "succeeded")], (120, 800 * GIB))


def test_philly(write):
    workload = read_trace(write(PHILLY))
    assert outline(workload) == [
        ("twice", "ab12", 0, 720, "succeeded"),
        ("holes", "ab12", 60, 60, "exited"),
        ("running", "ab12", 120, 300, "succeeded"),
    ]
    gangs = [task.work.gang for task in workload.tasks]
    assert gangs == [Gang(4, one_model=True), None, Gang(2, same_host=True, one_model=True)]
    assert workload.notes[1] == "Left out: 1 row that named no GPUs; 1 row that never started."


@pytest.mark.parametrize("text", [PODS, PAI, HELIOS, SEREN, KALOS, PHILLY], ids=lambda t: t[:40])
def test_each_runs_whole_on_a_list_of_cards_and_is_read_as_windows_saves_it(write, simulate, text):
    found = simulate("--fleet", "16xa100", "--trace", write(text))
    assert found["outcomes"].keys() <= {"succeeded", "failed"}
    assert read_trace(write(text.replace("\n", "\r\n").encode("utf-16"))) == read_trace(write(text))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,1,1,1,1000", "has no creation_time"),
        (PODS.replace("2500", "-1"), "line 2: cpu_milli: '-1'"),
        (PAI.replace("3.0", "3.5"), "line 3: inst_num: '3.5'"),
        (PAI_JOBS, "expected .* pai_task_table"),
        (HELIOS.replace(",16,", ",99999,"), "line 2: gpus: a gang has at most"),
        (HELIOS.replace("2020-05-01 10:00:00", "43952.42"), "line 2: .* a spreadsheet's number"),
        (PHILLY.replace("09:03", "29:03"), "job twice: .* is not a time"),
        (PHILLY.replace('"vc"', '"cv"'), "not as Philly's cluster_job_log has it: .*`vc`"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_trace_names_the_cause(write, content, message):
    with pytest.raises(InvalidValue, match=message):
        read_trace(write(content))


def test_an_archive_is_named_as_one(write):
    with pytest.raises(InvalidValue, match=r"is an archive\. Unpack it"):
        read_trace(write(b"\x1f\x8b\x08", "pai_task_table.tar.gz"))
