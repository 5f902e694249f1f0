"""One epoch of the coordinator, without sockets or a clock: frames and times in, frames out."""

import logging
from collections.abc import Callable
from typing import cast

from moorage.coordinator import retention
from moorage.coordinator.client_desk import ClientDesk
from moorage.coordinator.erasure import Eraser
from moorage.coordinator.idleness import expired, rested
from moorage.coordinator.key_desk import KeyDesk
from moorage.coordinator.pacing import Pacer
from moorage.coordinator.streams import Streams
from moorage.coordinator.switchboard import Peer, Switchboard
from moorage.coordinator.worker_desk import WorkerDesk
from moorage.core.decide import POLICY
from moorage.log.archive import Archived
from moorage.log.ledger import Ledger
from moorage_protocol import events as e
from moorage_protocol import frames, limits
from moorage_protocol import messages as m
from moorage_protocol.errors import InvalidValue
from moorage_protocol.processes import Terms
from moorage_protocol.tenants import Allowance

log = logging.getLogger("moorage")

_STALL = 1.0
_FORGET = 600.0
_CROWD = 50
_RAREST = 5.0


class Hub:
    """A turn is `begin`, any number of `receive` and `tick`, and `commit`."""

    def __init__(
        self,
        ledger: Ledger,
        terms: Terms,
        is_dead: Callable[[e.Offer], bool],
        now: float,
        ms: int,
        key: str = "",
    ) -> None:
        self.ledger = ledger
        self._terms = terms
        self._now = self._started = self._checked = self._advanced = now
        self._expiring = False
        self._classes = set(ledger.cluster.fleet.classes)
        epoch = ledger.cluster.state.epoch + 1
        self._board = Switchboard(epoch)
        self._streams = Streams(self._board)
        self.eraser = Eraser(ledger)
        self.workers = WorkerDesk(ledger, self._board, self._streams, is_dead, now)
        self.keys = KeyDesk(ledger, self._board, self.workers)
        self._clients = ClientDesk(
            ledger, self._board, self._streams, self.eraser, self.keys, terms.max_jobs
        )
        self.pacer = Pacer(self._board, self._clients.receive)
        ledger.on_decision = self.workers.decided
        ledger.on_finish = self._finished
        ledger.begin(ms)
        lease_ms, self.retention_ms = int(terms.lease * 1000), int(terms.retention * 1000)
        times = lease_ms, self.retention_ms, int(terms.reserve_after * 1000)
        ledger.record(e.CoordinatorStarted(epoch, POLICY, limits.RELEASE, *times, key=key))
        self._configure(dict(terms.tenants))
        self.workers.bury_dead()
        ledger.commit(snapshot=True)

    def _configure(self, tenants: dict[str, Allowance]) -> None:
        """The settings win for the tenants that they name, and take back what they once gave."""
        logged = self.ledger.cluster.state.allowances
        for tenant in sorted({*tenants, *(name for name in logged if not logged[name].by)}):
            if (fact := e.AllowanceSet(tenant, tenants.get(tenant), "")) != logged.get(tenant):
                self.ledger.record(fact)

    def _finished(self, entry: Archived, dependents: set[str]) -> None:
        ending, holdings = entry.outcome.ending, self.ledger.holdings
        ref = ending.payload if ending and entry.job.work.gang else None
        if ref and (data := holdings.get(entry.job.work.id, ref)):
            self.ledger.inline.add(entry.seq, data)
        retention.hand_over(self.ledger, entry, dependents)
        self._clients.finished(entry)
        if entry.job.text:
            self._streams.end(entry.job.work.id)

    def begin(self, now: float, ms: int) -> None:
        """`now` is a monotonic time in seconds, and `ms` the time of day."""
        if (gap := now - self._now) > _STALL:  # Our own stall says nothing about the workers.
            self.workers.extend_leases(gap)
        self._now = now
        if ms > self.ledger.cluster.state.time:
            self._advanced = now
        self.eraser.between_turns(now)
        self.ledger.begin(ms)
        self.eraser.step(now)
        for peer in self.pacer.next_turn():
            try:
                self.pacer.serve(peer)
            except InvalidValue as error:
                self._turn_away(peer, str(error))

    def receive(self, identity: bytes, frame: bytes, public: str = "") -> None:
        """Over TCP, `public` is the key that the connection has proved."""
        try:
            header, body = frames.unpack(frame)
        except frames.Undecodable:
            return
        if not identity.startswith(frames.WORKER) and self._is_starting():
            return
        if (peer := self._board.accept(identity, header, self._now)) is None:
            return
        try:
            if public and not self._admits(peer, public):
                return
            messages = self._board.read(peer, header, body)
            if header.number == 0:
                self._greet(peer, messages[0] if len(messages) == 1 else None, header)
            elif peer.is_worker:
                self._deliver(peer, cast("list[m.FromWorker]", messages))
            elif messages and peer.name is not None:
                self.pacer.take(peer, header.number, cast("list[m.FromClient]", messages))
        except InvalidValue as error:
            self._turn_away(peer, str(error))
        if peer.is_worker:
            self.workers.heard(peer, self._now)

    def knows(self, identity: bytes) -> bool:
        return identity in self._board.peers

    def _admits(self, peer: Peer, public: str) -> bool:
        peer.key = key = self.keys.valid(public)
        if key is None:
            self._board.refuse(peer, "its key was revoked. Ask an admin for a new one.")
        elif peer.is_worker and key.role != "worker":
            problem = f"the key {key.name} has the role {key.role}, and a worker needs its own"
            self._board.refuse(peer, f"{problem}: moorage keys create NAME --role worker")
        return not peer.closed

    def _is_starting(self) -> bool:
        missing = len(self.workers.admitted) < self._terms.expect
        return missing and self._now - self._started < max(self._terms.lease, 60)

    def _turn_away(self, peer: Peer, problem: str) -> None:
        if peer.is_worker:
            self.workers.unreadable(peer, problem)
        else:
            log.warning("refused a client: %s", problem)
            self._board.refuse(peer, problem)

    def _greet(self, peer: Peer, hello: m.Message | None, header: frames.Header) -> None:
        if not isinstance(hello, m.WorkerHello | m.ClientHello):
            raise InvalidValue("a connection must open with one hello")
        ends = [*self.ledger.cluster.state.epoch_ends, self.ledger.head.seq]
        knows_more = header.epoch >= len(ends) or header.seq > ends[header.epoch]
        if hello.log not in ("", self.ledger.head.log) or knows_more:
            raise InvalidValue(
                "the log was replaced or restored since it connected. Start it anew."
            )
        welcome = m.Welcome(self.ledger.head.log, self._heartbeat_ms(peer), peer.key)
        if isinstance(hello, m.WorkerHello):
            self.workers.hello(peer, hello, welcome)
        else:
            peer.name = peer.key.name if peer.key else hello.user
            self._board.send(peer, welcome)

    def _heartbeat_ms(self, peer: Peer) -> int:
        """Each heartbeat takes a turn, so in a large fleet they come more rarely."""
        crowd = len(self.ledger.cluster.state.workers) / _CROWD if peer.is_worker else 0
        return int(min(max(crowd, 1.0), _RAREST, self._terms.lease / 5) * 1000)

    def _deliver(self, peer: Peer, messages: list[m.FromWorker]) -> None:
        for message in messages:
            if peer.name is not None and not (peer.key and peer.closed):
                self.workers.receive(peer, message)

    def tick(self) -> None:
        """Turn the deadlines that have passed into facts."""
        cluster = self.ledger.cluster
        # After the clock is set back the log's time stands still, but deadlines must not.
        ms = cluster.state.time + (self._now - self._advanced) * 1000
        while cluster.backoffs and cluster.backoffs[0][0] <= ms:
            self.ledger.record(e.BackoffElapsed(cluster.backoffs[0][1]))
        if cluster.queue.lanes:
            for fact in rested(cluster, ms):
                self.ledger.record(fact)
        if self._now - self._checked >= min(1.0, self._terms.lease / 10):
            self._checked = self._now
            self.workers.expire_leases(self._now, self._terms.lease)
            self._board.forget_silent(self._now - max(_FORGET, 2 * self._terms.lease))
            for expiry in expired(cluster, ms):
                self.ledger.record(expiry)
            self._expiring = True
        if self._expiring:
            self.workers.output.record()  # Or output that is due at once would outlast its job.
            self._expiring = retention.expire(self.ledger, self.retention_ms)

    def commit(self) -> list[tuple[bytes, bytes]]:
        """Put the turn's events on disk, and only then give out what is to be sent."""
        if self._classes != (classes := self.ledger.cluster.fleet.classes.keys()):
            self._classes = set(classes)
            self._clients.fleet_changed()
        self.workers.output.record()
        self.ledger.commit()
        return list(self._board.flush(self.ledger.head.seq))
