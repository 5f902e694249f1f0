"""One request for a page: its parameters, and the way to ask the cluster."""

import time
from dataclasses import dataclass, field
from typing import Any, TypeVar

import trio

from moorage.audit.time_ranges import Period
from moorage.web.cluster_source import ClusterSource
from moorage.web.dashboard.history import History
from moorage.web.dashboard.usage_reports import UsageReports
from moorage.web.dashboard.verifier import Verifier
from moorage.web.status_cache import StatusCache
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.model.views import LogHead
from moorage_protocol.wire import messages as m

T = TypeVar("T")
Context = dict[str, Any]


class Missing(Exception):
    """The address names something that does not exist."""


class BadFilter(Exception):
    """What was typed into a page's filter cannot be read."""


@dataclass
class PageRequest:
    cluster: ClusterSource
    verifier: Verifier
    history: History
    status_cache: StatusCache
    usage_reports: UsageReports
    query: dict[str, str] = field(default_factory=dict)
    head: LogHead = field(default_factory=lambda: LogHead("", 0, 0, 0))
    live: bool = False
    now: int = 0
    """Offline, time stands still at the log's last event."""

    async def begin(self) -> None:
        self.live, self.now = self.cluster.live, time.time_ns() // 1_000_000
        self.head = await self.find(m.SurveyHead(), LogHead)
        self.now = max(self.now * self.live, self.head.time)

    def text(self, name: str, default: str = "") -> str:
        """Cut to the length that a question may carry. A search is often pasted, with spaces."""
        text = self.query.get(name, default)
        return (text.strip() if name == "text" else text)[:256]

    def number(self, name: str) -> int:
        text = self.text(name)
        return int(text) if text.isascii() and text.isdecimal() and len(text) < 16 else 0

    def seconds(self, name: str, label: str, default: str) -> float:
        try:
            return parse_seconds(self.text(name).strip() or default, label)
        except InvalidValue as error:
            raise BadFilter(str(error)) from None

    def period(self, since: str, until: str) -> Period:
        """An end that is left empty is open."""
        try:
            return Period.parse(since or None, until or None, self.now, ("Since", "Until"))
        except InvalidValue as error:
            raise BadFilter(str(error)) from None

    def ask_from_thread(self, question: m.Request) -> m.Answer:
        return trio.from_thread.run(self.cluster.ask, question)

    async def find(self, question: m.Survey, kind: type[T], missing: str = "") -> T:
        finding = (await self.cluster.ask(question)).finding
        if not isinstance(finding, kind):
            raise Missing(missing)
        return finding
