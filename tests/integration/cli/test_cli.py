import json
import signal
import subprocess

import pytest

import moorage
from moorage import settings
from tests.support.processes import MOORAGE, cli, cli_json, until


def test_run_passes_on_both_streams_and_the_status(client):
    script = "echo $A $B; echo err >&2; exit 5"
    done = cli(
        "run",
        "--env",
        "A=1",
        "--env",
        "B",
        "--",
        "sh",
        "-c",
        script,
        dir=client.dir,
        env={"B": "2"},
    )
    assert (done.returncode, done.stdout) == (5, "1 2\n")
    assert "err\nmoorage: " in done.stderr
    assert f"status 5 (on {client.workers()[0].id[:-1]}" in done.stderr
    assert cli("run", "sh", "-c", "kill -9 $$", dir=client.dir).returncode == 137


@pytest.mark.parametrize("detach", [[], ["--detach"]])
def test_a_refused_run_says_why(client, detach):
    done = cli("run", "--needs", "bf16,memory=20T", *detach, "--", "true", dir=client.dir)
    assert (done.returncode, done.stdout) == (1, "")
    assert "bf16: needed, not offered" in done.stderr
    assert "memory: needs 20.0 TiB" in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "--needs", "bf61", "true"], "Did you mean 'bf16'"),
        (["up", "--simulate", "h1000"], "h100"),
        (["explain"], "give a job's id"),
        (["cancel"], "give either ids"),
        (["jobs", "--state", "runing"], "Did you mean 'running'"),
        (["status", "--connect", "tcp://127.0.0.1:1"], "needs a key"),
        (["status", "--connect", "gpu-1:7411"], "Did you mean tcp://gpu-1:7411"),
    ],
)
def test_wrong_usage_exits_with_2(client, args, message):
    done = cli(*args, dir=client.dir)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    "args",
    [
        ["status", "--dir", "postgresql://ann:hunter2@db/log"],
        ["status", "--connect", "postgresql://ann:hunter2@db/log"],
        ["audit", "verify", "--log", "host=db password=hunter2"],
    ],
)
def test_a_misplaced_password_is_not_shown(args):
    done = cli(*args)
    assert done.returncode
    assert "hunter2" not in done.stdout + done.stderr


def test_a_detached_job_is_picked_up_later(client):
    first = cli("run", "-d", "--name", "[red]x", "--", "echo", "one", dir=client.dir).stdout.strip()
    second = cli("run", "-d", "--after", first[-8:], "--", "false", dir=client.dir).stdout.strip()
    assert cli("logs", "--follow", first, dir=client.dir).stdout == "one\n"
    assert json.loads(cli("logs", "--json", first, dir=client.dir).stdout)["text"] == "one\n"
    assert cli_json("wait", first, dir=client.dir)["state"] == "succeeded"
    assert cli("wait", first, second, dir=client.dir).returncode == 1
    assert "status 1" in cli_json("explain", second, dir=client.dir)["text"]
    assert "[red]x" in cli("jobs", "--name", "[red]x", dir=client.dir).stdout
    assert cli("cancel", first, dir=client.dir).returncode == 1
    assert cli("logs", "uuu", dir=client.dir).returncode == 1


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGINT, "cancelled"), (signal.SIGHUP, "running")]
)
def test_ctrl_c_cancels_and_a_hang_up_detaches(client, number, state):
    argv = [*MOORAGE, "run", "--dir", client.dir, "--tag", state, "sh", "-c", "echo up; sleep 600"]
    default = ["env", "--default-signal=HUP"]
    with subprocess.Popen([*default, *argv], stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"up\n"
        run.send_signal(number)
        assert run.wait(60) == 128 + number
    [job] = client.jobs(tags=[state])
    assert job.state == state
    cancelled = cli_json("cancel", "--tag", state, dir=client.dir)["cancelled"]
    assert cancelled == [job.id] * (state == "running")


def test_a_second_signal_at_once_does_not_lose_the_cancellation(client):
    argv = [*MOORAGE, "run", "--dir", client.dir, "--tag", "twice", "--wait", "--needs", "gpu"]
    with subprocess.Popen([*argv, "true"], stderr=subprocess.PIPE) as run:
        assert b"is queued" in run.stderr.readline()
        for number in (signal.SIGSTOP, signal.SIGINT, signal.SIGTERM, signal.SIGCONT):
            run.send_signal(number)
        assert run.wait(60) > 128
    until(lambda: client.jobs(tags=["twice"], state="cancelled"))


def test_reports_as_json(client):
    assert cli_json("status", dir=client.dir)["workers"] == 2
    assert [worker["model"] for worker in cli_json("workers", dir=client.dir)] == ["CPU", "CPU"]
    assert cli_json("explain", "--needs", "f64", dir=client.dir)["satisfiable"]
    assert cli("explain", "--needs", "gpu", dir=client.dir).returncode == 1
    assert "cpu" in [finding["check"] for finding in cli_json("doctor", dir=client.dir)["findings"]]


def test_events_can_be_followed(daemons):
    daemons.coordinator()
    client = daemons.connect()
    events = daemons.start("events", "--json", "--follow", stdout=subprocess.PIPE)
    assert json.loads(events.stdout.readline())["type"] == "coordinator_started"
    job = client.submit(int)
    following = [json.loads(events.stdout.readline()) for _ in range(3)]
    assert [event["seq"] for event in following] == [2, 3, 4]
    assert (following[2]["job"], following[2]["cause"]) == (job.id, 3)
    until(job.done)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    file = tmp_path / "moorage.toml"
    file.write_bytes(
        b'\xef\xbb\xbfdir = "state"\r\nlease = "2m"\r\ngrace = 1\r\nmemory-limit = "1G"\r\n'
        b'simulate = ["T4", "2xh100"]\r\n[labels]\r\nzone = "a"\r\n'
    )
    monkeypatch.delenv("MOORAGE_FIND_ENGINES")
    monkeypatch.setenv("MOORAGE_LEASE", "30")
    monkeypatch.setenv("MOORAGE_GRACE", "2")
    assert settings.load(file, grace="3") == settings.Settings(
        dir=str(tmp_path / "state"),
        lease=30,
        grace=3,
        memory_limit=1 << 30,
        simulate=("t4", "h100", "h100"),
        labels=(("zone", "a"),),
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"leese = 1", "Did you mean 'lease'"),
        (b'lease = "soon"', "lease in .*'soon'"),
        (b"lease =", "not valid TOML"),
        ("lease = 1\n# caf\xe9".encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(moorage.InvalidValue, match=message):
        settings.load(tmp_path / "bad.toml")


def test_a_command_whose_reader_has_gone_is_cancelled(client):
    argv = [*MOORAGE, "run", "--dir", client.dir, "--name", "endless", "yes"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"y\n"
        run.stdout.close()
    assert (run.returncode, client.jobs(name="endless")[0].state) == (141, "cancelled")
