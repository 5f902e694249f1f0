"""Suspension with real processes. CPU workers stop and continue them."""

import contextlib
import signal
import socket
import sys
import threading
import time
import urllib.request

import psutil
import pytest

import moorage
from moorage_protocol.model import events as e
from tests.support.processes import (
    MOORAGE,
    assert_verifies,
    cli,
    cli_json,
    held_until,
    is_gone,
    logged,
    nap_seconds,
    running,
    until,
)
from tests.support.pty import Typist


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    dir = tmp_path_factory.mktemp("one")
    with moorage.local(dir, workers=1, cpu=True, grace=0.5) as client:
        yield client
    assert_verifies(dir)


@pytest.fixture
def client(one, project):
    yield one.options(code=False)
    one.cancel(one.jobs(state=["queued", "running", "suspended", "parked"]))
    for tenant in one.tenants():
        one.set_tenant(tenant.name)


@pytest.fixture
def tenant(client):
    with contextlib.ExitStack() as stack:

        def connect(name):
            made = moorage.connect(client.dir, tenant=name)
            stack.callback(made.__exit__, BaseException)
            return made.options(code=False)

        yield connect


def started(job):
    until(lambda: job.accepted() and job.logs())
    return job


def reaches(job, state):
    until(lambda: job.info().state == state)
    return job


def napping(client):
    """A job, and the processes of its that sleep: one of them in a session of its own."""
    nap = nap_seconds()
    job = client.run(["sh", "-c", f"setsid sleep {nap} & echo up; sleep {nap}; :"])
    until(lambda: len(found := running(nap)) == 2 and {p.name() for p in found} == {"sleep"})
    return job, running(nap)


def states(processes):
    return {process.status() for process in processes}


def count_until(gate):
    import os

    print("up")
    while not os.path.exists(gate):
        time.sleep(0.01)
    return moorage.context().attempt


@pytest.mark.parametrize("needs", ["", "gpus=1", "cpus=1", "host_memory=200MiB"])
def test_a_preempted_function_goes_on_where_it_was(client, project, needs):
    chosen = client.options(preemptible=True, retries=0, needs=needs)
    low = started(chosen.submit(count_until, project / "end"))
    older = client.submit(time.time)
    urgent = started(client.options(priority=1).run(held_until(project / "go")))
    assert low.info().state == "suspended"
    assert f"first claim on {low.info().worker}, and waits for job {urgent.id}" in str(
        low.explain()
    )
    assert low.id in [info.id for info in client.jobs(state="suspended")]
    assert client.status().jobs["suspended"] == 1
    (project / "go").touch()
    reaches(low, "running")
    assert older.info().state == "queued"
    (project / "end").touch()
    assert (low.result(), low.logs(), low.info().suspension.count) == (1, "up\n", 1)
    assert f"suspended for a more urgent job (job {urgent.id})" in str(low.explain())


def test_a_job_whose_own_timeout_ran_out_meanwhile_starts_again(client, project):
    command = ["timeout", "3", "sh", "-c", "echo up; [ $MOORAGE_RESTARTS = 1 ] || exec sleep 600"]
    job = started(client.options(preemptible=True).run(command))
    assert client.options(priority=1).run(["sleep", "3"]).result() == 0
    assert (job.result(), job.logs().count("up")) == (0, 2)


def test_an_urgent_job_that_waits_for_the_suspended_one_changes_places_with_it(client, project):
    low = started(client.options(preemptible=True).run(held_until(project / "go")))
    wait = ["sh", "-c", 'touch go; exec "$@"', "-", *MOORAGE, "wait", low.id]
    assert (client.options(priority=1).run(wait).result(60), low.result()) == (0, 0)
    assert low.logs() == "up\n"


def test_all_processes_stand_still_until_a_user_resumes_them(client):
    job, naps = napping(client)
    assert cli_json("suspend", job.id, dir=client.dir)[0]["state"] == "suspended"
    assert states(naps) == {psutil.STATUS_STOPPED}
    assert client.submit(abs, -1).result() == 1
    until(lambda: [(row.job, row.state) for row in client.top()] == [(job.id, "suspended")])
    assert f"moorage resume {job.id}" in cli("explain", job.id, dir=client.dir).stdout
    assert "is suspended" in cli("exec", job.id, "--", "true", dir=client.dir).stderr
    assert cli("resume", job.id, dir=client.dir).returncode == 0
    reaches(job, "running")
    assert psutil.STATUS_STOPPED not in states(naps)


def test_a_process_that_was_stopped_before_stays_so(client):
    job, naps = napping(client)
    naps[0].suspend()
    until(lambda: naps[0].status() == psutil.STATUS_STOPPED)
    job.suspend()
    job.resume()
    reaches(job, "running")
    assert [nap.status() == psutil.STATUS_STOPPED for nap in naps] == [True, False]


def test_a_process_that_is_continued_behind_its_workers_back_is_stopped_again(client):
    job, naps = napping(client)
    job.suspend()
    naps[0].resume()
    until(lambda: states(naps) == {psutil.STATUS_STOPPED})


def test_its_timeout_and_its_usage_stand_still(client, tenant, project):
    job = started(tenant("timed").options(timeout=4).run(held_until(project / "go")))
    job.suspend()
    until(lambda: job.info().suspension.seconds > 4.5 or client.submit(time.sleep, 0.5).result())
    (project / "go").touch()
    job.resume()
    assert (job.result(), job.info().seconds < 4) == (0, True)
    (row,) = cli_json("audit", "usage", "--tenant", "timed", dir=client.dir)
    assert 0 < row["cpu_worker_seconds"] < 4.5


def test_a_timeout_still_comes_after_a_suspension(client):
    job, _ = napping(client)
    job.suspend()
    job.update(timeout=0.01)
    job.resume()
    assert isinstance(job.exception(), moorage.JobTimedOut)


def test_a_cancel_ends_a_suspended_job(client):
    job, naps = napping(client.options(grace=600))
    job.suspend()
    assert job.cancel()
    assert not any(nap.is_running() for nap in naps)


def test_what_cannot_be_suspended_says_why(client):
    job, _ = napping(client)
    waiting = client.run(["true"])
    with pytest.raises(moorage.InvalidValue, match="`moorage hold` keeps"):
        waiting.suspend()
    job.cancel()
    waiting.result()
    with pytest.raises(moorage.InvalidValue, match="is succeeded"):
        waiting.resume()


def test_the_host_memory_that_it_takes_is_reserved_first(client, project):
    def large(gate):
        block = b"x" * (400 << 20)
        return count_until(gate), len(block)

    job = started(client.submit(large, project / "go"))
    assert job.suspend().suspension.host_memory > 400 << 20
    orders = [each for each in logged(client.dir, e.SuspendOrdered) if each.job == job.id]
    assert [order.host_memory > 400 << 20 for order in orders] == [False, True]
    most = client.workers()[0].report.host_memory
    greedy = client.options(needs=moorage.Needs(host_memory=most - (200 << 20))).submit(abs, -1)
    assert "of memory reserved" in str(greedy.explain())
    (project / "go").touch()
    job.resume()
    assert (job.result(), greedy.result()) == ((1, 400 << 20), 1)


def test_long_jobs_of_two_tenants_take_turns(client, tenant):
    client.set_tenant("*", time_slice="0.5s")
    jobs = [napping(tenant(name).options(preemptible=True))[0] for name in "ab"]
    until(lambda: all((known := job.info().suspension) and known.count > 1 for job in jobs))
    assert [job.info().attempts for job in jobs] == [1, 1]


def test_an_unused_shell_lends_its_worker_and_keeps_its_variables(client, project):
    client.set_tenant("*", suspend_idle="0.5s")
    with Typist([*MOORAGE, "shell"], {"MOORAGE_DIR": str(client.dir)}) as typist:
        typist.type("kept=6; sh -c 'echo $((7*7)); read n; echo $((n*n))'\n")
        typist.expect("49")
        (shell,) = client.jobs(state="running")
        other, naps = napping(client.options(preemptible=True))
        typist.expect("suspended as unused")
        assert client.job(shell).info().cause == "since nobody used it"
        client.set_tenant("*")
        typist.type("9\n")
        typist.expect("81")
        assert states(naps) == {psutil.STATUS_STOPPED}
        typist.type("echo $((kept*7)); exit\n")
        typist.expect("42")
        assert (typist.status(), "Stopped" in typist.screen) == (0, False)
    reaches(other, "running")


def test_a_service_gives_way_once_it_is_unused_and_comes_back_for_a_request(client, project):
    (project / "page").write_text("served")
    script = 'exec "$0" -m http.server -b 127.0.0.1 $MOORAGE_PORT 2> /dev/null'
    service = client.options(restart="always").run(["sh", "-c", script, sys.executable])
    port = int(until(lambda: service.accepted() and service.info().address).rpartition(":")[2])

    def connection():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))

    with until(connection):
        client.set_tenant("*", suspend_idle="0.5s")
        other = client.run(held_until(project / "go"))
        time.sleep(4)
        assert (service.info().state, other.info().state) == ("running", "queued")
    started(other)
    assert service.info().state == "suspended"
    threading.Timer(0.5, (project / "go").touch).start()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/page", timeout=60) as answer:
        assert answer.read() == b"served"
    assert (other.result(), service.info().attempts) == (0, 1)


def test_a_batch_job_that_does_nothing_is_not_taken_for_unused(client):
    client.set_tenant("*", suspend_idle="0.1s")
    job, _ = napping(client)
    waiting = client.run(["true"])
    until(lambda: [row for row in client.top() if row.activity.idle_seconds > 3])
    assert (job.info().suspension, waiting.info().state) == (None, "queued")


class Slow:
    def __init__(self, seconds):
        time.sleep(seconds)
        self.count = 0

    def add(self, seconds=0):
        print("up")
        time.sleep(seconds)
        self.count += 1
        return self.count


def test_a_session_that_is_slow_to_open_is_suspended_and_not_parked(client):
    with client.session(Slow, 2.1) as session:
        assert session.call("add").result() == 1
        assert client.submit(abs, -1).result() == 1
        assert (session.info().state, session.info().cause) == ("suspended", "to make room")
        assert (session.call("add").result(), session.info().session.generation) == (2, 1)
        client.job(session.id).suspend()
        session.park()
        assert (session.call("add").result(), session.info().session.generation) == (3, 2)


def test_a_drain_does_not_harm_a_suspended_session_that_cannot_be_saved(client):
    with client.options(recovery="none").session(socket.socket) as session:
        descriptor = session.call("fileno").result()
        assert client.submit(abs, -1).result() == 1
        assert session.info().state == "suspended"
        client.drain(worker := session.info().worker)
        reaches(session, "running")
        assert session.call("fileno").result() == descriptor
        client.drain(worker, undo=True)


def test_a_call_ends_with_a_session_that_is_cancelled_while_suspended(client, project):
    session, mark = client.session(list), project / "began"
    call = session.call(lambda _: (mark.touch(), time.sleep(600)))
    until(mark.exists)
    client.job(session.id).suspend()
    client.job(session.id).cancel()
    until(call.done)
    assert call.info().state in ("cancelled", "failed")
    assert client.submit(pow, 2, 3).result(30) == 8


def test_a_calls_timeout_stands_still_with_its_session(client):
    with client.session(Slow, 0) as session:
        call = started(session.options(timeout=4).call("add", 2))
        whole = client.job(session.id)
        whole.suspend()
        time.sleep(4.5)
        whole.resume()
        assert call.result() == 1


@pytest.fixture
def alone(daemons, project):
    """A coordinator, a worker and a client."""
    return daemons.coordinator(), daemons.worker(), daemons.clients[0].options(code=False)


def test_a_restart_of_the_coordinator_in_the_middle_changes_nothing(daemons, alone, project):
    coordinator, worker, client = alone
    low, naps = napping(client.options(preemptible=True))
    worker.send_signal(signal.SIGSTOP)
    urgent = client.options(priority=1).run(held_until(project / "go"))
    until(lambda: low.info().suspension)
    daemons.kill(coordinator)
    worker.send_signal(signal.SIGCONT)
    coordinator = daemons.coordinator()
    started(urgent)
    assert states(naps) == {psutil.STATUS_STOPPED}
    daemons.kill(coordinator)
    (project / "go").touch()
    daemons.coordinator()
    assert (reaches(low, "running").info().attempts, urgent.result()) == (1, 0)
    assert psutil.STATUS_STOPPED not in states(naps)


@pytest.mark.parametrize("retries", [None, 0])
def test_a_killed_worker_leaves_nothing_frozen(daemons, alone, project, retries):
    _, worker, client = alone
    low, naps = napping(client.options(preemptible=True, retries=retries))
    started(client.options(priority=1).run(held_until(project / "go")))
    daemons.kill(worker)
    until(lambda: all(is_gone(nap.pid) for nap in naps))
    daemons.worker()
    if retries == 0:
        assert isinstance(low.exception(), moorage.WorkerLost)
    else:
        until(lambda: low.logs().count("up") == 2)


def test_a_worker_that_shuts_down_lets_a_suspended_job_save(alone, project):
    _, worker, client = alone
    script = "trap 'echo saved > state; exit' TERM; echo up; while :; do sleep .02; done"
    job = started(client.options(preemptible=True).run(["sh", "-c", script]))
    started(client.options(priority=1).run(held_until(project / "go")))
    worker.terminate()
    assert (worker.wait(60), (project / "state").read_text()) == (0, "saved\n")
    reaches(job, "queued")


def test_a_drain_lets_a_suspended_job_finish(client, project):
    low = started(client.options(preemptible=True).run(held_until(project / "end")))
    started(client.options(priority=1).run(held_until(project / "go")))
    with contextlib.ExitStack() as stack:
        stack.callback(client.drain, low.info().worker, undo=True)
        client.drain(low.info().worker)
        (project / "go").touch()
        reaches(low, "running")
        assert client.workers()[0].state == "draining"
        (project / "end").touch()
        assert (low.result(), client.workers()[0].state) == (0, "drained")
