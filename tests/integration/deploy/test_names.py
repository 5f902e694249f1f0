"""Every command, flag, variable and metric that deploy/ names exists."""

import re

import pytest
import typer.main
import yaml

from moorage import settings
from moorage.cli import make_app
from moorage.web.monitoring import metrics
from moorage.web.status_cache import Count
from moorage_protocol.limits import LAST_CHECKPOINT_SECONDS, RELEASE
from moorage_protocol.model.views import FINAL_STATES, JOB_STATES, Status
from tests.support.paths import ROOT

DEPLOY = ROOT / "deploy"
PAGE = ROOT / "docs/operating/deploying.md"
FILES = [PAGE, *sorted(path for path in DEPLOY.rglob("*") if path.is_file())]
TEXT = "\n".join(path.read_text() for path in FILES)


def command_lines():
    """In scripts, units and prose; as YAML or JSON lists; and as a container's arguments."""
    starts = r"(?:^ *|[`(]|bin/|\|\| |-- )"
    for words in re.findall(rf"{starts}moorage ([a-z][^`|\n&;)]*)", TEXT, re.MULTILINE):
        yield words.partition(" -- ")[0].split()
    for items in re.findall(r"(?:args:|command:|test:|CMD) (\[.*\])", TEXT):
        words = [word for word in yaml.safe_load(items) if word not in ("CMD", "moorage")]
        if words[0] != "python":
            yield words


def test_commands_and_flags_exist():
    lines = list(command_lines())
    assert {"coordinator", "worker", "web", "health", "drain", "keys"} <= {w[0] for w in lines}
    for words in lines:
        command, rest = typer.main.get_command(make_app()), list(words)
        while hasattr(command, "commands") and rest:
            assert rest[0] in command.commands, words
            command = command.commands[rest.pop(0)]
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert {word for word in rest if word.startswith("--")} <= flags, words


def test_variables_are_settings():
    named = {name.lower() for name in re.findall(r"\bMOORAGE_([A-Z_]+)", TEXT)}
    assert "key" in named
    assert named - {"config"} <= settings._READERS.keys()


def test_metrics_and_their_states_are_served():
    traffic = metrics.Traffic()
    traffic.first_token.labels("model").observe(1)
    jobs = dict.fromkeys((*JOB_STATES, *FINAL_STATES), 0)
    served = metrics.render(
        Count(Status("", "", 1, 1, 1, 0, 0, jobs, bucket="s3://lab"), (), ()), (), traffic
    ).decode()
    named = re.findall(r'\b(moorage_[a-z_]+)(?:\{state!?=("\w+"))?', TEXT)
    assert named
    for name, state in named:
        assert re.search(rf"\b{name}\{{state={state}" if state else rf"\b{name}\b", served), name


def test_images_are_of_this_release():
    assert set(re.findall(r"(?:moorage:|newTag: )(\d[\w.]*\d)", TEXT)) == {RELEASE}


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("systemd/moorage-worker.service", "TimeoutStopSec="),
        ("kubernetes/worker.yaml", "terminationGracePeriodSeconds: "),
        ("kubernetes/pool-pod.yaml", "terminationGracePeriodSeconds: "),
        ("container/compose.yaml", "stop_grace_period: "),
    ],
)
def test_workers_get_the_time_that_they_may_take_to_stop(file, setting):
    given = max(map(int, re.findall(rf"{setting}(\d+)", (DEPLOY / file).read_text())))
    assert given > 2 * settings.Settings("").grace + LAST_CHECKPOINT_SECONDS + 15
