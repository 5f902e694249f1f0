"""Having workers drop their copies of what was erased, also those that come back later."""

from msgspec.structs import replace

from moorage.coordinator.decisions.recorder import Recorder
from moorage.coordinator.peers.connections import Peer
from moorage.core.explain.queued_text import some
from moorage_protocol.model.events import ErasedFrom, WorkerPurged
from moorage_protocol.wire import messages as m


class Purges:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._state = recorder, recorder.ledger.cluster.state

    def _latest(self) -> int:
        return max((requests[0] for requests in self._state.erased.values()), default=0)

    def order(self, peer: Peer) -> None:
        since = self._state.purged.get(peer.name or "", 0)
        tenants = tuple(
            ErasedFrom(tenant, prompts > since, whole > since)
            for tenant, (latest, prompts, whole) in self._state.erased.items()
            if latest > since
        )
        if tenants:
            self._recorder.connections.send(peer, m.Purge(self._latest(), tenants))

    def order_all(self) -> None:
        for peer in self._recorder.orders.peers.values():
            self.order(peer)

    def receive(self, peer: Peer, message: m.Copies | m.Purged) -> None:
        assert peer.name
        if isinstance(message, m.Copies):
            files = self._recorder.ledger.payload_refs.files
            code = (d for d in message.code if d.isalnum() and files.size_of(d) is None)
            ended = (job for job in message.sessions if job not in self._state.jobs)
            self._recorder.connections.send(peer, m.Discard(message.through, (*code,), (*ended,)))
        elif self._state.purged.get(peer.name, 0) < message.through <= self._latest():
            self._recorder.record(WorkerPurged(peer.name, message.through))

    def added_to(self, erasure: m.Erasure) -> m.Erasure:
        """It is done only once the workers that are here have dropped their copies too."""
        if not erasure.done:
            return erasure
        state, request = self._state, min(erasure.event, self._latest())
        behind = [n for n in (*state.workers, *state.absent) if state.purged.get(n, 0) < request]
        if here := sorted(name for name in behind if name in self._recorder.orders.peers):
            return m.Erasure(erasure.event, waits_for=f"{some(here)} may still have copies")
        return replace(erasure, unreached=tuple(sorted(behind)))
