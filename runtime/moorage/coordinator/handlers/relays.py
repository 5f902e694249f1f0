"""Who may open a channel into a job, and passing on what crosses it."""

import hashlib
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from moorage.coordinator.decisions.recorder import Recorder
from moorage.coordinator.handlers.submitters import Submitters
from moorage.coordinator.peers.connections import Peer
from moorage.core.state.records import state_of
from moorage_protocol import limits
from moorage_protocol.errors import InvalidValue
from moorage_protocol.model.events import JobEntered
from moorage_protocol.wire import channel
from moorage_protocol.wire.messages import Opening, Relay


def _mark_of(peer: Peer) -> str:
    return hashlib.sha256(peer.identity).hexdigest()[:32]


@dataclass(slots=True)
class _Route:
    client: Peer
    worker: str
    opening: Opening


class Relays:
    def __init__(self, recorder: Recorder, submitters: Submitters) -> None:
        self._recorder, self._submitters = recorder, submitters
        self._jobs, self._send = recorder.ledger.cluster.state.jobs, recorder.connections.send
        self._routes: dict[str, _Route] = {}
        self._counts = Counter[int]()

    def _open(self, peer: Peer, asked: Opening) -> _Route:
        job = self._jobs.get(asked.job)
        if not job or peer.scope not in ("", job.work.tenant) or job.phase != "running":
            raise InvalidValue(f"job {asked.job} does not run")
        if job.text or job.work.session:
            raise InvalidValue(f"a {job.work.kind} has no process of its own")
        if job.work.traits.is_internal:
            raise InvalidValue(f"job {asked.job} only holds the GPUs of a model")
        self._submitters.check_entry(peer, job)
        attempt = job.attempts[-1]
        is_away = state_of(job) == "suspended" and not (
            attempt.suspension and attempt.suspension.why == "idle"
        )
        if is_away and asked.how in ("exec", "debugger"):
            raise InvalidValue(f"job {asked.job} is suspended. `moorage explain` says why.")
        if self._counts[attempt.ticket] >= limits.CHANNELS:
            raise InvalidValue(f"job {asked.job} has its limit of {limits.CHANNELS} connections")
        fact = JobEntered(asked.job, attempt.ticket, peer.name or "", asked.how, asked.port)
        self._recorder.record(fact)
        self._counts[attempt.ticket] += 1
        return _Route(peer, attempt.placed.workers[0], replace(asked, ticket=attempt.ticket))

    def _drop(self, name: str) -> None:
        self._counts -= Counter([self._routes.pop(name).opening.ticket])

    def from_client(self, peer: Peer, relay: Relay) -> None:
        """Its channel's name is made its own, so that no client can speak on another's."""
        name = f"{relay.channel[:24]}{_mark_of(peer)}"
        if not (route := self._routes.get(name)):
            if not relay.opening:
                return
            try:
                route = self._routes[name] = self._open(peer, relay.opening)
            except InvalidValue as error:
                self._send(peer, Relay(relay.channel, closed=str(error)))
                return
        route.client = peer
        if worker := self._recorder.orders.peers.get(route.worker):
            self._send(worker, replace(relay, channel=name, opening=route.opening))
        elif route.opening.job not in self._jobs:
            self._send(peer, Relay(relay.channel, closed=channel.ENDED))
        if relay.closed:
            self._drop(name)

    def from_worker(self, worker: str, relay: Relay) -> None:
        if (route := self._routes.get(relay.channel)) and route.worker == worker:
            own = relay.channel.removesuffix(_mark_of(route.client))
            self._send(route.client, replace(relay, channel=own, opening=None))

    def forget_silent(self, now: float) -> None:
        since = now - channel.SILENCE_SECONDS
        for name in [name for name, route in self._routes.items() if route.client.heard < since]:
            self._drop(name)
