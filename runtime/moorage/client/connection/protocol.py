"""A client's side of the protocol, without I/O: what it waits for, and asks for again."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, cast

import msgspec

from moorage_protocol import limits
from moorage_protocol.capabilities.kernel_program import Target
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.model.id_ranges import ids_of
from moorage_protocol.model.keys import Key
from moorage_protocol.wire import messages as m
from moorage_protocol.wire.channel import Channel, send_due
from moorage_protocol.wire.connection import PeerConnection


class Watcher(Protocol):
    id: str

    @property
    def _is_waited_for(self) -> bool: ...

    def _note_accepted(self) -> None: ...
    def _note_same(self, job: str) -> None: ...
    def _note_finished(self, finished: m.Finished) -> None: ...
    def _note_succeeded(self, result: bytes) -> None: ...

    def _note_abandoned(self, why: Exception) -> None: ...


class ClientProtocol:
    def __init__(self, user: str, uses_folder: bool = False) -> None:
        self.connection: PeerConnection[m.ToClient] = PeerConnection(
            msgspec.msgpack.Decoder(list[m.ToClient]),
            lambda log: m.ClientHello(log, user, uses_folder),
        )
        self.watchers: dict[str, list[Watcher]] = {}
        self.questions: dict[int, tuple[m.Ask, Callable[[m.Answer], None]]] = {}
        self.streams: dict[str, list[str]] = {}
        """The text of each token so far, of the turns that are followed."""
        self.channels: dict[str, Channel] = {}
        self.targets: tuple[Target, ...] | None = None
        self.key: Key | None = None
        """Over TCP: what the coordinator knows this client as."""
        self.sealing_key = ""
        self._awaited: tuple[str, ...] = ()
        self.code_losses = 0
        """How often the store may have lost a code snapshot of this client's."""
        self.fetched: deque[str] = deque()
        """The jobs whose results the user has taken. Any thread may add to it."""
        self._watches_targets = False
        self._defined: set[str] = set()
        self._requests = 0
        self._welcomed = False

    @property
    def is_settled(self) -> bool:
        """Whether all that is worth waiting for is on the coordinator's disk."""
        return all(type(message) in (m.Fetched, m.Relay) for message in self.connection.unsettled())

    def report_fetched(self) -> None:
        self._send_ids(m.Fetched, [self.fetched.popleft() for _ in range(len(self.fetched))])

    def report_awaited(self) -> None:
        """So that the coordinator can tell a job that would wait for ever."""
        jobs = (job for job, each in self.watchers.items() if any(w._is_waited_for for w in each))
        if (awaited := tuple(itertools.islice(jobs, limits.IDS))) != self._awaited:
            self._awaited = awaited
            self.connection.send(m.Awaiting(awaited))

    def submit(self, submit: m.Submit | m.SubmitRange, needs: Needs, *watchers: Watcher) -> None:
        if submit.work.needs not in self._defined:
            self._defined.add(submit.work.needs)
            self.connection.send(m.Define(needs))
        for watcher in watchers:
            self.watchers.setdefault(watcher.id, []).append(watcher)
        self.connection.send(submit)

    def _still_wanted(self, messages: Iterable[m.Message]) -> Iterator[m.Message]:
        """A job that was refused before its acknowledgement came must not be taken now."""
        for message in messages:
            is_cut = type(message) is m.SubmitRange and not self.watchers.keys() >= {*message.ids}
            for each in cast("m.SubmitRange", message).each() if is_cut else [message]:
                if type(each) is not m.Submit or each.work.id in self.watchers:
                    yield each

    def relay(self, now: float) -> None:
        send_due(self.channels, self.connection, now)

    def rerun(self, asked: m.Rerun, watcher: Watcher) -> None:
        self.watchers[watcher.id] = [watcher]
        self.connection.send(asked)

    def watch(self, watcher: Watcher) -> None:
        self.watchers.setdefault(watcher.id, []).append(watcher)
        self.connection.send(m.Watch((watcher.id,)))

    def watch_targets(self) -> None:
        self._watches_targets = True
        self.connection.send(m.WatchTargets())

    def follow(self, job: str, found: list[list[str]]) -> None:
        """Adds to `found` the list that grows with the turn's text, until it has an outcome."""
        if job in self.watchers and job not in self.streams:
            self.streams[job] = []
            self.connection.send(m.Follow(job))
        found.append(self.streams.get(job, []))

    def _streamed(self, part: m.Streamed) -> None:
        if (texts := self.streams.get(part.job)) is None or part.start > len(texts):
            return
        known = tuple(texts[part.start : part.start + len(part.texts)])
        if known == part.texts[: len(known)]:
            texts += part.texts[len(known) :]
        else:  # It was generated anew, and differs. Its outcome settles the matter.
            del self.streams[part.job]

    def cancel(self, jobs: list[str], spare_started: bool = False) -> None:
        self._send_ids(lambda ids: m.Cancel(ids, spare_started), jobs)

    def ask(self, question: m.Request, on_answer: Callable[[m.Answer], None]) -> None:
        self.report_fetched()
        self._requests += 1
        ask = m.Ask(self._requests, question)
        self.questions[ask.request] = ask, on_answer
        self.connection.send(ask)

    def _send_ids(self, kind: Callable[[tuple[str, ...]], m.Message], jobs: list[str]) -> None:
        for start in range(0, len(jobs), limits.IDS):
            self.connection.send(kind(tuple(jobs[start : start + limits.IDS])))

    def receive(self, frame: bytes) -> None:
        messages, acknowledged = self.connection.receive(frame)
        # Outcomes first: a refusal comes with the acknowledgement of what it refuses.
        for message in messages:
            if isinstance(message, m.Finished):
                for watcher in self.watchers.pop(message.job, ()):
                    watcher._note_finished(message)
                self.streams.pop(message.job, None)
            elif isinstance(message, m.FinishedRange):
                results = message.results
                for job, result in zip(ids_of(message.job, len(results)), results, strict=True):
                    for watcher in self.watchers.pop(job, ()):
                        watcher._note_succeeded(result)
            elif isinstance(message, m.SameJob):
                for watcher in self.watchers.pop(message.submitted, ()):
                    watcher._note_same(message.job)
                    self.watchers.setdefault(message.job, []).append(watcher)
            elif isinstance(message, m.Waiting):
                text = "moorage: job %s, and any like it, waits for %s to come back"
                logging.getLogger("moorage").warning(text, message.job, message.workers)
            elif isinstance(message, m.CodeDeleted):
                self.code_losses += 1
            elif isinstance(message, m.Streamed):
                self._streamed(message)
            elif isinstance(message, m.Relay):
                if channel := self.channels.get(message.channel):
                    channel.take(message, 0)
            elif isinstance(message, m.Targets):
                self.targets = message.targets
            elif isinstance(message, m.Answer):
                if waiting := self.questions.pop(message.request, None):
                    waiting[1](message)
            elif self._welcomed:
                self.connection.rewrite(self._still_wanted)
                self.code_losses, self._awaited = self.code_losses + 1, ()
                self._send_ids(m.Watch, list(self.watchers))
                if self._watches_targets:
                    self.watch_targets()
                for job in self.streams:
                    self.connection.send(m.Follow(job))
                for ask, _ in self.questions.values():
                    self.connection.send(ask)
            else:
                self._welcomed, self.key, self.sealing_key = True, message.key, message.sealing_key
        for sent in acknowledged:
            if isinstance(sent, m.Submit | m.SubmitRange):
                for job in [sent.work.id] if isinstance(sent, m.Submit) else sent.ids:
                    for watcher in self.watchers.get(job, ()):
                        watcher._note_accepted()
            elif isinstance(sent, m.Rerun):
                for watcher in self.watchers.get(sent.id, ()):
                    watcher._note_accepted()
