import contextlib

import pytest

from tests.integration.web.servers import Web
from tests.integration.web.test_dashboard import Page
from tests.support.checkpoints import tiny
from tests.support.processes import cli, until


@contextlib.contextmanager
def web(key, *args):
    with contextlib.closing(Web(*args, env={"MOORAGE_KEY": str(key)})) as server:
        yield server


def test_an_auditors_key_shows_pages_and_metrics_through_a_restart(hosts):
    hosts.owner.options(name="seen-from-afar").submit(abs, 1).result()
    with web(hosts.key("aud", "auditor")) as server:
        assert "seen-from-afar" in server.fetch("/jobs", key=server.token).text
        assert server.metric("moorage_workers") == 1
        until(lambda: ">passed<" in server.fetch("/verification", key=server.token).text)
        hosts.kill(hosts.active)
        until(lambda: server.fetch("/readyz").status == 503)
        hosts.restart()
        until(lambda: server.fetch("/readyz").status == 200)


def test_an_admins_key_serves_the_api(hosts, tmp_path):
    model = str(tiny(tmp_path))
    with web(hosts.key("boss", "admin"), "--model", model) as server:
        reply = server.openai(server.key).completions.create(model=model, prompt="Hi", max_tokens=3)
        assert reply.usage.completion_tokens > 0
        until(lambda: f"{model} shared 1 " in Page(server, "/models").text)
    with web(hosts.key("ann", tenant="lab")) as server:
        assert "No model is loaded for this tenant alone" in Page(server, "/models").text


@pytest.mark.parametrize("command", [["web", "--port", 0], ["simulate"]])
def test_a_revoked_key_stops_a_command_at_once(hosts, command):
    key = hosts.key(name := f"gone-{command[0]}", "auditor")
    hosts.owner.keys.revoke(name)
    done = cli(*command, env={"MOORAGE_KEY": str(key)})
    assert (done.returncode, "was revoked" in done.stderr) == (1, True)
