"""The batch script under a real Slurm: two nodes on this host, whose GPUs are only device files."""

import contextlib
import os
import socket
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest

from moorage.coordinator.pools.providers.registry import provider_of
from moorage_protocol.host.pool_settings import read_pools
from moorage_protocol.model.events import NodeDrained
from tests.support.paths import ROOT
from tests.support.processes import assert_verifies, logged, until

SCRIPT = ROOT / "deploy/slurm/lend.sbatch"
pytestmark = pytest.mark.usefixtures("own_network")

CONFIG = """
ClusterName=check
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={dir}/munge
StateSaveLocation={dir}
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/%n.pid
SlurmdSpoolDir={dir}/%n
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=2 Gres=gpu:2
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=a,b Default=YES
"""

POOL = """
[pools.lent]
provider = "slurm"
gpu = "t4"
gpus = 2
max = 1
idle = "1s"
script = "{script}"
key = "worker.key"
args = ["--time=1:00:00", "--chdir={dir}"]
worker_args = ["--simulate", "2xt4", "--config", "{dir}/worker.toml"]
"""


class Slurm:
    def __init__(self, dir):
        self.dir, self.env = dir, os.environ | {"SLURM_CONF": f"{dir}/slurm.conf"}

    def __call__(self, *argv, **env):
        done = subprocess.run(
            argv, env=self.env | env, cwd=self.dir, capture_output=True, text=True
        )
        return done.stdout.strip()

    def lend(self, key, *flags, **env):
        argv = "sbatch", "--parsable", *flags, SCRIPT, "--simulate", "2xt4"
        return self(*argv, MOORAGE_KEY=str(key), TMPDIR=str(self.dir), **env)

    def outcome(self, job):
        until(lambda: not self("squeue", "--noheader", f"--jobs={job}"))
        print((self.dir / f"slurm-{job}.out").read_text())
        return self("squeue", "--noheader", f"--jobs={job}", "--states=all", "--format=%T")


@pytest.fixture(scope="module")
def slurm():
    with contextlib.ExitStack() as stack:
        dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Short, for the sockets.
        host = socket.gethostname().partition(".")[0]
        (dir / "slurm.conf").write_text(CONFIG.format(dir=dir, host=host))
        (dir / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        (dir / "munge.key").write_bytes(os.urandom(128))
        (dir / "munge.key").chmod(0o600)
        dir.chmod(0o755)
        slurm = Slurm(dir)

        def start(*argv):
            process = subprocess.Popen(argv, env=slurm.env, cwd=dir)
            stack.callback(stack.enter_context(process).kill)

        files = [f"--{kind}-file={dir}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={dir}/munge", *files)
        until((dir / "munge").exists)
        start("slurmctld", "-D")
        for node in "ab":
            (dir / node).mkdir()
            start("slurmd", "-D", "-N", node)
        until(lambda: slurm("sinfo", "--noheader", "--format=%D %t") == "2 idle")
        yield slurm


@pytest.fixture
def pool(daemons, tmp_path):
    daemons.coordinator("--listen", "tcp://127.0.0.1:7411")
    client = daemons.connect()
    client.keys.create("slurm", tmp_path / "worker.key", role="worker")
    return client, tmp_path / "worker.key"


def states(client, job):
    return [w.state for w in client.workers() if ("slurm_job", job) in w.report.labels]


def hold(started, released):
    import os
    import time

    started.touch()
    while not released.exists():
        time.sleep(0.02)
    return [name for name in os.environ if name.startswith("SLURM_")]


def test_a_drain_lets_jobs_finish_and_spares_other_allocations(slurm, pool, tmp_path):
    client, key = pool
    first = slurm.lend(key, "--nodes=2")
    until(lambda: states(client, first) == ["present"] * 4)
    session = client.session(list)
    session.call("append", 1).result()
    job = client.options(retries=0).submit(hold, tmp_path / "started", tmp_path / "released")
    until((tmp_path / "started").exists)
    second = slurm.lend(key)
    until(lambda: states(client, second) == ["present"] * 2)

    slurm("scancel", "--batch", "--signal=USR1", first)
    until(lambda: "present" not in states(client, first))
    assert "draining" in states(client, first)
    (tmp_path / "released").touch()
    assert job.result() == []
    assert slurm.outcome(first) == "COMPLETED"
    assert states(client, second) == ["present"] * 2
    assert session.call("copy").result() == [1]

    slurm("scancel", second)
    assert slurm.outcome(second) == "CANCELLED"
    assert not list(slurm.dir.glob("moorage.*"))


def test_near_the_time_limit_a_long_job_is_stopped_and_retried(slurm, pool, daemons, tmp_path):
    client, key = pool
    lent = slurm.lend(key, FINISH_WITHIN="3")
    until(lambda: states(client, lent) == ["present"] * 2)
    job = client.submit(hold, tmp_path / "started", tmp_path / "released")
    until((tmp_path / "started").exists)
    daemons.worker()

    slurm("scontrol", "update", f"JobId={lent}", "TimeLimit=10")  # So Slurm's warning is due.
    until(lambda: "present" not in states(client, lent), timeout=90)
    assert slurm.outcome(lent) == "COMPLETED"
    (tmp_path / "released").touch()
    assert job.result() == []
    attempts = job.explain().attempts
    assert [f"-slurm{lent}." in attempt.worker for attempt in attempts] == [True, False]


def test_workers_that_cannot_start_give_the_allocation_back(slurm, tmp_path):
    (tmp_path / "worker.key").write_text("not a key")
    job = slurm.lend(tmp_path / "worker.key")
    assert slurm.outcome(job) == "FAILED"
    assert "is not a key file" in (slurm.dir / f"slurm-{job}.out").read_text()


def test_a_pool_starts_an_allocation_for_a_job_and_gives_it_back(slurm, daemons, tmp_path):
    (tmp_path / "pools.toml").write_text(POOL.format(script=SCRIPT, dir=slurm.dir))
    # Of the variables that keep tests apart from what this machine has, none reaches a node.
    (slurm.dir / "worker.toml").write_text("find_engines = false")
    (tmp_path / "home").mkdir()
    env = slurm.env | {"TMPDIR": str(slurm.dir), "HOME": str(tmp_path / "home")}
    env["SBATCH_EXPORT"] = "NONE"  # As some sites have it. The node must still get its id and key.
    flags = "--listen", "tcp://127.0.0.1:7411", "--config", tmp_path / "pools.toml"
    daemons.start("coordinator", *flags, env=env)
    client = daemons.connect()
    client.keys.create("slurm", tmp_path / "worker.key", role="worker")
    assert not client.workers()
    assert not slurm("squeue", "--noheader")

    job = client.options(needs="gpu").submit(hold, tmp_path / "started", tmp_path / "released")
    until((tmp_path / "started").exists)
    [node] = client.pools()[0].nodes
    lent, name, gpus, limit = slurm("squeue", "--noheader", "--format=%i %j %b %l").split()
    assert (name, gpus[-5:], limit) == (node.id, "gpu:2", "1:00:00")
    until(lambda: states(client, lent) == ["present"] * 2)
    [settings] = read_pools(tomllib.loads((tmp_path / "pools.toml").read_text())["pools"], "pools")
    with pytest.MonkeyPatch.context() as patch:  # The coordinator's next listing is 10 s away.
        patch.setenv("SLURM_CONF", env["SLURM_CONF"])
        assert provider_of(settings, client.status().log).nodes() == {node.id: True}
        assert provider_of(settings, "another").nodes() == {}

    (tmp_path / "released").touch()
    assert job.result() == []
    assert slurm.outcome(lent) == "CANCELLED"
    until(lambda: not client.pools()[0].nodes)
    assert [event.why for event in logged(daemons.dir, NodeDrained)] == ["it was idle for 1 s"]
    assert not list(slurm.dir.glob("moorage.*"))
    assert_verifies(daemons.dir)
