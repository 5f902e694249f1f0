"""One epoch of the coordinator, without sockets or a clock: frames and times in, frames out."""

import logging
from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from moorage.coordinator.clock import LogClock
from moorage.coordinator.decisions.recorder import Recorder
from moorage.coordinator.handlers import suspensions
from moorage.coordinator.handlers.children import Children
from moorage.coordinator.handlers.clients import ClientHandler
from moorage.coordinator.handlers.keys import KeyHandler
from moorage.coordinator.handlers.retirement import retire_simulated
from moorage.coordinator.handlers.starting_workers import StartingWorkers
from moorage.coordinator.handlers.usage_queries import UsageQueries
from moorage.coordinator.handlers.workers import WorkerHandler
from moorage.coordinator.peers.client_throttle import ClientThrottle
from moorage.coordinator.peers.connections import Connections, Peer
from moorage.coordinator.pools.calls import Calls, ThreadedCalls
from moorage.coordinator.pools.provisioning import Provisioning
from moorage.coordinator.upkeep import retention
from moorage.coordinator.upkeep.erasure import Eraser
from moorage.coordinator.upkeep.idle_sessions import expired, rested
from moorage.core.policy.decide import POLICY
from moorage.core.state.records import State
from moorage.queries.proofs import Proofs
from moorage.store.ledger import Ledger
from moorage.store.signing.signing_key import SigningKey
from moorage_protocol import limits
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import show_seconds
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import Home
from moorage_protocol.model import events as e
from moorage_protocol.model.tenants import Allowance
from moorage_protocol.sealing import Opener
from moorage_protocol.transport.endpoint import JOB_ENDED
from moorage_protocol.wire import frames
from moorage_protocol.wire import messages as m

log = logging.getLogger("moorage")

_STALL_SECONDS = 1.0
_FORGET_SECONDS = 600.0
_CROWD = 50
_RAREST_SECONDS = 5.0
_UNCONFIRMED = (
    "the log was restored from a backup, and keys may have been revoked since. On the "
    "coordinator's host, check `moorage keys list` and run `moorage keys confirm`."
)


def _remembering(config: CoordinatorConfig, state: State) -> CoordinatorConfig:
    """What protects data becomes shorter only if somebody asks for that."""
    if "retention" in config.not_given and state.epoch:
        config = replace(config, retention=state.retention_ms / 1000)
    if "lease" in config.not_given:
        config = replace(config, lease=max(config.lease, state.lease_ms / 1000))
    return config


class Coordinator:
    """A cycle is `begin`, any number of `receive` and `tick`, and `commit`."""

    def __init__(
        self,
        ledger: Ledger,
        config: CoordinatorConfig,
        is_dead: Callable[[e.Offer], bool],
        now: float,
        ms: int,
        key: SigningKey | None = None,
        secrets_key: bytes = bytes(32),
        calls: Calls | None = None,
    ) -> None:
        state = ledger.cluster.state
        self.ledger = ledger
        self._config = config = _remembering(config, state)
        self._now = self._started = self._checked = now
        self.clock = LogClock(state.time, now, ms)
        self._expiring = self._has_reviewed = False
        self._classes = set(ledger.cluster.fleet.classes), len(state.absent)
        self._awaits_workers = config.expect > 0
        self.crowding = ""
        """Why no new client is taken, as whoever has the sockets knows."""
        self._starting = StartingWorkers(ledger.cluster, now)
        epoch = ledger.cluster.state.epoch + 1
        self._connections = Connections(epoch)
        self._recorder = recorder = Recorder(ledger, self._connections, Opener(secrets_key))
        self.storage = recorder.storage
        self.eraser = Eraser(ledger, recorder.record)
        self.workers = WorkerHandler(recorder, is_dead, now)
        self.keys = KeyHandler(recorder, self.workers)
        self.eraser.on_erased = self._erased
        self._children = children = Children(recorder, self.workers.activities)
        self._usage = UsageQueries(Home(ledger.payload_refs.files.folder.parent), config.store)
        self.proofs = Proofs(ledger, key)
        self._clients = ClientHandler(
            recorder,
            self.proofs,
            self._usage,
            self.eraser,
            self.keys,
            self._starting,
            self.workers,
            children,
            config.max_jobs,
        )
        self.throttle = ClientThrottle(self._connections, self._clients.receive)
        seconds = config.lease, config.retention, config.reserve_after
        lease_ms, retention_ms, reserve_ms = (round(each * 1000) for each in seconds)
        expiry_from = retention.expiry_start(state, retention_ms, self.clock.ms)
        ledger.begin(self.clock.ms)
        started = epoch, POLICY, limits.RELEASE, lease_ms, retention_ms, reserve_ms
        self._recorder.record(
            e.CoordinatorStarted(*started, key=key.public if key else "", expiry_from=expiry_from)
        )
        if ledger.take_restored_mark() and any(
            each.revoked is None for each in state.keys.values()
        ):
            self._recorder.record(e.BackupRestored())
        if any(not each.confirmed and each.revoked is None for each in state.keys.values()):
            log.warning("no key works: %s", _UNCONFIRMED)
        self._configure(dict(config.tenants))
        pools = tuple(each.pool for each in config.pools)
        calls = calls or ThreadedCalls(config.pools, ledger.head.log)
        self._nodes = Provisioning(ledger.cluster, pools, calls, recorder.record, now)
        self.workers.bury_dead()
        self._recorder.record_output()
        ledger.commit(snapshot=True)

    def _erased(self) -> None:
        self.workers.purges.order_all()
        self.storage.is_stale = True

    def _configure(self, tenants: dict[str, Allowance]) -> None:
        """The settings win for the tenants that they name, and take back what they once gave."""
        logged = self.ledger.cluster.state.allowances
        for tenant in sorted({*tenants, *(name for name in logged if not logged[name].by)}):
            if (fact := e.AllowanceSet(tenant, tenants.get(tenant), "")) != logged.get(tenant):
                self._recorder.record(fact)

    def begin(self, now: float, ms: int) -> None:
        """`now` is a monotonic time in seconds, and `ms` the time of day."""
        if (gap := now - self._now) > _STALL_SECONDS:  # That says nothing about the workers.
            self.workers.extend_leases(gap)
        self._now = now
        self._starting.now, leap = now, self.clock.advance(now, ms)
        self.eraser.between_cycles(now)
        self.ledger.begin(self.clock.ms)
        if leap:
            log.warning("the clock has leapt ahead by %s", show_seconds(leap / 1000))
            self._recorder.record(e.ClockStepped(leap))
        self.eraser.step(now)
        if self.storage.is_counting:
            self.storage.step(now)
        self._clients.tell_of_deleted_code()
        self._carry_on()
        if self._children.is_busy:
            self._children.cancel_some()
        for peer in self.throttle.next_cycle():
            try:
                self.throttle.serve(peer)
            except InvalidValue as error:
                self._turn_away(peer, str(error))

    @property
    def is_busy(self) -> bool:
        """Whether the next cycle has something to do, even if nothing arrives."""
        is_deciding = self.ledger.cluster.state.postponed or self._has_reviewed
        is_deciding = is_deciding or bool(self.workers.builds.due)
        is_tidying = self.eraser.is_busy or self._children.is_busy or self.storage.is_counting
        return bool(is_deciding) or is_tidying or self.ledger.is_writing_snapshot

    def _carry_on(self) -> None:
        """A bounded part of the decisions that were too many for one commit."""
        ledger, cluster = self.ledger, self.ledger.cluster
        state, until = cluster.state, cluster.state.seq + limits.DECISIONS
        while state.postponed and state.seq < until:
            entry = ledger.finished_jobs.get(job := next(iter(state.postponed)))
            assert entry
            if dependents := cluster.dependents.next_of(job):
                retention.share_result(ledger, entry, dependents)
            self._recorder.record(e.DependentsDue(job))
        review = self._starting.review() if cluster.to_review else None
        if review:
            self._recorder.record(review)
        self._has_reviewed = bool(review)

    def receive(self, identity: bytes, frame: bytes, public: str = "") -> None:
        """Over TCP, `public` is the key that the connection has proved."""
        try:
            header, body = frames.unpack(frame)
        except frames.Undecodable:
            return
        if self._awaits_workers and not identity.startswith(frames.WORKER):
            if self._is_starting():
                return
            self._awaits_workers = False
            retire_simulated(self._recorder)
        if (peer := self._connections.accept(identity, header, self._now)) is None:
            return
        try:
            if public and not self._admits(peer, public):
                return
            messages = self._connections.read(peer, header, body)
            if header.number == 0:
                self._greet(peer, messages[0] if len(messages) == 1 else None, header)
            elif peer.is_worker:
                self._deliver(peer, cast("list[m.FromWorker]", messages))
            elif messages and peer.name is not None:
                self.throttle.take(peer, header.number, cast("list[m.FromClient]", messages))
        except InvalidValue as error:
            self._turn_away(peer, str(error))
        if peer.is_worker:
            self.workers.heard(peer, self._now)

    def answer_again(self) -> None:
        """The questions that wait for the bucket."""
        self._clients.answer_again()

    def knows(self, identity: bytes) -> bool:
        return identity in self._connections.peers

    def _admits(self, peer: Peer, public: str) -> bool:
        peer.key = key = self.keys.valid(public)
        cluster = self.ledger.cluster
        if key and (job := cluster.holder_of(public)):
            peer.job = job.work.id
        if key is None and public not in cluster.state.keys and not cluster.holder_of(public):
            self._connections.refuse(peer, JOB_ENDED)
        elif key is None and self.keys.listed(public):
            self._connections.refuse(peer, _UNCONFIRMED)
        elif key is None:
            self._connections.refuse(peer, "its key was revoked. Ask an admin for a new one.")
        elif peer.is_worker and key.role != "worker":
            problem = f"the key {key.name} has the role {key.role}, and a worker needs its own"
            self._connections.refuse(peer, f"{problem}: moorage keys create NAME --role worker")
        return not peer.closed

    def _is_starting(self) -> bool:
        missing = len(self.workers.admitted) + self._starting.failed < self._config.expect
        return missing and self._now - self._started < max(self._config.lease, 60)

    def _turn_away(self, peer: Peer, problem: str) -> None:
        if peer.is_worker:
            self.workers.unreadable(peer, problem)
        else:
            log.warning("refused a client: %s", problem)
            self._connections.refuse(peer, problem)

    def _greet(self, peer: Peer, hello: m.Message | None, header: frames.Header) -> None:
        if not isinstance(hello, m.WorkerHello | m.StartingHello | m.ClientHello):
            raise InvalidValue("a connection must open with one hello")
        ends = [*self.ledger.cluster.state.epoch_ends, self.ledger.head.seq]
        knows_more = header.epoch >= len(ends) or header.seq > ends[header.epoch]
        if hello.log not in ("", self.ledger.head.log) or knows_more:
            raise InvalidValue(
                "the log was replaced or restored since it connected. Start it anew."
            )
        uses_folder = not isinstance(hello, m.StartingHello) and hello.uses_folder
        if uses_folder and self.ledger.payload_refs.files.is_in_bucket:
            raise InvalidValue("the payloads have moved to a bucket since it began. Start it anew.")
        public_keys = self.keys.coordinator, self._recorder.secrets.public
        welcome = m.Welcome(self.ledger.head.log, self._heartbeat_ms(peer), peer.key, *public_keys)
        if isinstance(hello, m.WorkerHello):
            self._starting.offered(peer.incarnation)
            self.workers.hello(peer, hello, welcome)
            self._nodes.note_worker(hello.offer.node)
        elif isinstance(hello, m.StartingHello):
            self._starting.announce(hello.incarnation, peer)
            self._connections.send(peer, replace(welcome, heartbeat_ms=1000))
        elif self.crowding and not hello.log:
            raise InvalidValue(self.crowding)
        else:
            peer.name = peer.key.name if peer.key else hello.user
            self._connections.send(peer, welcome)

    def _heartbeat_ms(self, peer: Peer) -> int:
        """Each heartbeat takes a cycle, so in a crowd they come more rarely."""
        crowd = (
            len(self.ledger.cluster.state.workers if peer.is_worker else self._connections.peers)
            / _CROWD
        )
        return int(min(max(crowd, 1.0), _RAREST_SECONDS, self._config.lease / 5) * 1000)

    def _deliver(self, peer: Peer, messages: list[m.FromWorker]) -> None:
        for message in messages:
            if peer.name is not None and not (peer.key and peer.closed):
                self.workers.receive(peer, message)

    def tick(self) -> None:
        """Turn the deadlines that have passed into facts."""
        cluster = self.ledger.cluster
        ms = cluster.state.time
        while cluster.backoffs and cluster.backoffs[0][0] <= ms:
            self._recorder.record(e.BackoffElapsed(cluster.backoffs[0][1]))
        if self.workers.builds.due:
            self.workers.builds.release_some()
        for _, job in [t for t in cluster.gates.timers[: limits.DECISIONS] if t[0] <= ms]:
            self._recorder.record(e.StartTimeCame(job))
        self.storage.step(self._now)
        self._usage.forget_unasked(self._now)
        self.ledger.output.hash_some()
        if cluster.queue.buckets or cluster.fleet.in_suspension:
            for fact in rested(cluster, ms):
                self._recorder.record(fact)
        if self._now - self._checked >= min(1.0, self._config.lease / 10):
            self._checked = self._now
            self.workers.expire_leases(self._now, self._config.lease)
            self._connections.forget_silent(
                self._now - max(_FORGET_SECONDS, 2 * self._config.lease)
            )
            self._starting.forget_silent()
            self._nodes.review(self._now)
            self.workers.relays.forget_silent(self._now)
            self._children.end_deadlocks(self._now)
            self._recorder.are_engine_jobs_due |= bool(cluster.engine_jobs)
            if review := suspensions.review(cluster, self.workers.activities):
                self._recorder.record(review)
            uptime_ms = (self._now - self._started) * 1000
            for expiry in expired(cluster, ms, self.clock.earliest_ms, uptime_ms):
                self._recorder.record(expiry)
            self._expiring = True
        if unused := cluster.definitions.unused(cluster.wanted):
            self._recorder.record(e.DefinitionsDropped(unused))
        if self._expiring:
            self._recorder.record_output()  # Or output that is due at once would outlast its job.
            if expired_now := retention.expire(self.ledger, self.clock.earliest_ms):
                self._recorder.record(expired_now)
            self._expiring = bool(expired_now)
        self._recorder.kept_inputs.trim()

    def commit(self) -> list[tuple[bytes, bytes]]:
        """Put the cycle's events on disk, and only then give out what is to be sent."""
        classes, absent = self.ledger.cluster.fleet.classes.keys(), self.ledger.cluster.state.absent
        if self._classes[0] != classes or self._classes[1] != len(absent):
            self._classes = set(classes), len(absent)
            self._clients.fleet_changed()
        self._recorder.record_engine_jobs()
        self._recorder.record_output()
        self.ledger.commit()
        self._nodes.after_commit(self._now)
        self._clients.tell_of_deleted_code()
        return list(self._connections.flush(self.ledger.head.seq))
