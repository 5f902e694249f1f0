"""The dashboard over HTTP: of a busy cluster, of an empty one, and of their logs."""

import contextlib
import re
import sqlite3
import subprocess
import sys
import time
import unicodedata
import zipfile
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

import moorage
from moorage.web import dashboard
from moorage_protocol.capabilities.engine_offers import EngineOffer
from moorage_protocol.model.events import DrainRequested, MemoryChanged, WorkerGone
from moorage_protocol.model.work import Resident, resident_key
from tests.integration.web.servers import Web
from tests.simulation.scenarios.test_scenarios import perform
from tests.support.fleets import report
from tests.support.paths import ROOT
from tests.support.processes import until
from tests.unit.runtime.audit.logs import Story

MARKUP = """"'></title></svg><img src=x data-planted><script data-planted>planted=1</script>"""
PAGES = [
    *("/", "/workers", "/capabilities", "/queue", "/jobs", "/sessions", "/tenants"),
    *("/timeline", "/events", "/verification", "/utilisation", "/models", "/pools", "/usage"),
]
FILES = Path(dashboard.__file__).parent


class Page(HTMLParser):
    """What a browser would make of a response: its elements, and the text of its content."""

    def __init__(self, web, path, status=200, **query):
        super().__init__()
        response = web.fetch(f"{path}?{urlencode(query)}" if query else path, key=web.token)
        assert response.status == status, (path, response.text)
        self.elements, self._words = [], []
        self.feed(response.text)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._words.append(data)

    def links(self, start="/"):
        found = (attrs["href"] for tag, attrs in self.elements if tag == "a")
        return list(dict.fromkeys(link for link in found if link.startswith(start)))

    def jobs(self):
        return [link.removeprefix("/job?id=") for link in self.links("/job?")]


@contextlib.contextmanager
def busy_cluster(dir):
    """Finished work of each kind, a session and a command that run, and a job that waits."""

    def fail():
        raise ValueError(f"{MARKUP}\u202e")

    with (
        moorage.local(dir, simulate="t4,h100", labels={"rack": "a"}, grace=0.5) as client,
        moorage.connect(dir, tenant="shop") as shop,
    ):
        marked = client.options(name=MARKUP, tags=[MARKUP])
        its = SimpleNamespace(client=client, dir=dir, failed=marked.submit(fail))
        its.refused = marked.options(needs="bf16,memory=4TiB").submit(int)
        its.gang = shop.options(name="pair", needs="gpus=2,mixed_models").run(["true"])
        its.calls = client.options(name="many").session(dict)
        for job in (its.failed, its.refused, its.gang):
            job.exception()
        for job in [its.calls.call("get", n) for n in range(60)]:
            job.result()
        its.calls.close()
        its.session = marked.options(needs="gpu_model=T4,memory=2GiB").session(dict)
        its.session.call("clear").result()
        its.running = marked.options(needs="bf16").submit(time.sleep, 3600)
        until(lambda: its.running.explain().attempts)
        its.queued = shop.options(name="next", needs="bf16").submit(int)
        absent = moorage.Needs(labels={"rack": MARKUP})
        its.waiting = marked.options(needs=absent, wait=True).submit(int)
        its.queued.accepted(), its.waiting.accepted()
        client.set_tenant("shop", gpus=3)
        try:
            with contextlib.closing(Web("--dir", dir)) as its.web:
                yield its
        finally:
            client.cancel([its.queued.id, its.waiting.id, its.running.id, its.session.id])


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    with busy_cluster(tmp_path_factory.mktemp("busy")) as its:
        yield its


def copy_of_log(dir, target, *statements):
    with (
        contextlib.closing(sqlite3.connect(dir / "log.sqlite")) as source,
        contextlib.closing(sqlite3.connect(target, isolation_level=None)) as copy,
    ):
        source.backup(copy)
        for statement in statements:
            copy.execute(statement)
    return target


def crawl(web):
    """Every page that links lead to, with all their filters."""
    pages, wanted = {}, ["/"]
    while wanted:
        if (path := wanted.pop()) not in pages:
            pages[path] = Page(web, path)
            # The pages of events link to their neighbours, and most are of the session's calls.
            far = path.startswith(("/events", "/event?")) or "before=" in path
            links = [] if far else pages[path].links()
            wanted += [link for link in links if not link.startswith(("/output", "/receipt"))]
    return pages


def verdict(web):
    until(lambda: "running since" not in Page(web, "/verification").text, 150)
    return Page(web, "/verification")


def test_all_links_lead_to_pages_where_markup_is_text_and_nothing_is_foreign(busy):
    pages = crawl(busy.web)
    assert {path.partition("?")[0] for path in pages} == {*PAGES, "/job", "/worker", "/event"}
    for path, page in pages.items():
        for _, attrs in page.elements:
            assert not {"data-planted", "style"} & attrs.keys(), path
            for address in filter(None, map(attrs.get, ("href", "src", "action"))):
                assert re.match(r"#|/(?![/\\])", address), (path, address)
    showing = {path for path, page in pages.items() if MARKUP in page.text}
    assert showing >= {"/", "/workers", "/queue", "/jobs", "/sessions", "/events"}
    # A bar has a name only once it is too wide to be merged.
    until(lambda: MARKUP in Page(busy.web, "/timeline", period="1m").text)
    assert rf"ValueError: {MARKUP}\u202e" in pages[f"/job?id={busy.failed.id}"].text


def test_a_simulated_device_is_never_named_without_saying_so(busy):
    worker = busy.client.workers()[0].id
    refusal = Page(busy.web, "/job", id=busy.refused.id).links("/event?")[-1]
    paths = "/", "/workers", "/capabilities", "/timeline", f"/worker?name={worker}", refusal
    for path in (*paths, f"/job?id={busy.gang.id}"):
        after = re.findall(r"(?:Tesla T4|HBM3) (\w+)", Page(busy.web, path).text)
        assert set(after) == {"simulated"}, path


def test_static_files_are_served_and_name_no_host(busy):
    for file in (FILES / "static").iterdir():
        response = busy.web.fetch(f"/static/{file.name}", key=busy.web.token)
        assert response.text == file.read_text()
        text = response.text.replace('xmlns="http://www.w3.org/2000/svg"', "")
        assert not re.search(r"://|url\(|@import", text)


def test_workers_show_their_memory_and_capabilities(busy):
    text = Page(busy.web, "/workers", text="t4").text
    assert "2.0 GiB held" in text
    assert "H100" not in text
    text = Page(busy.web, "/capabilities").text
    assert "bf16 ✓ ✕" in text
    assert "gpu_share 0.5 is 37.6 GiB 0.5 is 7.0 GiB" in text


def test_the_queue_says_why_each_job_waits(busy):
    page = Page(busy.web, "/queue", tenant="shop")
    assert page.jobs() == [busy.queued.id, busy.running.id]
    assert "1 capable worker cannot take it now" in page.text
    assert f"is busy with {busy.running.id[-6:]}" in page.text
    assert "Place in tenant" in page.text
    assert "waits for a worker that can run it to join" in Page(busy.web, "/queue").text


def test_a_page_past_the_end_does_not_say_that_there_is_nothing(busy):
    for path in ("/workers", "/capabilities", "/queue", "/tenants", "/timeline"):
        page = Page(busy.web, path, offset=50)
        assert "past the end, with 2 in all" in page.text
        assert not any(attrs.get("class") == "empty" for _, attrs in page.elements)


def test_the_overview_counts_refusals_apart_from_failures(busy):
    assert "Failed 1 and 1 refused" in Page(busy.web, "/").text


def test_verdicts_and_reasons_agree_with_explain_beside_a_cpu_worker(start_web, tmp_path):
    with moorage.local(tmp_path, simulate="t4", workers=1, grace=0.5) as client:
        until(lambda: len(client.workers()) == 2)
        refused = client.options(needs="gpus=2").submit(int)
        refused.exception()
        web = start_web("--dir", tmp_path)
        refusal = Page(web, Page(web, "/job", id=refused.id).links("/event?")[-1])
        assert refusal.text.count("can run a rank") == 1
        assert "cannot run it gpu: needed, not offered" in refusal.text

        huge = client.options(needs="gpu,memory=4TiB", wait=True).submit(int)
        huge.accepted()
        assert re.search(r"python==\S+ It waits for a worker", Page(web, "/queue").text)
        submission = Page(web, *Page(web, "/job", id=huge.id).links("/event?"))
        verdicts = " ".join(Page(web, link).text for link in submission.links("/event?"))
        assert "Verdict meets these needs" in verdicts
        assert "can run it" not in verdicts

        labelled = client.options(needs=moorage.Needs(labels={"rack": "z"})).submit(int)
        labelled.exception()
        refusal = Page(web, Page(web, "/job", id=labelled.id).links("/event?")[-1])
        assert "rack=z ✕ none ✕ none" in refusal.text

        pair = client.options(needs="gpus=2", wait=True).submit(int)
        pair.accepted()
        assert "1 worker could run it" in Page(web, "/queue").text
        client.cancel([huge.id, pair.id])


def test_a_decision_sets_needs_against_offers(busy):
    refusal, placement, gang = (
        Page(busy.web, Page(busy.web, "/job", id=job.id).links("/event?")[-1]).text
        for job in (busy.refused, busy.running, busy.gang)
    )
    assert "cannot run on any of 2 workers" in refusal
    assert re.search(r"memory=4.0 TiB( ✕ (14.8|79.1) GiB){2}", refusal)
    assert "H100 80GB HBM3 simulated 1 worker now, chosen" in placement
    assert "bf16 ✓ ✕" in placement
    assert "Verdict can run it cannot run it" in placement
    assert "Verdict can run a rank can run a rank" in gang


def test_jobs_are_found_and_paged(busy):
    def found(path="/jobs", **query):
        return Page(busy.web, path, **query).jobs()

    assert found(tenant="shop") == [busy.queued.id, busy.gang.id]
    assert found(tag=MARKUP, state="failed") == [busy.failed.id]
    for job in (busy.gang, busy.queued):
        assert found(text=job.id) == found(text=job.id[-6:]) == [job.id]
    assert found(text=f" {busy.gang.id} ") == found(text="PAI") == [busy.gang.id]
    assert all(busy.gang.id in found(worker=w.id, tenant="shop") for w in busy.client.workers())
    assert found("/sessions") == [busy.session.id]
    assert found("/sessions", show="all") == [busy.session.id, busy.calls.id]
    first = Page(busy.web, "/jobs")
    second = Page(busy.web, *first.links("/jobs?before="))
    assert sorted(first.jobs() + second.jobs()) == sorted(j.id for j in busy.client.jobs(limit=999))


def test_the_timeline_has_a_gang_on_each_of_its_workers(busy):
    # Alone, a short job has a bar of its own. Beside others it is merged, and counted.
    page = Page(busy.web, "/timeline", period="1h")
    lanes = [attrs["aria-label"] for _, attrs in page.elements if attrs.get("class") == "lane"]
    assert lanes == [f"Jobs on {name}" for name in sorted(w.id for w in busy.client.workers())]
    merged = sum(map(int, re.findall(r"(\d+) short attempts", page.text)))
    attempts = sum(
        len(attempt.workers)
        for job in (busy.failed, busy.gang, busy.calls, busy.session, busy.running)
        for attempt in busy.client.job(job.id).explain().attempts
    )
    assert merged + page.text.count(" from 2") == attempts


@pytest.mark.parametrize(
    "value", [MARKUP, "-1", "9" * 15, "9" * 99, "é" * 300, "\0", "٣"], ids=range(7)
)
def test_odd_parameters_break_no_page(busy, value):
    names = "text state class tenant user tag worker offset before by colour show id name seq"
    for path in (*PAGES, "/job", "/worker", "/event", "/output", "/receipt"):
        query = dict.fromkeys(names.split(), value)
        page = Page(busy.web, path, 200 if path in PAGES else 404, **query)
        assert not any("data-planted" in attrs for _, attrs in page.elements)
    for path, name in (("/timeline", "period"), ("/usage", "since"), ("/usage", "until")):
        page = Page(
            busy.web, path, 200 if (name, value) == ("period", "٣") else 400, **{name: value}
        )
        assert not any("data-planted" in attrs for _, attrs in page.elements)


def test_an_unknown_address_leads_back_to_the_pages(busy):
    page = Page(busy.web, "/no/such%3Cb%3E", 404)
    assert "There is no such page" in page.text
    assert busy.web.fetch("/jobs/", key=busy.web.token).status in (200, 307)
    assert "/workers" in {attrs.get("href") for _, attrs in page.elements}


def test_a_live_log_is_verified_unasked(busy):
    assert "passed through event" in verdict(busy.web).text
    assert "Log Verified" in Page(busy.web, "/").text


@pytest.mark.parametrize(
    "damage", [(), ("DROP TABLE finished", "DROP TABLE snapshot")], ids=["whole", "no index"]
)
def test_a_log_shows_offline_what_its_coordinator_did(busy, start_web, tmp_path, damage):
    web = start_web("--log", copy_of_log(busy.dir, tmp_path / "copy.sqlite", *damage))
    for path in (*PAGES, f"/job?id={busy.failed.id}", f"/job?id={busy.queued.id}"):
        page = Page(web, path)
        assert "Offline log" in page.text
        if path not in ("/timeline", "/events", "/utilisation"):
            assert page.jobs() == Page(busy.web, path).jobs()
    refusal = Page(web, "/job", id=busy.refused.id).links("/event?")[-1]
    assert "Needs against offers" in Page(web, refusal).text
    assert "Command true" in Page(web, "/job", id=busy.gang.id).text
    until(lambda: "Added up" in Page(web, "/usage").text)


def test_a_log_that_cannot_be_replayed_opens_at_its_verification(busy, start_web, tmp_path):
    damage = "DROP TABLE snapshot", "UPDATE batches SET hash = 'edited' WHERE first = 1"
    web = start_web("--log", copy_of_log(busy.dir, tmp_path / "copy.sqlite", *damage))
    assert web.fetch("/", key=web.token).headers["location"] == "/verification"
    assert "failed first at event 1" in verdict(web).text


def test_verifying_again_takes_its_form_and_reports_an_edit(busy, start_web, tmp_path):
    log = copy_of_log(busy.dir, tmp_path / "copy.sqlite")
    web = start_web("--log", log)
    (action,) = (attrs["action"] for tag, attrs in verdict(web).elements if tag == "form")
    with contextlib.closing(sqlite3.connect(log, isolation_level=None)) as db:
        db.execute("UPDATE batches SET hash = 'edited' WHERE first = 1")
    assert web.fetch("/verification", "", web.token).status == 403
    assert web.fetch(action, "", web.token).status == 303
    assert "failed first at event 1" in verdict(web).text
    assert "This log failed verification" in Page(web, "/jobs").text


def test_an_empty_cluster_offline_and_then_live(daemons, start_web):
    coordinator = daemons.coordinator()
    daemons.connect().close()
    daemons.kill(coordinator)
    web = start_web("--dir", daemons.dir)
    assert all("Offline log" in page.text for page in crawl(web).values())
    daemons.coordinator()
    daemons.connect()
    pages = crawl(web)
    assert not any("Offline log" in page.text for page in pages.values())
    assert "No worker has joined" in pages["/"].text


def test_the_overview_of_workers_that_take_no_work_and_of_a_suspended_job(start_web, tmp_path):
    story = Story(tmp_path)
    for name in ("dead", "drained", "well"):
        story.join(name, report("t4", suspends=True))
    story.record(WorkerGone("dead", "died"))
    story.record(DrainRequested("drained", "user"))
    for command in ("submit j", "suspend j", "freeze j"):
        perform(story, {}, *command.split())
    story.db.close()
    text = Page(start_web("--dir", tmp_path), "/").text
    assert "29.5 GiB out of service 14.8 GiB free" in text
    assert re.search("Suspended Job .* j suspended .* on request", text)


@contextlib.contextmanager
def told_log(dir):
    """The pages of a log whose last event is an hour after its first, at 23:13:20."""
    story = Story(dir)
    engine = EngineOffer("llama.cpp", "gguf", report("t4").device.mechanisms, ("tools", "schema"))
    story.join("a", report("t4", engines=(engine,)))
    model = Resident("*", resident_key(MARKUP), 1 << 30)
    story.record(MemoryChanged("a", report("t4").device.memory, (model,)))
    story.submit("old", name="Cafe\u0301", tags=("e\u0301te\u0301",), submitter="Zoe\u0308")
    story.at(600).end("old")
    story.submit("choice", moorage.Needs.parse("gpu_model=A100|H100"))
    story.at(3600).submit("new", name="Caf\xe9", tags=("\xe9t\xe9",), submitter="Zo\xeb")
    story.db.close()
    with contextlib.closing(Web("--dir", dir)) as web:
        yield web


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    with told_log(tmp_path_factory.mktemp("told")) as web:
        yield web


def test_models_has_what_is_loaded_and_what_each_engine_proved(told):
    text = Page(told, "/models").text
    assert f"{MARKUP} shared 1 1.0 GiB 0 a" in text
    assert "llama.cpp gguf 1 tools, schema" in text


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_search_finds_a_name_in_either_unicode_form(told, form):
    for field, word in (("text", "CAFÉ"), ("tag", "été"), ("user", "Zoë")):
        query = {field: unicodedata.normalize(form, word)}
        assert Page(told, "/jobs", **query).jobs() == ["new", "old"], field


def test_a_choice_of_cards_is_set_against_each_workers_card(told):
    refusal = Page(told, "/job", id="choice").links("/event?")[-1]
    assert "gpu_model=A100|H100 ✕ Tesla T4" in Page(told, refusal).text


def test_the_timeline_reads_its_period_as_any_duration_is_read(told):
    for period in ("1h30m", "01:30:00", "1w", "9999w"):
        assert "old" in Page(told, "/timeline", period=period).jobs()
    for period in ("45 min", "1ms"):
        assert "old" not in Page(told, "/timeline", period=period).jobs()
    assert "22:00 22:30 23:00" in Page(told, "/timeline", period="1h30m").text
    assert "Last: '3M' may be minutes or months" in Page(told, "/timeline", 400, period="3M").text


def test_usage_reads_its_period_as_audit_usage_does(told):
    def usage(**period):
        until(lambda: "Added up" in Page(told, "/usage", **period).text)
        return Page(told, "/usage", **period).text

    assert "0:10:00.000" in usage(since="2023-11")
    assert "0:05:00.000" in usage(since="55 minutes ago")
    assert "0:01:40.000" in usage(since="", until="14 Nov 2023 22:15")
    assert "day or the month first" in Page(told, "/usage", 400, since="1/5/2023").text
    assert "must be later than Since" in Page(told, "/usage", 400, since="1h", until="2h").text


def test_tenants_does_not_call_a_level_a_use(busy):
    page = Page(busy.web, "/tenants")
    assert "A level only orders the queue: Usage has what each has used" in page.text
    assert "device-seconds" not in page.text


def test_a_tenant_keeps_its_colour_whoever_else_is_shown(start_web, tmp_path):
    def colours(**query):
        html = web.fetch(f"/timeline?{urlencode(query)}", key=web.token).text
        return {tenant: hue for hue, tenant in re.findall(r'"(hue\d+)"><bdi>(\w+)', html)}

    story = Story(tmp_path)
    for tenant in ("zoo", "ant"):
        story.join(f"for-{tenant}", report("t4"))
        story.submit(f"of-{tenant}", tenant=tenant)
    story.db.close()
    web = start_web("--dir", tmp_path)
    assert colours() == {"zoo": "hue0", "ant": "hue1"}
    assert colours(text="for-ant") == {"ant": "hue1"}


def test_the_wheel_holds_the_templates_and_static_files(tmp_path):
    root = ROOT
    argv = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(argv, cwd=root, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        packed = set(wheel.namelist())
    files = [*FILES.glob("templates/*"), *FILES.glob("static/*")]
    assert files
    assert {f"moorage/web/dashboard/{file.relative_to(FILES)}" for file in files} <= packed
