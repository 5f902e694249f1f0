"""The dashboard in headless Chromium, against a live cluster."""

import shutil

import pytest

from tests.integration.web.test_dashboard import (
    MARKUP,
    PAGES,
    busy_cluster,
    copy_of_log,
    told_log,
    verdict,
)
from tests.integration.web.test_dashboard_jobs import working_cluster
from tests.unit.runtime.audit.logs import tamper

pytestmark = pytest.mark.browser
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    with busy_cluster(tmp_path_factory.mktemp("busy")) as its:
        yield its


@pytest.fixture(scope="module")
def working(tmp_path_factory):
    with working_cluster(tmp_path_factory.mktemp("working")) as its:
        yield its


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    with told_log(tmp_path_factory.mktemp("told")) as web:
        yield web


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # `make test` collects this file without it.

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


def sees(page, text, within="#content"):
    page.locator(within).get_by_text(text).first.wait_for()


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 1280), ("light", 360)])
def test_each_page_is_clean_fits_and_follows_the_colour_scheme(
    busy, working, told, page, scheme, width
):
    complaints, requests, servers = [], [], (busy.web, working.web, told)
    urls = tuple(f"{web.url}/" for web in servers)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: requests.append(request.url))
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    for web in servers:
        page.goto(web.link)
    jobs = busy.failed, busy.refused, busy.gang, busy.session, busy.queued, busy.waiting
    details = [f"/job?id={job.id}" for job in jobs]
    details.append(f"/worker?name={busy.client.workers()[0].id}")
    details.append(f"/event?seq={busy.running.explain().attempts[0].ticket}")
    at_work = [f"/job?id={job.id}" for job in (working.failed, working.training)]
    paths = [busy.web.url + path for path in (*PAGES, *details)]
    paths += (working.web.url + path for path in ("/", "/utilisation", "/pools", *at_work))
    for path in (*paths, f"{told.url}/models"):
        assert page.goto(path).status == 200
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
        assert page.locator("[data-planted]").count() == 0
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(background.removeprefix("rgb(").split(",")[0]) < 128) == (scheme == "dark")
    assert complaints == []
    assert [request for request in requests if not request.startswith(urls)] == []


def test_the_link_is_the_way_in(busy, page):
    assert page.goto(busy.web.url).status == 401
    page.goto(busy.web.link)
    assert page.url == f"{busy.web.url}/"
    assert page.title() == "Overview · Moorage"


def test_from_a_search_to_the_grounds_of_a_refusal(busy, page):
    page.goto(busy.web.link)
    page.get_by_role("navigation", name="Pages").get_by_text("Jobs").click()
    page.wait_for_url("**/jobs")
    page.get_by_label("State").select_option("refused")
    page.get_by_role("button", name="Apply").click()
    page.wait_for_url("**/jobs?*")
    page.locator("td.name a").click()
    page.get_by_role("link", name="See the decision").click()
    sees(page, "Needs against offers")
    unmet = page.locator("td.unmet").all_inner_texts()
    assert sorted(" ".join(text.split()) for text in unmet) == ["✕", "✕ 14.8 GiB", "✕ 79.1 GiB"]


def test_a_refresh_shows_new_work_and_keeps_what_the_reader_did(busy, page):
    page.goto(busy.web.link)
    page.goto(f"{busy.web.url}/queue")
    reasons = page.locator(f"#why-{busy.queued.id}")
    reasons.locator("summary").click()
    page.get_by_label("Tenant").fill("half a wor")
    # A higher priority puts it first, so that the open row moves.
    job = busy.client.options(name=f"new {MARKUP}", needs="bf16", priority=5).submit(int)
    sees(page, f"new {MARKUP}")
    assert page.locator("[data-planted]").count() == 0
    assert page.get_by_label("Tenant").input_value() == "half a wor"
    assert page.locator("details[open]").evaluate_all("all => all.map(each => each.id)") == [
        f"why-{busy.queued.id}"
    ]
    job.cancel()
    page.get_by_text(f"new {MARKUP}").wait_for(state="detached")


def test_a_paused_page_asks_nothing(busy, page):
    page.clock.install()
    page.goto(busy.web.link)
    page.get_by_role("button", name="Pause").click()
    page.evaluate("() => { window.asked = 0; fetch = () => Promise.reject(window.asked++); }")
    page.clock.run_for(60_000)
    assert page.evaluate("asked") == 0
    page.get_by_role("button", name="Pause").click()
    page.wait_for_function("() => asked > 0")


def test_a_period_that_cannot_be_read_is_put_right_in_its_field(told, page):
    page.goto(told.link)
    page.get_by_role("navigation", name="Pages").get_by_text("Usage").click()
    for since, text in (("3M", "may be minutes or months"), ("3 months ago", "0:10:00.000")):
        page.get_by_label("Since").fill(since)
        page.get_by_role("button", name="Apply").click()
        sees(page, text)


def test_a_page_says_that_selected_text_pauses_it(busy, page):
    page.goto(busy.web.link)
    page.locator("h1").select_text()
    sees(page, "paused while text is selected", "header")
    assert not page.locator("#source").is_visible()
    page.evaluate("getSelection().removeAllRanges()")
    sees(page, "live", "header")


@pytest.mark.parametrize("width", [1280, 360])
def test_the_end_of_a_long_name_is_in_sight(busy, page, width):
    job = busy.client.options(name=f"{'sweep-resnet50-' * 8}seed7", needs="bf16").submit(int)
    job.accepted()
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(busy.web.link)
    page.goto(f"{busy.web.url}/jobs?text=seed7")
    cell = page.locator("td.name").first
    assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    box = cell.get_by_role("link").bounding_box()
    assert box["x"] + box["width"] <= width
    job.cancel()


def test_a_jobs_page_follows_its_output_and_plots_its_use(working, page):
    page.goto(working.web.link)
    page.get_by_role("link", name="lab-train").last.click()
    sees(page, "lab-step 1", "#output")
    assert "lab-step 2" not in page.locator("#output").inner_text()
    (working.project / "go").touch()
    sees(page, "lab-step 2", "#output")
    sees(page, "60%", "figure:has-text('GPU use')")
    assert page.get_by_role("img", name="Device memory over time").locator("polyline").count() == 1


def test_a_client_finds_its_job_and_downloads_its_output_and_receipt(working, page):
    page.goto(working.shop.link)
    sees(page, "tenant shop", "header")
    assert "Events" not in page.get_by_role("navigation", name="Pages").inner_text()
    page.get_by_role("navigation", name="Pages").get_by_text("Jobs").click()
    page.get_by_role("link", name="shop-done").click()
    for name, text in (("Download all", "shop-said"), ("Download", "moorage receipt 1")):
        with page.expect_download() as download:
            page.get_by_role("link", name=name, exact=True).click()
        assert text in download.value.path().read_text()


def test_an_edited_log_opens_at_its_verification_and_the_rest_stays_in_reach(
    busy, start_web, page, tmp_path
):
    web = start_web("--log", copy_of_log(busy.dir, tmp_path / "log.sqlite"))
    verdict(web)
    page.goto(web.link)
    assert page.locator("h1").inner_text() == "Overview"
    tamper(tmp_path, "UPDATE batches SET hash = 'edited' WHERE first = 1")
    page.get_by_role("navigation", name="Pages").get_by_text("Verification").click()
    page.get_by_role("button", name="Verify again").click()
    assert "failed first at event 1" in verdict(web).text
    page.goto(web.link)
    assert page.locator("h1").inner_text() == "Verification"
    page.get_by_role("navigation", name="Pages").get_by_text("Overview").click()
    sees(page, "Next in the queue")


def test_a_page_says_when_it_is_stale_and_recovers(daemons, start_web, page):
    coordinator = daemons.coordinator()
    daemons.connect().close()
    web = start_web("--dir", daemons.dir)
    page.goto(web.link)
    daemons.kill(coordinator)
    sees(page, "The coordinator is down", "body")
    sees(page, "No worker has joined")
    daemons.coordinator()
    page.locator("#stale").wait_for(state="hidden")
    web.close()
    sees(page, "The web process does not answer", "body")
