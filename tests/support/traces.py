"""Made-up rows in the layouts of sacct and of the public traces of clusters."""

# ruff: noqa: E501

import json
import re
from datetime import UTC, datetime

HEADER = "JobID|JobName|User|Account|Submit|Start|End|Elapsed|State|ReqTRES|AllocTRES"
TWO_NODES = "billing=9,cpu=128,gres/gpu:a100=16,gres/gpu=16,gres/gpumem=0,mem=1.50T,node=2"
ONE_GPU = "cpu=4,gres/gpu:v100=1,gres/gpu=1,mem=16000M,node=1"
EXPORT = re.sub(
    r"@(\d\d:\d\d)",
    r"2026-03-02T\1:00",
    f"""\
{HEADER}
7|träin|ann|vision|@09:00|@09:10|2026-03-03T11:10:00|1-02:00:00|COMPLETED|gres/gpu=16|{TWO_NODES}
7.batch|batch||vision|@09:10|@09:10|2026-03-03T11:10:00|1-02:00:00|COMPLETED||{ONE_GPU}
7.0|python||vision|@09:11|@09:11|2026-03-03T11:10:00|1-01:59:00|COMPLETED||{TWO_NODES}
12345678_100|sweep|bo|speech|@09:01|@09:01|@09:21|00:20:00|TIMEOUT|gres/gpu:v100=1|{ONE_GPU}
12345678_100.extern|extern||speech|@09:01|@09:01|@09:21|00:20:00|COMPLETED||{ONE_GPU}
12345678_[101-199%2]|sweep|bo|speech|@09:01|Unknown|Unknown|00:00:00|PENDING|gres/gpu=1|
9|prepare|bo|speech|@09:02|@09:02|@09:03|00:01:00|CANCELLED by 1001|cpu=6|cpu=6,mem=8G,node=2
10|typo|ann|vision|@09:03|None|@09:04|00:00:00|CANCELLED by 1000|cpu=1,gres/gpu=1|
11|typo|ann|vision|@09:03|@09:04|@09:04|00:00:00|CANCELLED by 1000|cpu=1,gres/gpu=1|
13+0|serve|ann|vision|@09:04|@09:10|Unknown|1-02:00:00|RUNNING|gres/gpu=4|cpu=9,gres/gpu:t4=4,node=1
""",
)
ROWS = [line.split("|") for line in EXPORT.splitlines()]


def table(rows, widths):
    """As sacct pads: in bytes, and with a + where it cuts."""

    def cell(text, width):
        data = text.encode()
        return (data[: width - 1] + b"+" if len(data) > width else data).rjust(width) + b" "

    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return b"".join(b"".join(map(cell, row, widths)) + b"\n" for row in rows)


def as_json(has_lists):
    def seconds(text):
        is_known = text[0].isdigit()
        return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()) if is_known else 0

    def counts(text):
        for key, _, count in (item.partition("=") for item in text.split(",") if item):
            count = {"1.50T": 1_572_864, "16000M": 16_000, "8G": 8192}.get(count) or int(count)
            yield {"type": key.partition("/")[0], "name": key.partition("/")[2], "count": count}

    jobs = []
    for number, (id, name, user, account, *times, elapsed, state, asked, got) in enumerate(
        ROWS[1:]
    ):
        time = dict(zip(("submission", "start", "end"), map(seconds, times), strict=True))
        time["elapsed"] = {"1-02:00:00": 93_600, "00:20:00": 1200, "00:01:00": 60}.get(elapsed, 0)
        job = {"job_id": number, "name": name, "user": user, "account": account, "time": time}
        job["state"] = {"current": state.split()[:1] if has_lists else state.split()[0]}
        job["tres"] = {"requested": [*counts(asked)], "allocated": [*counts(got)]}
        jobs += [job | {"steps": [{"step": {"id": "7.0"}}]}] * ("." not in id)
    return json.dumps({"meta": {"plugin": {}}, "errors": [], "jobs": jobs}, indent=2)


PODS = """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,creation_time,deletion_time,scheduled_time
whole,2500,2048,1,1000,G2|V100M16|V100M32,LS,Running,0,100,0
part,1000,1024,1,250,,BE,Failed,10,70,20
eight,96000,8192,8,1000,G3,Burstable,Succeeded,20,50,20
host,4000,1024,0,0,,BE,Running,30,40,30
waiting,1000,1024,1,1000,,BE,Pending,40,45,
"""
PAI = """\
aa,worker,2.0,Terminated,110.0,410.0,400.0,1.5,50.0,T4
aa,ps,1.0,Terminated,105.0,420.0,600.0,2.0,,
bb,PyTorchWorker,3.0,Failed,200.0,260.0,800.0,4.0,200.0,V100M32
cc,tensorflow,1.0,Running,300.0,,600.0,2.0,100.0,MISC
dd,tensorflow,1.0,Waiting,,,600.0,2.0,100.0,
"""
PAI_JOBS = "aa,i1,ann,Terminated,100.0,420.0\nbb,i2,bo,Failed,150.0,260.0\n"
HELIOS = """\
job_id,user,vc,gpu_num,cpu_num,node_num,state,submit_time,start_time,end_time,duration,queue
1,uA,vcA,16,64,2,COMPLETED,2020-05-01 10:00:00,2020-05-01 10:00:30,2020-05-01 11:00:30,3600,30
2,uB,vcB,0,4,1,TIMEOUT,2020-05-01 10:00:05,2020-05-01 10:00:05,2020-05-01 10:00:15,10,0
3,uB,vcB,1,4,1,CANCELLED,2020-05-01 10:00:06,2020-05-01 10:01:06,2020-05-01 10:01:06,0,60
4,uB,vcB,1,4,1,FAILED,2020-05-01 10:00:07,2020-05-01 10:00:07,2020-05-01 10:00:01,-6,0
"""
SEREN = """\
job_id,user,node_num,gpu_num,cpu_num,type,state,submit_time,start_time,end_time,duration,queue,gpu_time
1,u1,1,8,128,SFT,FAILED,2023-04-01 08:00:00+08:00,2023-04-01 08:00:10+08:00,2023-04-01 08:01:10+08:00,60,10,480.0
"""
KALOS = """\
job_id,user,node_num,gpu_num,cpu_num,mem_per_pod_GB,shared_mem_per_pod,type,state,submit_time,start_time,end_time,fail_time,stop_time,duration,queue,gpu_time
dlca,u2,2,16,240,800,100.0,Other,CANCELLED,2023-06-01 10:00:00+00:00,2023-06-01 10:00:10+00:00,2023-06-01 10:01:10+00:00,,2023-06-01 10:01:10+00:00,70,10.0,1120.0
dlcb,u2,1,8,120,800,100.0,Other,CANCELLED,2023-06-01 10:00:00+00:00,,2023-06-01 10:01:00+00:00,,2023-06-01 10:01:00+00:00,60,,480.0
"""


def philly_job(id, status, submitted, *attempts):
    def time(clock):
        return f"2017-10-01 {clock}:00" if clock and clock != "None" else clock

    attempts = [
        {
            "start_time": time(start),
            "end_time": time(end),
            "detail": [{"ip": f"m{n}", "gpus": ["gpu0"] * n} for n in servers],
        }
        for start, end, *servers in attempts
    ]
    job = {"status": status, "vc": "ab12", "jobid": id, "attempts": attempts, "user": "cd34"}
    return job | {"submitted_time": time(submitted)}


PHILLY = json.dumps(
    [
        philly_job("none", "Killed", "09:00"),
        philly_job("twice", "Pass", "09:00", ("09:01", "09:03", 4), ("09:10", "09:20", 2, 2)),
        philly_job("holes", "Failed", "09:01", ("None", None, 1), ("09:02", "09:03", 1)),
        philly_job("running", "Pass", "09:02", ("09:15", None, 2)),
        philly_job("nowhere", "Failed", "09:02", ("09:15", "09:16")),
    ],
    indent=4,
)


_OWN = "arrival,duration,needs,gpus,tenant\n0,1h,bf16,0.5,a\n1.5,00:01:00,H100|T4,2,b"
_REQUESTS = '[{"timestamp": 0, "input_length": 600, "output_length": 2, "hash_ids": [0, 1]}]'
TRACES = (
    table(ROWS, [12, 10, 9, 10, 19, 19, 19, 10, 10, 40, 100]),
    *map(str.encode, (EXPORT, as_json(True), PODS, PAI, HELIOS, KALOS, PHILLY, _OWN, _REQUESTS)),
)
