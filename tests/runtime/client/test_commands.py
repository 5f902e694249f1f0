import os
import sys

import pytest

import moorage
from moorage_protocol import limits
from tests.processes import is_gone


def test_a_command_runs_here_with_the_workers_python(client):
    job = client.run(["python", "-c", "import os, sys; print(sys.prefix, os.getcwd())"])
    assert (job.result(), job.logs()) == (0, f"{sys.prefix} {os.getcwd()}\n")


def test_arguments_stay_text(client):
    job = client.run(["printf", "%s|", "$HOME; `id`", "", "é"])
    assert "".join(job.logs(follow=True)) == "$HOME; `id`||é|"


@pytest.mark.parametrize(("script", "code"), [("exit 3", 3), ("kill -SEGV $$", -11)])
def test_a_failed_command_is_not_retried(client, script, code):
    job = client.options(retries=2).run(["sh", "-c", script])
    with pytest.raises(moorage.CommandFailed) as caught:
        job.result()
    assert (caught.value.returncode, job.info().attempts) == (code, 1)


def test_what_is_missing_is_named_with_the_host(client, tmp_path):
    with pytest.raises(moorage.StartFailed, match=f"on {os.uname().nodename}: .*no-such-program"):
        client.run(["no-such-program"]).result()
    with pytest.raises(moorage.StartFailed, match="gone does not exist"):
        client.options(cwd=tmp_path / "gone").run(["true"]).result()
    with pytest.raises(moorage.InvalidValue, match="a command is a list"):
        client.run("echo hello")


def test_what_a_command_leaves_running_ends_with_it(client):
    job = client.run(["sh", "-c", "setsid sleep 600 & echo $!"])
    job.result()
    assert is_gone(int(job.logs()))


def test_a_cancelled_command_gets_sigterm_first(client):
    job = client.run(["sh", "-c", "trap 'echo saved; exit 0' TERM; echo up; sleep 600 & wait"])
    next(job.logs(follow=True))
    assert job.cancel()
    assert job.logs() == "up\nsaved\n"


def test_excess_output_loses_its_middle(client):
    job = client.run(["sh", "-c", "echo first; head -c 60000000 /dev/zero; echo last"])
    assert job.result() == 0
    text = job.logs()
    assert (text[:6], text[-5:]) == ("first\n", "last\n")
    assert "bytes of output were dropped" in text
    assert 0 < len(text) - limits.OUTPUT_HEAD - limits.OUTPUT_TAIL < limits.MIB
