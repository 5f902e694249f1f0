"""Two coordinators, a database, two workers and a laptop, under load, through one fault after
another. `-rP` prints how long each interrupted the service.
"""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.integration.namespaces.network import Network
from tests.support.postgres import Postgres
from tests.support.processes import MOORAGE, until

pytestmark = [pytest.mark.namespaces, pytest.mark.timeout(900)]
PORT = 7411


class Site:
    def __init__(self, root, network, store):
        self.root, self.network, self.store = root, network, store
        self.processes, self.finished = {}, []

    def _environment(self, host):
        home = str(self.root / host)
        return os.environ | {"XDG_CONFIG_HOME": home, "XDG_STATE_HOME": home}

    def _on(self, host):
        return self.network.on(host)

    def _place_of_payloads(self):
        return "--shared", self.root / "shared"

    def start(self, host, *argv, **how):
        argv = [*self._on(host), *map(str, argv)]
        self.processes[host] = subprocess.Popen(argv, env=self._environment(host), **how)

    def run(self, host, *args):
        argv = [*self._on(host), *MOORAGE, *map(str, args)]
        how = {"env": self._environment(host), "cwd": self.root, "timeout": 200}
        done = subprocess.run(argv, capture_output=True, text=True, **how)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def coordinator(self, host, lease=8):
        both = ",".join(f"tcp://{self.network.addresses[each]}:{PORT}" for each in "ab")
        where = "--listen", f"tcp://0.0.0.0:{PORT}", "--advertise", both
        store = "--store", self.store, *self._place_of_payloads()
        self.start(host, *MOORAGE, "coordinator", *where, *store, "--lease", lease)

    def listens(self, host):
        table = Path(f"/proc/{self.processes[host].pid}/net/tcp").read_text()
        return f":{PORT:04X} 00000000:0000 0A" in table

    def pair(self):
        """The active coordinator and the standby, once there is one of each."""
        until(lambda: self.listens("a") != self.listens("b"))
        return ("a", "b") if self.listens("a") else ("b", "a")

    def workers(self):
        found = json.loads(self.run("laptop", "workers", "--json"))
        return {worker["id"] for worker in found if worker["state"] == "present"}

    def start_load(self, *args):
        script = Path(__file__).with_name("load.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.start("laptop", sys.executable, "-P", script, self.root / "starts", *args, **pipes)
        lines = map(json.loads, self.processes["laptop"].stdout)
        self.reader = threading.Thread(target=lambda: [self.finished.append(x) for x in lines])
        self.reader.start()

    def served_since(self, moment, kinds=("small", "call", "large")):
        """Seconds until a job that was submitted after `moment` had its result."""

        def done(kind):
            assert self.processes["laptop"].poll() is None, "the load has stopped"
            new = (job for job in self.finished if job["began"] > moment and job["kind"] in kind)
            return [job["ended"] for job in new if job["result"] == "right"]

        for kind in kinds:
            until(lambda: done([kind]), 150)  # noqa: B023
        return min(done(["small", "call", "large", "once"])) - moment

    def kill(self, host):
        """With all that it has started."""
        if (process := self.processes[host]).poll() is None:
            for each in (process, *psutil.Process(process.pid).children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()

    def close(self):
        for host in self.processes:
            self.kill(host)


@pytest.fixture
def site(tmp_path):
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with Network("db", "a", "b", "w1", "w2", "laptop") as network, contextlib.ExitStack() as stack:
        database = Postgres(network.addresses["db"], 5432, network.on("db"))
        stack.callback(database.close)
        site = Site(tmp_path, network, database.new_database())
        stack.callback(site.close)
        site.database = database
        yield site


def set_up(site):
    site.coordinator("a")
    until(lambda: site.listens("a"))
    site.coordinator("b")
    site.run("a", "keys", "create", "hosts", "--role", "worker")
    site.run("a", "keys", "create", "ann", "--tenant", "lab")
    for host in ("w1", "w2"):
        site.run(host, "join", "hosts.key", "--no-start")
        site.start(host, *MOORAGE, "worker", "--cpu", "--name", host, "--memory-limit", "1GiB")
    site.run("laptop", "join", "ann.key")
    until(lambda: site.workers() == {"w1", "w2"}, 150)


def faults(site):
    """Each yields its name and its time. It lasts until the cluster has served again."""
    network = site.network
    for host in ("w1", "laptop"):
        network.cut(host)
        time.sleep(3)
        network.mend(host)
        yield f"{host} cut off for 3 s, from the end of that", time.monotonic()

    for host in ("w1", "w2"):  # One of them has the session.
        network.cut(host)
        until(lambda: host not in site.workers())  # noqa: B023
        yield f"{host} cut off, from the end of its lease", time.monotonic()
        network.mend(host)
        until(lambda: host in site.workers())  # noqa: B023

    for what, others in (("the database", ["db"]), ("all hosts", [])):
        active, standby = site.pair()
        network.cut(active, *others)
        yield f"the active coordinator cut off from {what}", time.monotonic()
        assert site.listens(standby)
        network.mend(active, *others)

    active, standby = site.pair()
    site.processes[active].send_signal(signal.SIGSTOP)
    yield "the active coordinator frozen", time.monotonic()
    site.processes[active].send_signal(signal.SIGCONT)
    yield "it wakes", time.monotonic()
    assert site.pair() == (standby, active)

    site.processes[standby].kill()
    yield "the active coordinator killed", time.monotonic()
    site.processes[standby].wait()
    site.coordinator(standby)

    for crash in (False, True):
        site.database.restart(crash)
        yield f"PostgreSQL {'crashed' if crash else 'restarted'}, from its start", time.monotonic()


def end_load_and_check(site):
    """Gives the log's events, by their type."""
    site.processes["laptop"].stdin.close()
    assert site.processes["laptop"].wait(200) == 0
    site.reader.join()

    results = collections.Counter((job["kind"], job["result"]) for job in site.finished)
    print(dict(results))
    assert {result for _, result in results.keys() - {("once", "WorkerLost")}} == {"right"}
    starts = (site.root / "starts").read_text().split()
    assert len(set(starts)) == len(starts) >= results["once", "right"]

    lines = site.run("db", "events", "--json", "--log", site.store).splitlines()
    events = collections.defaultdict(list)
    for event in map(json.loads, lines):
        events[event["type"]].append(event)
    submitted = [event["work"] for event in events["job_submitted"]]
    told = sorted(job["id"] for job in site.finished)
    assert sorted(work["id"] for work in submitted if work.get("kind") != "session") == told
    outcomes = sorted(event["job"] for event in events["job_finished"])
    assert outcomes == sorted(work["id"] for work in submitted)
    return events


def test_nothing_is_lost_or_doubled(site):
    set_up(site)
    site.start_load()
    site.served_since(time.monotonic())
    for name, moment in faults(site):
        print(f"{site.served_since(moment):5.1f} s  {name}")
    events = end_load_and_check(site)
    assert len(events["coordinator_started"]) >= 7
    assert {event["worker"] for event in events["worker_gone"]} == {"w1", "w2"}
    site.run("db", "audit", "verify", "--log", site.store, "--checkpoint", latest_checkpoint(site))


def latest_checkpoint(site):
    return max((site.root / "shared/checkpoints").iterdir())
