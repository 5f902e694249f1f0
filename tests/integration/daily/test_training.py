"""What a training run needs when it is stopped, and when it has several GPUs."""

import os

import pytest

import moorage
from tests.support.processes import until

SAVES = """
import multiprocessing, os, signal, sys, time
print("start", os.environ["MOORAGE_RESTARTS"], os.path.exists("ck"))
if os.path.exists("ck"): sys.exit()
loader = multiprocessing.Process(target=time.sleep, args=[600], daemon=True)
loader.start()
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
print("training")
while not stop: time.sleep(0.02)
time.sleep(1.5)
assert loader.is_alive()
open("ck", "w").close()
sys.exit(143)
"""
WITH_A_DATALOADER = """
import os, signal, sys, time, torch
if os.environ["MOORAGE_RESTARTS"] == "1": sys.exit(print("resumed at", torch.load("ck")))
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
next(batches)
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
print("training")
for batch in batches:
    if stop: time.sleep(0.5); torch.save(next(batches), "ck"); sys.exit(143)
"""


def preempted(daemons, command):
    daemons.coordinator()
    daemons.worker("--grace", 0.2, env=os.environ | {"MOORAGE_SUSPENSION": "false"})
    job = (client := daemons.clients[0]).options(preemptible=True, grace=30).run(command)
    until(lambda: job.accepted() and "training" in job.logs())
    assert client.options(priority=5).run(["true"]).result() == job.result() == 0
    return job.logs()


@pytest.mark.parametrize("before", [[], ["bash", "-c", '"$@"; exit $?', "-"]])
def test_a_stopped_job_saves_while_its_helpers_live(daemons, project, before):
    (project / "train.py").write_text(SAVES)
    logs = preempted(daemons, [*before, "python", "train.py"])
    assert [line for line in logs.splitlines() if "start " in line] == [
        "start 0 False",
        "start 1 True",
    ]


@pytest.mark.heavy
def test_a_dataloader_lives_while_its_job_saves(daemons, project):
    (project / "train.py").write_text(WITH_A_DATALOADER)
    assert "resumed at tensor" in preempted(daemons, ["python", "train.py"])


def test_a_preemptible_command_returns_to_the_queue_when_its_worker_shuts_down(daemons, project):
    (project / "train.py").write_text(SAVES)
    daemons.coordinator()
    worker = daemons.worker("--grace", 0.2)
    job = daemons.clients[0].options(preemptible=True, grace=30).run(["python", "train.py"])
    until(lambda: job.accepted() and "training" in job.logs())
    worker.terminate()
    worker.wait()
    daemons.worker()
    assert job.result() == 0
    assert "start 1 True" in job.logs()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    with moorage.local(tmp_path_factory.mktemp("mixed"), simulate="t4,2xh100") as client:
        yield client


def models(client, job):
    job.result()
    model_of = {worker.id: worker.report.device.model for worker in client.workers()}
    return {model_of[line.split()[-1]] for line in job.logs().splitlines()}


def test_a_gang_has_one_model_unless_it_allows_a_mix(mixed):
    say = ["sh", "-c", "echo $MOORAGE_WORKER_ID"]
    assert len(models(mixed, mixed.options(needs="gpus=2").run(say))) == 1
    assert "of one model" in str(mixed.options(needs="gpus=3").run(say).exception())
    assert len(models(mixed, mixed.options(needs="gpus=3,mixed_models").run(say))) == 2


def test_a_launcher_is_started_once_for_all_its_gpus(mixed, project):
    (launcher := project / "torchrun").write_text("#!/bin/sh\necho processes $PET_NPROC_PER_NODE")
    launcher.chmod(0o755)
    (project / "go.sh").write_text("set -e\n# torchrun --nnodes 4\n./torchrun train.py")
    pair = mixed.options(needs="gpus=2")
    for command in (["./torchrun", "train.py"], ["bash", "go.sh"]):
        assert (job := pair.run(command)).result() == 0
        assert job.logs().count("processes 2") == job.logs().count("\n") == 1
    with pytest.raises(moorage.InvalidValue, match="4 processes on only 2 GPUs"):
        pair.run(["torchrun", "--nproc-per-node=4", "train.py"])
    with pytest.raises(moorage.InvalidValue, match="several hosts"):
        pair.run(["torchrun", "--nnodes", "2", "train.py"])


@pytest.mark.heavy
def test_torchrun_starts_a_rank_for_each_gpu(mixed, project):
    (project / "train.py").write_text(
        "import torch, torch.distributed as d; d.init_process_group('gloo');"
        "d.all_reduce(x := torch.ones(1)); print(f'sum {x.item()}');"
        "d.destroy_process_group()"  # Or gloo's threads now and then abort the exit.
    )
    job = mixed.options(needs="gpus=2").run(["torchrun", "train.py"])
    assert (job.result(), job.logs().count("sum 2.0")) == (0, 2)
