"""Decisions become orders to the workers that are connected."""

import contextlib

import msgspec
from msgspec.structs import replace

from moorage.coordinator.decisions.dispatch import dispatch_of, is_due, is_in_use
from moorage.coordinator.decisions.secrets import SecretHandler
from moorage.coordinator.decisions.session_holds import SessionHolds
from moorage.coordinator.guests import is_guests
from moorage.coordinator.payload_access import files_for
from moorage.coordinator.peers.connections import Connections, Peer
from moorage.coordinator.peers.token_streams import TokenStreams
from moorage.coordinator.prefetches import queued_inputs
from moorage.core.state import gang_ranks
from moorage.core.state.records import Job
from moorage.store.errors import MissingSegment
from moorage.store.ledger import Ledger
from moorage_protocol.errors import Error
from moorage_protocol.model.columns import Refs
from moorage_protocol.model.process_spec import with_variables
from moorage_protocol.model.ranges import JobsPlaced
from moorage_protocol.wire import messages as m


class Orders:
    def __init__(
        self,
        ledger: Ledger,
        connections: Connections,
        streams: TokenStreams,
        holds: SessionHolds,
        secrets: SecretHandler,
    ) -> None:
        self._secrets = secrets
        self._ledger, self._connections = ledger, connections
        self._streams, self._holds = streams, holds
        self.peers: dict[str, Peer] = {}
        """By worker. What one misses while it is not here, its next hello shows."""

    def catch_up(self, peer: Peer, name: str, listed: set[int], before: int) -> None:
        """On what was placed before an event. It goes first, so that calls stay in their order."""
        jobs = self._ledger.cluster.fleet.loads[name].attempts
        held = sorted((ticket, job) for ticket, job in jobs.items() if ticket < before)
        for ticket in sorted(listed - jobs.keys()):
            self._connections.send(peer, m.Stop(ticket))
        for ticket, job in held:
            if ticket not in listed:  # It never arrived, so it never started.
                self.dispatch(job, name)
        for ticket, job in held:
            self.tell_of_suspension(job, peer)
            if job.attempts[-1].stopping and not is_in_use(job, name):
                self._connections.send(peer, m.Stop(ticket))
            elif job.attempts[-1].parking:
                self._connections.send(peer, self._holds.park_order(job))
            elif job.updated:
                self._connections.send(peer, m.Retime(ticket, job.work.timeout_ms))
        self.preload(list(self._holds.libraries), {name: peer})

    def dispatch(self, job: Job, worker: str) -> None:
        if (peer := self.peers.get(worker)) and is_due(job, worker):
            self._connections.send(peer, self._order(job, peer, worker))

    def dispatch_range(self, placed: JobsPlaced, ticket: int) -> None:
        (worker,), ledger = placed.first.workers, self._ledger
        if not (peer := self.peers.get(worker)):
            return
        # A later decision may have ended some of the attempts.
        held = ledger.cluster.fleet.loads[worker].jobs
        jobs = [*filter(None, map(held.get, range(ticket, ticket + placed.count)))]
        payloads = len(jobs) == placed.count and ledger.inline.ranges.some(jobs[0].seq, len(jobs))
        if not payloads:
            for job in jobs:
                self.dispatch(job, worker)
            return
        first = replace(self._order(jobs[0], peer, worker), data=None)
        inputs = Refs.of([job.work.input for job in jobs])
        self._connections.send(peer, m.DispatchRange(first, inputs, payloads))

    def _order(self, job: Job, peer: Peer, worker: str) -> m.Dispatch:
        ledger, work = self._ledger, job.work
        try:
            order = dispatch_of(ledger, job, self._streams, peer, worker)
        except MissingSegment as error:  # It says what a job that this one waited for has left.
            attempt = job.attempts[-1]
            terms = attempt.ticket, attempt.placed.attempt, work, attempt.placed.hold
            return m.Dispatch(*terms, None, problem=str(error))
        if work.has_env or work.secrets:
            try:
                env, secrets = self._secrets.of_job(job)
                order = replace(order, env=env, secrets=secrets)
            except Error as error:
                order = replace(order, problem=str(error))
        is_guest = is_guests(ledger.cluster.state, job)
        return replace(order, files=files_for(ledger, job), is_guest=is_guest)

    def tell_of_prefetches(self) -> None:
        """After a fact's dispatches, so that no worker drops the files of a job that it gets."""
        ledger, caches = self._ledger, self._ledger.cluster.caches
        for name in sorted(caches.changed):
            if peer := self.peers.get(name):
                jobs = caches.fetching.get(name, ())
                inputs = (queued_inputs(ledger, job, files_for(ledger, job)) for job in jobs)
                self._connections.send(peer, m.Prefetch(tuple(inputs)))

    def preload(self, sessions: list[str], peers: dict[str, Peer]) -> None:
        """A worker gets secrets only with their job, so it prepares for no session that has any."""
        state = self._ledger.cluster.state
        for job in filter(None, map(state.jobs.get, sessions)):
            if not job.work.secrets:
                self._preload(job, peers)

    def _preload(self, job: Job, peers: dict[str, Peer]) -> None:
        with contextlib.suppress(Error, ValueError, msgspec.MsgspecError):
            env, _ = self._secrets.of_job(job)
            is_guest = is_guests(self._ledger.cluster.state, job)
            for name, order in self._holds.preloads(job.work.id):
                if name in peers:
                    launch = with_variables(order.launch, env) if env else order.launch
                    order = replace(order, launch=launch, is_guest=is_guest, cpus=job.work.cpus)
                    self._connections.send(peers[name], order)

    def to_ranks(self, job: Job, message: m.Message) -> None:
        for name in gang_ranks.running(job.attempts[-1]):
            if (peer := self.peers.get(name)) and not is_in_use(job, name):
                self._connections.send(peer, message)

    def tell_of_suspension(self, job: Job, peer: Peer | None = None) -> None:
        """The order that its worker has not answered, if there is one."""
        attempt = job.attempts[-1]
        peer, current = peer or self.peers.get(attempt.placed.workers[0]), attempt.suspension
        if peer and current and current.stage == "suspending":
            terms = current.order, current.host_memory, current.why
            self._connections.send(peer, m.Suspend(attempt.ticket, *terms))
        elif peer and current and current.stage == "resuming":
            self._connections.send(peer, m.Resume(attempt.ticket, current.order))

    def release_holders(self, job: Job, ended_on: str) -> None:
        """Send the order to stop that was kept from them while the gang's one process ran."""
        if (gang := job.work.gang) and gang.one_process and job.phase == "running":
            attempt = job.attempts[-1]
            if attempt.stopping and ended_on == attempt.placed.workers[0]:
                self.to_ranks(job, m.Stop(attempt.ticket))
