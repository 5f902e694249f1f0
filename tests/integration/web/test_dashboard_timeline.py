"""The timeline: that it has what `audit jobs` has, and that its bars hide none of that."""

import contextlib
import itertools
import sqlite3
from collections import Counter

import pytest
import trio

from moorage.audit.offline import OfflineLog
from moorage.audit.reports.attempts import Selection, attempts
from moorage.audit.reports.period_spans import PeriodSpans
from moorage.audit.time_ranges import Period
from moorage.core.explain.attempt_spans import AttemptSpan
from moorage.queries import dashboard, device_history
from moorage.store.reading.source import open_source
from moorage.web.dashboard.history import History
from moorage.web.dashboard.timeline import lay_out
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.model.events import WorkerGone
from moorage_protocol.model.views import Span
from moorage_protocol.model.work import ON_DEVICE
from moorage_protocol.wire import messages as m
from tests.integration.web.test_dashboard import copy_of_log
from tests.simulation.faults.seeds import play
from tests.simulation.scenarios.test_scenarios import perform
from tests.support.fleets import report
from tests.unit.runtime.audit.logs import START, Story


def drawn(dir, scope="", since=0):
    """Each stretch on a device, as the page gets them."""

    async def find(question, _):
        return dashboard.survey(records, question, scope)

    async def read():
        await history.read_back_to(since, "log", find)
        while history.horizon > since:
            await history.read_back_to(since, "log", find)

    with open_source(dir) as source:
        log, history = OfflineLog(source), History()
        records = log.records()
        trio.run(read)
        names = tuple({*records.cluster.fleet.loads, *history.by_worker})
        running = dashboard.survey(records, m.SurveyRunning(names), scope)
    return [span for name in names for span in history.on(name, since, running)]


def assert_agrees(path, tenant=None):
    with open_source(path) as source:
        rows = [*attempts(source, Period(), Selection(tenant=tenant))]
        spans = [each for each in PeriodSpans(source, Period()) if isinstance(each, AttemptSpan)]
    gaps = {(span.ticket, span.offer.name): span.suspended for span in spans}
    expected = Counter()
    for row in (row for row in rows if row.hold in ON_DEVICE):
        edges = [row.start, *itertools.chain(*gaps[row.ticket, row.worker]), row.end]
        share = 0 if row.hold == "whole" else row.share
        which = row.job, row.tenant, row.ticket, row.worker, row.rank or 0, share
        for at in range(0, len(edges), 2):
            if edges[at] is not None:
                status = row.status if at + 2 == len(edges) else "suspended"
                expected[*which, edges[at], edges[at + 1], status] += 1
    assert expected == Counter(
        (s.job, s.tenant, s.ticket, s.worker, s.rank, round(s.share, 6), s.start, s.end, s.status)
        for s in drawn(path, tenant or "")
    )
    return rows


@pytest.mark.parametrize("seed", [0, 2, 4, 6])
def test_it_agrees_with_audit_jobs_amid_faults(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(device_history, "_EVENTS", 37)
    assert not play(seed, tmp_path).failure
    rows = assert_agrees(tmp_path)
    assert_agrees(tmp_path, rows[0].tenant)
    with contextlib.closing(sqlite3.connect(tmp_path / "log.sqlite")) as db:
        starts = [first for (first,) in db.execute("SELECT first FROM batches ORDER BY 1")]
    cut = f"DELETE FROM batches WHERE first > {starts[len(starts) // 3]}"
    drop = "DELETE FROM head", "DROP TABLE finished", "DROP TABLE snapshot"
    assert_agrees(copy_of_log(tmp_path, tmp_path / "midway.sqlite", cut, *drop))


@pytest.fixture
def story(tmp_path):
    story = Story(tmp_path)
    yield story
    story.db.close()


def seconds(spans):
    def second(time):
        return time and (time - START) / 1000

    return sorted((s.job, s.worker, second(s.start), second(s.end), s.status) for s in spans)


def test_a_rank_ends_on_its_own_and_a_lost_attempt_when_it_is_lost(story):
    story.join("a", report("t4"))
    story.join("b", report("t4"))
    story.submit("gang", Needs(gpus=2))
    story.at(5).end("gang", worker="b")
    story.at(6).submit("next")
    story.at(14).record(WorkerGone("b", "died"))
    story.at(83).end("gang", worker="a")
    assert seconds(drawn(story.dir)) == [
        ("gang", "a", 0, 83, "succeeded"),
        ("gang", "b", 0, 5, "succeeded"),
        ("next", "a", 83, None, "running"),
        ("next", "b", 6, 14, "lost"),
    ]


def test_it_has_the_attempts_that_their_job_no_longer_keeps(story):
    story.join("a", report("t4"))
    story.submit("j", retries=99, retry_on=("timeout",))
    for second in range(1, 31):
        story.at(second).end("j", "timed_out")
    assert len(drawn(story.dir)) == 31
    assert_agrees(story.dir)


def test_it_leaves_out_a_suspension_also_one_from_before_what_it_has_read(story, monkeypatch):
    def do(second, *commands):
        for command in commands:
            perform(story.at(second), {}, *command.split())

    do(0, "join w t4 suspends=true", "submit j")
    do(1, "suspend j", "freeze j")
    do(6, "resume j", "resumed j")
    assert seconds(drawn(story.dir)) == [
        ("j", "w", 0, 1, "suspended"),
        ("j", "w", 6, None, "running"),
    ]
    do(7, "suspend j", "freeze j")
    do(8, "join v t4")
    do(20, "join u t4")
    monkeypatch.setattr(device_history, "_EVENTS", 1)
    assert drawn(story.dir, since=START + 10_000) == []
    assert_agrees(story.dir)


def span(start, end, share=0.0):
    return Span("j", "n", "t", 0, 1, "w", 0, 1, start, end, "succeeded", share, False)


def test_shares_stack():
    bars, pixels = lay_out([span(0, 40, 0.5), span(10, 90, 0.25), span(50, 90, 0.5)], 0, 100)
    assert ([(bar.top, bar.height) for bar in bars], pixels) == ([(0, 50), (50, 25), (0, 50)], 56)


def test_twelve_shares_make_their_row_taller_and_none_is_hidden():
    bars, pixels = lay_out([span(n, 90, 1 / 15) for n in range(12)], 0, 100)
    assert [bar.top for bar in bars] == pytest.approx([100 * n / 12 for n in range(12)])
    assert ([bar.height for bar in bars], pixels) == (pytest.approx([100 / 12] * 12), 168)


def test_a_crowd_is_merged():
    assert [bar.solid for bar in lay_out([span(0, 1), span(10, 90)], 0, 999)[0]] == [True, False]
    crowd, pixels = lay_out([span(n, n + 3) for n in range(20_000)], 0, 20_000)
    assert (len(crowd) <= 201, pixels) == (True, 44)
    assert sum(len(bar.spans) for bar in crowd) == 20_000
