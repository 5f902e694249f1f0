"""Traces and fleets as people save them."""

import json
import re

import pytest

from moorage.simulation.inputs.fleets import read_fleet
from moorage.simulation.inputs.traces.formats import read_trace
from moorage.simulation.workload import ChatRequest
from moorage_protocol.errors import InvalidValue
from moorage_protocol.limits import GIB
from moorage_protocol.model.tenants import Allowance
from moorage_protocol.model.work import Gang
from tests.support.paths import ROOT

MOONCAKE = """\
{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [7, 99999999999999999999]}
{"timestamp": 1000, "input_length": 900, "output_length": 6, "hash_ids": [7, 8]}
{"timestamp": 2500, "input_length": 10, "output_length": 7, "hash_ids": [9]}
"""
AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2024-03-01 23:59:59.5000000,300,40
2024-03-02 00:00:01.2500000,20,9
"""
JOBS = """\
arrival,duration,name,needs,memory,gpus,tenant,priority,preemptible
10,1.5,a,bf16,1.5GiB,,t1,-2,true
10,2m,b,,,4,t2,,
12.25,01:00:00,c,,,1,,3,false
"""
FLEET = """\
[[workers]]
gpu = "h100"
count = 4
gpus_per_host = 2
labels = { zone = "a" }

[[workers]]
gpu = "t4"
memory_limit = "8GiB"

[tenants.t1]
weight = 3
gpus = 2
"""
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
}
TABLES = {
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "padded": lambda text: text.replace(",", " , "),
    "title": lambda text: f"Last week's\n\n{text},,\n",
    "upper": lambda text: text.split("\n")[0].upper() + text[text.index("\n") :],
    "unsorted": lambda text: "\n".join(text.split("\n")[:1] + text.split("\n")[:0:-1]),
}


def test_mooncake(write):
    assert read_trace(write(MOONCAKE)).requests == [
        ChatRequest(0, (0, 1), 900, 6),
        ChatRequest(0, (0, 2), 600, 5),
        ChatRequest(1_500_000, (3,), 10, 7),
    ]
    backwards = "\n".join(reversed(MOONCAKE.upper().split("\n")))
    assert read_trace(write(backwards)) == read_trace(write(MOONCAKE))


def test_mooncake_as_an_array_or_over_several_lines(write):
    records = list(map(json.loads, MOONCAKE.splitlines()))
    pretty = "\n".join(json.dumps(record, indent=2) for record in records)
    for text in (json.dumps(records), json.dumps(records, indent=2), pretty):
        assert read_trace(write(text)) == read_trace(write(MOONCAKE))


def test_azure(write):
    assert read_trace(write(AZURE)).requests == [(0, (), 300, 40), (1_750_000, (), 20, 9)]


def test_jobs(write):
    a, b, c = tasks = read_trace(write(JOBS)).tasks
    assert [task[:2] for task in tasks] == [(0, 1.5e6), (0, 120e6), (2.25e6, 3600e6)]
    assert (a.needs.bf16, a.work.memory, a.work.priority) == (True, 1.5 * GIB, -2)
    assert (a.work.preemptible, b.work.preemptible) == (True, False)
    assert (b.work.gang, c.work.gang, c.work.tenant) == (Gang(4, one_model=True), None, "default")


def test_times_and_names_as_people_write_them(write):
    text = (
        "arrival,duration,name,tenant\n"
        "2024-01-31 9:05,1-02:00:00,sweep \U0001f9d1\u200d\U0001f52c,\xe9quipe\n"
        "2024-1-31 10:05,1h30m,b,e\u0301quipe\n"
    )
    a, b = read_trace(write(text)).tasks
    assert [a[:2], b[:2]] == [(0, 93_600e6), (3600e6, 5400e6)]
    assert a.work.name == "sweep \U0001f9d1\u200d\U0001f52c"
    assert a.work.tenant == b.work.tenant == "\xe9quipe"


@pytest.mark.parametrize(
    ("column", "cell", "busy"),
    [
        ("needs", "gpu_model=T4|V100", [0, 60]),
        ("needs", "gpus=0", [0, 0]),
        ("gpus", "0", [0, 0]),
        ("gpus", "v100:1", [0, 60]),
    ],
)
def test_needs_as_people_write_them(write, simulate, column, cell, busy):
    trace = write(f"arrival,duration,{column}\n0,60,{cell}")
    found = simulate("--fleet", "h100,v100", "--trace", trace)
    assert (found["outcomes"], [*found["busy_seconds"].values()]) == ({"succeeded": 1}, busy)


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [("0", 0), ("0s", 0), ("1.5E+03", 1500), ("PT1H", 3600), ("2-12", 216_000), ("1w", 604_800)],
)
def test_a_duration_is_read_as_everywhere_and_may_be_0(write, cell, seconds):
    (task,) = read_trace(write(f"arrival,duration\n0,{cell}")).tasks
    assert task.duration == seconds * 1e6


def test_a_date_is_read_as_everywhere(write):
    text = 'arrival,duration\n2026-1,1\n2 Jan 2026,1\n"January 3, 2026 1:00 pm",1'
    assert [task.arrival / 3600e6 for task in read_trace(write(text)).tasks] == [0, 24, 61]


def test_a_count_of_gpus_is_read_as_everywhere(write):
    text = "arrival,duration,gpus\n0,1,h100:2\n1,1,2.0E+00\n2,1,1.0\n3,1,nan"
    tasks = read_trace(write(text)).tasks
    assert [task.work.gang for task in tasks] == [Gang(2, one_model=True)] * 2 + [None] * 2
    assert tasks[0].needs.gpu_model == "h100"


def test_arrivals_that_may_be_a_spreadsheets_days_get_a_note(write):
    workload = read_trace(write("arrival,duration\n45322.25,60\n45325.75,60"))
    assert workload.tasks[1].arrival == 3.5e6
    assert workload.notes[0].startswith("arrival is read as seconds.")
    assert read_trace(write("arrival,duration\n0,60\n45325.75,60")).notes == []


def test_two_halves_share_a_gpu_and_a_third_waits(write, simulate):
    trace = write("arrival,duration,gpus\n" + "0,60,0.5\n" * 3)
    found = simulate("--fleet", "t4", "--trace", trace)
    assert (found["wait"], found["notes"]) == ({"p50": 0, "p95": 60, "max": 60}, [])
    (note,) = simulate("--fleet", "t4,h100", "--trace", trace)["notes"]
    assert note.endswith("that part of the smallest card that fits its needs: 3 jobs.")


def test_a_card_in_a_written_trace_is_a_need_on_any_fleet(write, simulate):
    trace = write("arrival,duration,needs,gpus\n0,60,T4|V100,0.5")
    assert simulate("--fleet", "h100", "--trace", trace)["outcomes"] == {"refused": 1}


def test_a_fleet_file(write):
    fleet = read_fleet(str(write(FLEET)))
    assert [machine.host[-1] for machine in fleet.machines] == list("00112")
    assert fleet.machines[0].report.labels == (("zone", "a"),)
    assert fleet.machines[-1].report.device.memory == 8 * GIB
    assert fleet.allowances == {"t1": Allowance(3, gpus=2)}
    shouted = re.sub(r"(?m)^\[*\w+", lambda key: key[0].upper(), FLEET)
    assert read_fleet(str(write(shouted))) == fleet


@pytest.mark.parametrize("way", SAVED)
def test_the_way_of_saving_does_not_matter(write, way):
    for text in (MOONCAKE, AZURE, JOBS):
        assert read_trace(write(SAVED[way](text))) == read_trace(write(text))
    assert read_fleet(str(write(SAVED[way](FLEET)))) == read_fleet(str(write(FLEET)))


@pytest.mark.parametrize("way", TABLES)
def test_the_dialect_does_not_matter(write, way):
    for text in (AZURE, JOBS):
        assert read_trace(write(TABLES[way](text))) == read_trace(write(text))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: expected a header"),
        ("arrival,duration\n", "no rows"),
        ("arrival,name\n0,a", "line 1: the header has no duration"),
        ("arrival,duration,priorty\n0,1,1", "line 1: .* Did you mean 'priority'"),
        ("arrival,duration,Duration\n0,1,1", "line 1: there are two columns"),
        ("arrival,duration\n\n0,1\n1,\n", "line 4: this row has no duration"),
        ("arrival,duration\n0,-1", "line 2: duration: '-1'"),
        ("arrival,duration\n0,30:00", "line 2: duration: '30:00' may be 30h0m, or 30m0s"),
        ("arrival,duration\n0,3M", "line 2: .* minutes or months"),
        ("arrival,duration\n2024-02-30,1", "line 2: arrival: '2024-02-30' is not a time"),
        ("arrival,duration,gpus\n0,1,1.5", "line 2: .* neither a part of one GPU nor a whole"),
        ("name,arrival,duration\na,1,1\nTotal,1,1\n\n", "line 3: .* a row of totals"),
        ("arrival,duration\nnan,1", "line 2: arrival: 'nan'"),
        ("arrival,duration\n0,1,5", "line 2: it has 3 cells"),
        ('arrival,duration\n0,"1,500"', "line 2: .* thousands"),
        ("arrival;duration\n0,5;1.500", "line 2: .* thousands"),
        ('arrival,duration,name\n0,1,"a\n1,1,b\n', "line 2: a quote opens"),
        ("arrival,duration\n01/02/2024 10:00,1", "line 2: .* year first"),
        ("arrival,duration\n2024-02-01 10:00,1\n5,1", "line 3: .* dates in some rows"),
        ("arrival,duration,needs\n0,1,bf61", "line 2: .* Did you mean 'bf16'"),
        ("arrival,duration,tenant\n0,1,lab\n0,1,Lab", "line 3: tenant 'Lab' is 'lab'"),
        ("arrival,duration,memory\n0,1,20", "line 2: memory: .* Give a unit"),
        ("arrival,duration,name\n0,1,caf\xe9".encode("cp1252"), "line 2: .* not UTF-8"),
        (AZURE.replace("300", "3.000"), "line 2: ContextTokens: '3.000'"),
        (MOONCAKE[:-9], "line 3: this is not one JSON object"),
        (f"[{MOONCAKE}", "line 3: .* array is not closed"),
        (MOONCAKE.replace("hash_ids", "ids"), "line 1: this request has no hash_ids"),
        (MOONCAKE.replace("[9]", "[1, 2, 3]"), "line 3: .* --block-tokens"),
    ],
)
def test_a_faulty_trace_names_line_and_cause(write, content, message):
    with pytest.raises(InvalidValue, match=message):
        read_trace(write(content))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"t4"', '"t5"', "line 8: gpu: unknown GPU 't5'"),
        ("count = 4", "count = 0", "line 3: count"),
        ("count = 4", "cuont = 4", "line 3: .* Did you mean 'count'"),
        ("count = 4", "count = 4,", "not valid TOML.*line 3"),
        ("count = 4", "count =\xa04", "not valid TOML.*line 3.* no-break spaces"),
        ('gpu = "t4"', "", "line 7: these workers have no GPU"),
        ("8GiB", "80GiB", "line 7: memory_limit is more than"),
        ("weight = 3", "weight = 0", "line 12: .*weight"),
    ],
)
def test_a_faulty_fleet_names_line_and_cause(write, old, new, message):
    with pytest.raises(InvalidValue, match=message):
        read_fleet(str(write(FLEET.replace(old, new))))


def test_the_documented_files_are_read(write, simulate):
    page = (ROOT / "docs/operating/simulating.md").read_text()
    fleet, jobs = (re.search(rf"(?s)```{kind}\n(.*?)```", page)[1] for kind in ("toml", "csv"))
    found = simulate("--fleet", write(fleet, "fleet.toml"), "--trace", write(jobs))
    assert list(found["outcomes"]) == ["succeeded"]
