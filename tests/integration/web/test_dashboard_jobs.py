"""What the pages show of jobs at work on a stand-in GPU, to the owner and to each kind of key."""

import contextlib
import re
import shutil
import sys
from types import SimpleNamespace

import pytest

import moorage
from moorage.coordinator.peers.readings import Readings
from moorage.web.dashboard.job_page import screen_lines
from moorage.web.dashboard.plots import plots
from moorage_protocol.model.usage import Activity, Usage
from moorage_protocol.model.views import Chunk
from moorage_protocol.wire import messages as m
from tests.integration.web.servers import Web
from tests.integration.web.test_dashboard import MARKUP, Page, crawl
from tests.support.hosts import Hosts
from tests.support.paths import ROOT
from tests.support.processes import cli, until

FAILING = r"""
mkdir out; printf 12345 > 'out/lab loss.csv'
printf '\033[31mlab-red\033[0m\n10%%\r100%%\n'; echo "$0" >&2; exit 3
"""
TRAINING = """
import pathlib, time
print("lab-step 1", flush=True)
while not pathlib.Path("go").exists(): time.sleep(0.05)
print("lab-step 2", flush=True); time.sleep(3600)
"""
POOL = """
[pools.burst]
provider = "commands"
gpu = "h100"
min = 1
max = 2
price = 12
start = ["true"]
stop = ["true"]
"""


def start_card(hosts, root):
    for folder in ("site", "cards"):
        (root / folder).mkdir()
    (root / "cards/0").touch()
    shutil.copy(ROOT / "tests/integration/outages/fake_cards.py", root / "site/sitecustomize.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(root / "site"))
        patch.setenv("FAKE_CARDS", str(root / "cards"))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        hosts.start("worker", "--grace", "0.5")
    until(hosts.owner.workers)


@contextlib.contextmanager
def working_cluster(root):
    """The tenant lab trains on a card, and shop waits for it. Their words begin with their name."""
    (project := root / "project").mkdir()
    (root / "pools.toml").write_text(POOL)
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(
            contextlib.closing(Hosts(root, "--config", root / "pools.toml"))
        )
        start_card(hosts, root)
        lab, shop = (hosts.connect(tenant=name).options(cwd=project) for name in ("lab", "shop"))
        its = SimpleNamespace(hosts=hosts, project=project)
        its.failed = lab.options(name="lab-prepare", outputs=["out"], env={"T": "lab-secret"}).run(
            ["sh", "-c", FAILING, MARKUP]
        )
        its.done = shop.options(name="shop-done").run(["echo", "shop-said"])
        its.failed.exception(), its.done.result()
        its.training = lab.options(name="lab-train", needs="gpu").run(
            [sys.executable, "-c", TRAINING, "uses=2048,60"]
        )
        its.service = lab.options(name="lab-api", needs="cpu,cpus=1", restart="always").run(
            ["false"]
        )
        until(its.training.logs)
        its.waiting = shop.options(name="shop-waits", needs="gpu_model=T4").run(["true"])
        its.waiting.accepted()

        def web(*args, **env):
            return stack.enter_context(contextlib.closing(Web(*args, env=env)))

        its.web = web("--dir", hosts.dir)
        its.shop = web(MOORAGE_KEY=str(hosts.key("sam", tenant="shop")))
        its.start_web = web
        yield its


@pytest.fixture(scope="module")
def working(tmp_path_factory):
    with working_cluster(tmp_path_factory.mktemp("working")) as its:
        yield its


def test_a_failed_command_shows_what_it_ran_printed_and_left(working):
    page = Page(working.web, "/job", id=working.failed.id)
    assert "Command sh -c ' mkdir out; printf 12345" in page.text
    assert f"Download all lab-red 100% {MARKUP}" in page.text
    assert "out/lab loss.csv 5 B" in page.text
    assert "lab-secret" not in page.text
    assert not any("data-planted" in attrs for _, attrs in page.elements)
    whole = working.web.fetch(*page.links("/output"), key=working.web.token)
    assert whole.text == f"\x1b[31mlab-red\x1b[0m\n10%\r100%\n{MARKUP}\n"
    assert whole.headers["content-disposition"].startswith("attachment")


def test_many_files_and_many_items_leave_a_way_to_the_rest(working, tmp_path):
    def count():
        print("lab-began", flush=True)
        yield from [bytes(1000)] * 100

    lab = working.hosts.connect(tenant="lab").options(cwd=tmp_path, needs="cpu,cpus=1")
    many = lab.options(outputs="out").run(["sh", "-c", "mkdir out; cd out; touch $(seq 6000)"])
    many.result(), (yielding := lab.submit(count)).result()
    assert "too many to list" in Page(working.web, "/job", id=many.id).text
    (link,) = Page(working.web, "/job", id=yielding.id).links("/output")
    assert working.web.fetch(link, key=working.web.token).text == "lab-began\n"


def test_a_running_job_shows_its_output_and_its_use_of_the_gpu(working):
    def text(path, **query):
        return Page(working.web, path, **query).text

    until(lambda: "GPU use 60%" in text("/job", id=working.training.id))
    assert "Device memory 2.0 GiB" in text("/job", id=working.training.id)
    assert "Download all lab-step 1" in text("/job", id=working.training.id)
    until(lambda: re.search("lab-train lab .* 60% 2.0 GiB", text("/utilisation")))
    assert "GPU use 60% the mean of 1 job" in text("/")


def test_the_overview_has_a_service_that_keeps_ending(working):
    expected = r"keep ending .* lab-api backoff lab \d+ exited: status 1"
    until(lambda: re.search(expected, Page(working.web, "/").text))


def test_pools_and_usage_are_those_of_the_commands(working):
    assert re.search(r"burst .* 1 . .*H100.* starting", Page(working.web, "/pools").text)
    until(lambda: "Added up" in Page(working.web, "/usage").text)
    assert re.search(r"lab . . 0:\d\d:\d\d\.\d+ .*shop", Page(working.web, "/usage").text)


def test_a_receipt_is_downloaded(working, tmp_path):
    (link,) = Page(working.shop, "/job", id=working.done.id).links("/receipt")
    (file := tmp_path / "r.json").write_text(working.shop.fetch(link, key=working.shop.token).text)
    key = cli("audit", "checkpoint", "--public-key", dir=working.hosts.dir).stdout.strip()
    checked = cli("audit", "verify", "--receipt", file, "--key", key)
    assert (checked.returncode, "shop-done" in checked.stdout) == (0, True), checked.stderr
    assert "has not finished" in Page(working.shop, "/receipt", 409, id=working.waiting.id).text


def others_words(working):
    return "lab-", *(job.id[-6:] for job in (working.failed, working.training, working.service))


def test_a_clients_key_opens_its_tenants_pages_and_none_has_anothers_work(working):
    until(lambda: "Added up" in Page(working.shop, "/usage").text)
    pages = crawl(working.shop)
    assert {path for path in pages if path.startswith("/job?")} == {
        f"/job?id={job.id}" for job in (working.done, working.waiting)
    }
    assert "shop-said" in pages[f"/job?id={working.done.id}"].text
    assert "is busy with (another tenant's)" in pages["/queue"].text
    assert "Running 0" in pages["/"].text
    for path, page in pages.items():
        assert not [word for word in others_words(working) if word in f"{page.text}{page.elements}"]
        assert path.startswith("/job?") or not re.search(r"\blab\b", page.text), path
    for path in ("/job", "/output", "/receipt"):
        assert "There is no job" in Page(working.shop, path, 404, id=working.failed.id).text
    for path in ("/events", "/event?seq=1", "/verification"):
        assert "Not for this key" in Page(working.shop, path, 403).text


@pytest.mark.parametrize("role", ["client", "auditor"])
def test_the_coordinator_itself_confines_what_the_dashboard_asks(working, role):
    ask = working.hosts.client(f"shop-{role}", role, "shop")._connection.ask
    (name,) = (worker.id for worker in working.hosts.owner.workers())
    questions = [m.SurveyCluster(), m.SurveyFleet(limit=9), m.SurveyWorker(name), m.SurveyQueue()]
    questions += m.SurveyQueue("lab"), m.SurveyJobs(), m.SurveyJobs(tenant="lab"), m.SurveyModels()
    questions += m.SurveyRunning((name,)), m.SurveyHistory(), m.SurveyJob(working.waiting.id)
    for job in (working.failed, working.training):
        questions += [m.SurveyJob(job.id), *[m.SurveyContents(job.id)] * (role == "client")]
    for question in questions:
        answer = repr(ask(question))
        assert not [word for word in others_words(working) if word in answer], question
    for question in (m.SurveyEvents(), m.SurveyEvent(1)):
        with pytest.raises(moorage.Forbidden):
            ask(question)


def test_an_auditor_sees_every_job_and_nothing_that_it_holds(working):
    web = working.start_web(MOORAGE_KEY=str(working.hosts.key("aud", "auditor")))
    text = Page(web, "/job", id=working.failed.id).text
    assert "An auditor's key shows no command, output, files or error text" in text
    assert not [word for word in ("mkdir", "lab-red", "loss.csv") if word in text]
    Page(web, "/output", 403, id=working.failed.id)
    with pytest.raises(moorage.Forbidden):
        working.hosts.client("aud")._connection.ask(m.SurveyContents(working.failed.id))


def test_what_has_expired_or_was_erased_is_said_to_be(start_web, tmp_path):
    with moorage.local(tmp_path, workers=1, cpu=True, grace=0.5, retention=1) as client:
        old, erased = (client.submit(int, "no number") for _ in range(2))
        old.exception(), erased.exception()
        client.erase([erased])
        web = start_web("--dir", tmp_path)
        assert "files and error were erased by" in Page(web, "/job", id=erased.id).text
        until(lambda: "error are past the retention" in Page(web, "/job", id=old.id).text)
        Page(web, "/output", 410, id=old.id)


def test_output_is_shown_as_a_terminal_would_leave_it():
    pieces = (7, 1, b"a\r\n\xc3"), (11, 1, b"\xa9\t1\r\x1b[K"), (18, 3, b"item"), (25, 2, b"\xff")
    assert screen_lines([Chunk(1, *piece) for piece in pieces]) == [
        "a",
        "é       1",
        "[moorage: 3 bytes of output were dropped]",
        "\ufffd",
    ]


def test_a_long_attempt_keeps_few_readings_with_its_mean_and_its_peak():
    readings = Readings()
    for n in range(960):
        readings.add("w", 2000 * n, Activity(1, Usage(), 1, 5 + 9 * (n == 3), 0, n % 2))
    points = readings.of(1, "w")
    assert (len(points), points[-1].time) == (120, 2000 * 959)
    assert [point.gpu_utilization for point in points] == pytest.approx([0.5] * 120)
    assert [point.host_memory for point in points[:2]] == [14, 5]
    assert [plot.title for plot in plots([points, ()])] == ["GPU use", "CPUs", "Host memory"]
    for ticket in range(2, 1500):
        readings.add("w", 10**7, Activity(ticket, Usage()))
    assert (readings.of(1, "w"), len(readings.of(2, "w"))) == ((), 1)
