"""The sums of `audit usage`. They take reading the whole log, so no page waits for them long."""

from dataclasses import dataclass, field

import msgspec
import trio

from moorage.audit.reports.attempts import Selection
from moorage.audit.reports.usage import UsageQuery, UsageRow
from moorage.audit.time_ranges import Period, now
from moorage.web.cluster_source import ClusterSource
from moorage_protocol.errors import Error
from moorage_protocol.ids import new_id
from moorage_protocol.wire import messages as m

_KEPT = 32
_FRESH_MS, _DUTY = 30_000, 20
"""A report is kept for so long, or so many times as long as it took."""
_POLL_SECONDS, _WAIT_SECONDS = 0.1, 2.0


@dataclass
class Report:
    rows: list[UsageRow] | None = None
    period: Period = field(default_factory=Period)
    time: int = 0
    """That of the page which asked for the rows."""
    problem: str = ""
    due: int = 0
    is_busy: bool = False
    has_ended: trio.Event = field(default_factory=trio.Event)


class UsageReports:
    def __init__(self, cluster: ClusterSource) -> None:
        self._cluster, self._one_at_a_time = cluster, trio.Lock()
        self._reports: dict[tuple[str, ...], Report] = {}

    async def get(
        self, typed: tuple[str, str], period: Period, by: tuple[str, ...], time: int
    ) -> Report:
        """The latest one for the period as it was `typed`. If that is old, another is begun."""
        reports, key = self._reports, (*typed, *by)
        report = reports[key] = reports.pop(key, Report())
        if len(reports) > _KEPT:
            del reports[next(iter(reports))]
        if not report.is_busy and report.due <= now():
            report.is_busy = True
            query = UsageQuery(period, Selection(), by)
            trio.lowlevel.spawn_system_task(self._renew, report, query, time)
        with trio.move_on_after(_WAIT_SECONDS):
            await report.has_ended.wait()
        return report

    async def _renew(self, report: Report, query: UsageQuery, time: int) -> None:
        async with self._one_at_a_time:
            if not any(report is each for each in self._reports.values()):
                return  # Later ones have taken its place.
            began, asked = now(), m.GetUsage(new_id(), msgspec.msgpack.encode(query))
            try:
                while not (answer := (await self._cluster.ask(asked)).usage):  # noqa: ASYNC110
                    await trio.sleep(_POLL_SECONDS)
                report.rows = msgspec.msgpack.decode(answer, type=list[UsageRow])
                report.period, report.time, report.problem = query.period, time, ""
            except (Error, OSError, msgspec.MsgspecError) as error:
                report.problem = str(error)
        report.due, report.is_busy = now() + max(_DUTY * (now() - began), _FRESH_MS), False
        report.has_ended.set()
