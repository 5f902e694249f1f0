"""Holding, changing and repeating jobs, arrays, and what a job waits for."""

import json
import time
from concurrent.futures import wait
from datetime import datetime, timedelta

import pytest

import moorage
from moorage_protocol.model import events as e
from tests.support.processes import cli, cli_json, held_until, logged, until


def state_of(job):
    job.accepted()
    return job.info().state


def test_a_held_job_starts_only_when_it_is_released(client):
    job = client.options(hold=True).submit(abs, -1)
    assert client.submit(abs, -2).result() == 2
    assert (state_of(job), job.info().cause) == ("held", "it waits for `moorage release`")
    assert cli("release", job.id, dir=client.dir).returncode == 0
    assert job.result() == 1
    assert "has finished" in cli("hold", job.id, dir=client.dir).stderr


def test_updates_and_holds_change_the_order_of_the_queue(client, tmp_path):
    busy = [client.run(held_until(tmp_path / name)) for name in "ab"]
    until(lambda: all(state_of(job) == "running" for job in busy))
    note = ["sh", "-c", 'echo $0 >> "$1"']
    first, second, third = (client.run([*note, name, tmp_path / "order"]) for name in "123")
    first.update(hold=True)
    assert cli_json("update", third.id, "--priority", 7, dir=client.dir)[0]["priority"] == 7
    (tmp_path / "a").touch()
    second.result()
    first.update(hold=False)
    first.result()
    assert (tmp_path / "order").read_text().split() == ["3", "2", "1"]
    with pytest.raises(moorage.InvalidValue, match="has started, so only its timeout"):
        busy[1].update(priority=1)
    busy[1].update(timeout=0.01)
    assert isinstance(busy[1].exception(), moorage.JobTimedOut)


def test_one_of_many_equal_calls_can_be_changed(client, tmp_path):
    busy = [client.run(held_until(tmp_path / "go")) for _ in range(2)]
    until(lambda: all(state_of(job) == "running" for job in busy))
    jobs = [client.submit(abs, -number) for number in range(200)]
    jobs[50].update(hold=True), jobs[90].update(priority=1), jobs[120].update(timeout=100)
    (tmp_path / "go").touch()
    wait(jobs[:50] + jobs[51:])
    assert jobs[50].update(hold=False).state != "held"
    assert [job.result() for job in jobs] == [*range(200)]


def test_a_running_job_can_get_more_time(client, tmp_path):
    job = client.options(timeout=3).run(held_until(tmp_path / "go"))
    until(lambda: state_of(job) == "running")
    job.update(timeout=None)
    until(lambda: job.info().seconds > 3.5)
    (tmp_path / "go").touch()
    assert job.result() == 0


def test_needs_are_changed_only_to_those_that_can_be_met(client):
    job = client.options(needs="bf16", wait=True).submit(abs, -3)
    assert (state_of(job), job.info().needs) == ("queued", "bf16")
    job.update(needs="cpus=1")
    assert job.result() == 3
    other = client.options(hold=True).submit(abs, -4)
    with pytest.raises(moorage.InvalidValue, match="nothing was changed"):
        other.update(needs="bf16")
    with pytest.raises(moorage.InvalidValue, match="Did you mean 'priority'"):
        other.update(priorty=1)
    other.cancel()


def test_a_job_waits_for_its_start_time(client):
    due = datetime.now() + timedelta(seconds=1.5)
    soon = client.options(start_at=due).submit(time.time)
    later = client.options(start_at="2h").submit(abs, -5)
    assert soon.result() >= due.timestamp() - 0.002
    assert state_of(later) == "held"
    assert "it starts in " in str(later.explain())
    later.update(start_at="now")
    assert later.result() == 5


def test_after_any_waits_for_an_end_of_any_kind(client, tmp_path):
    failing = client.run(["sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep .02; done; exit 1"])
    cleanup = client.options(after_any=failing).submit(abs, -1)
    strict = client.options(after=failing).submit(abs, -2)
    both = client.options(after_any=failing, after=strict).submit(abs, -3)
    assert state_of(cleanup) == "blocked"
    (tmp_path / "go").touch()
    assert cleanup.result() == 1
    assert isinstance(strict.exception(), moorage.DependencyFailed)
    assert isinstance(both.exception(), moorage.DependencyFailed)
    assert client.options(after_any=[failing, strict]).submit(abs, -4).result() == 4


def fail_once(error):
    if moorage.context().restarts == 0:
        raise error
    return moorage.context().restarts


def test_only_the_listed_failures_are_retried(client):
    patient = client.options(retry_on=OSError)
    assert patient.submit(fail_once, ConnectionError()).result() == 1
    assert isinstance(patient.submit(fail_once, KeyError()).exception(), KeyError)
    script = ["sh", "-c", "echo $MOORAGE_RESTARTS; exit $0"]
    listed, other = (client.options(retry_on=75, retries=2).run([*script, s]) for s in ("75", "3"))
    assert (listed.exception().returncode, listed.info().attempts) == (75, 3)
    assert (other.exception().returncode, other.logs()) == (3, "0\n")
    slow = ["sh", "-c", "[ $MOORAGE_RESTARTS = 1 ] || sleep 60"]
    assert client.options(retry_on="timeout", timeout=2).run(slow).result() == 0
    with pytest.raises(moorage.InvalidValue, match="a command has exit statuses"):
        patient.run(["true"])


def test_rerun_has_the_code_as_it_was(client, project):
    (project / "say.py").write_text("import sys; print('old', sys.argv[1])")
    job = client.options(env={"A": "1"}).run(["python", "say.py", "x"])
    job.result()
    (project / "say.py").write_text("print('new')")
    again = client.job(cli("rerun", job.id, dir=client.dir).stdout.strip())
    assert (again.result(), again.logs()) == (0, "old x\n")
    assert again.id != job.id
    (call := client.submit(pow, client.submit(abs, -2), 3)).result()
    assert call.rerun().result() == 8
    with pytest.raises(moorage.InvalidValue, match="that has finished"):
        (held := client.options(hold=True).run(["true"])).accepted() and held.rerun()
    held.cancel()


def test_show_gives_the_whole_command_and_only_its_submitter_the_variables(hosts, project):
    ann, bob = hosts.client("ann", tenant="lab"), hosts.client("bob", tenant="lab")
    options = {"env": {"TOKEN": "made-up"}, "priority": 3, "timeout": "2h", "hold": True}
    (job := ann.options(**options).run(["echo", "two words", "x" * 300])).accepted()

    def shown(name, **key):
        return cli("show", job.id, "--json", env={"MOORAGE_KEY": str(hosts.key(name, **key))})

    own = json.loads(shown("ann").stdout)
    assert own["command"] == ["echo", "two words", "x" * 300]
    assert (own["env"], own["priority"], own["cwd"]) == (["TOKEN=made-up"], 3, str(project))
    assert json.loads(shown("bob").stdout)["env"] == ["TOKEN=..."]
    for refused in (shown("eve", tenant="other"), shown("auditor", role="auditor")):
        assert (refused.returncode > 0, refused.stdout) == (True, "")
    line = hosts.client("eve", tenant="other")._connection
    with pytest.raises(moorage.Error):
        line.ask(moorage.client.jobs.terms.update_of(job.id, {"hold": False}, line))
    assert bob.job(job.id).update(hold=False).id == job.id
    assert [fact.by for fact in logged(hosts.dir, e.HoldChanged)] == ["bob"]
    job.result()
    with pytest.raises(moorage.InvalidValue, match="has variables of ann"):
        bob.job(job.id).rerun()
    assert job.rerun().result() == 0


def test_show_does_not_call_the_input_of_a_sessions_call_lost(client):
    with client.session(list) as session:
        (call := session.call("append", 1)).result()
        shown = cli_json("show", call.id, dir=client.dir)
    assert (shown["state"], shown.get("input")) == ("succeeded", None)


def test_a_client_cannot_change_the_owners_jobs_or_join_anothers_array(hosts, project):
    array = hosts.owner.options(hold=True).run_array(["true"], "0-1")
    assert array[1].accepted()
    with pytest.raises(moorage.InvalidValue, match="the cluster's owner's"):
        hosts.client("dan", tenant="default").job(array[0].id).update(hold=False)
    eve = hosts.client("eve", tenant="other")
    eve.options(tags=[f"array={array.id}"]).run_array(["true"], [0])[0].result()
    assert [job.id for job in hosts.owner.array(array.id)] == [job.id for job in array]
    hosts.owner.cancel(array)


def test_jobs_shows_elapsed_time_needs_and_priority(client):
    client.options(name="listed", needs="cpus=1", priority=4).run(["sleep", "0.1"]).result()
    head, row = cli("jobs", "--name", "listed", dir=client.dir).stdout.splitlines()
    for column, text in (("PRIORITY", "4"), ("NEEDS", "cpus=1")):
        assert row[head.upper().index(column) :].split()[0] == text
    assert "ELAPSED" in head.upper()
    assert client.jobs(name="listed")[0].seconds >= 0.1


def test_an_array_keeps_to_its_throttle_and_is_handled_as_one(client, project):
    script = "mkdir busy && sleep .05 && rmdir busy && [ -e fixed -o $MOORAGE_ARRAY_INDEX != 4 ]"
    started = cli("run", "-d", "--array", "0-8:2%1", "--hold", "sh", "-c", script, dir=client.dir)
    array = client.array(started.stdout.strip())
    assert [(job.info().index, job.info().state) for job in array] == [
        (index, "held") for index in (0, 2, 4, 6, 8)
    ]
    assert cli("jobs", dir=client.dir).stdout.count(array.id) == 1
    assert cli("release", array.id, dir=client.dir).returncode == 0
    assert cli("wait", array.id, dir=client.dir).returncode == 1
    assert [bool(job.exception()) for job in array] == [False, False, True, False, False]
    assert cli_json("show", f"{array.id}_4", dir=client.dir)["id"] == array[2].id
    assert cli_json("show", array.id, dir=client.dir)["state"] == "4 succeeded, 1 failed"
    assert array[2].id in cli("explain", array.id, dir=client.dir).stdout
    (project / "fixed").touch()
    assert len(cli("rerun", array.id, dir=client.dir).stdout.split()) == 1
    assert cli("wait", array.id, dir=client.dir).returncode == 0


def test_an_array_is_followed_widened_and_cancelled(client, tmp_path):
    done = cli("run", "--array", "1,3", "sh", "-c", "echo i$MOORAGE_ARRAY_INDEX", dir=client.dir)
    assert (done.returncode, "i1" in done.stdout, "i3" in done.stdout) == (0, True, True)
    array = client.run_array(held_until(tmp_path / "never"), "0-5%1")
    until(lambda: state_of(array[0]) == "running")
    assert array[1].accepted()
    assert array[1].info().cause == "its array runs 1 at a time"
    assert cli("update", array.id, "--throttle", 2, dir=client.dir).returncode == 0
    until(lambda: state_of(array[1]) == "running")
    assert cli("cancel", array.id, dir=client.dir).returncode == 0
    wait(array)
    assert all(job.cancelled() for job in array)


def test_holds_timers_and_throttles_outlast_the_coordinator(daemons):
    coordinator, client = daemons.coordinator(), daemons.connect()
    patient = client.options(wait=True)
    array = patient.run_array(["true"], "0-3%2")
    held, timed = patient.options(hold=True).run(["true"]), patient.options(start_at="3s")
    timed = timed.run(["true"])
    assert timed.accepted()
    daemons.kill(coordinator)
    daemons.coordinator()
    assert [state_of(job) for job in array] == ["queued", "queued", "held", "held"]
    daemons.worker()
    assert [job.result() for job in (*array, timed)] == [0] * 5
    assert state_of(held) == "held"
    held.cancel()


def count_until(path):
    state = {"step": 0}
    yield state
    while not path.exists():
        time.sleep(0.01)
    state["step"] = 1
    yield state
    yield bytes(300_000)


def test_a_generators_items_come_as_they_are_yielded(client, tmp_path):
    job = client.submit(count_until, tmp_path / "go")
    items = job.stream()
    assert (next(items), job.done()) == ({"step": 0}, False)
    (tmp_path / "go").touch()
    assert [*items] == [{"step": 1}, bytes(300_000)]
    assert job.result() == [*job.stream()] == [{"step": 0}, {"step": 1}, bytes(300_000)]
    assert job.logs() == ""


def test_a_stream_gives_each_item_once_and_ends_with_the_jobs_error(client):
    async def twice():
        yield 1
        yield 2
        if not moorage.context().restarts:
            raise OSError
        yield 3
        raise KeyError("late")

    items = client.options(retry_on=OSError).submit(twice).stream()
    assert [next(items) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(KeyError, match="late"):
        next(items)
    with pytest.raises(moorage.Error, match="did not run a generator"):
        [*client.submit(abs, 1).stream()]


def test_a_flag_of_sbatch_and_a_finished_jobs_name_get_a_hint(hosts):
    refused = cli("run", "--mem=1G", "--", "true", dir=hosts.dir)
    assert (refused.returncode, "use --needs mem=" in refused.stderr) == (2, True)
    hosts.owner.options(name="over").run(["true"]).result()
    assert "`moorage jobs --name`" in cli("explain", "over", dir=hosts.dir).stderr
