"""Holding all that a session is rebuilt from, and preparing its next generation."""

import contextlib
import heapq
from collections.abc import Iterator

from moorage.coordinator.payload_access import has_sent
from moorage.coordinator.peers.connections import Peer
from moorage.coordinator.upkeep.retention import state_of, steps_of
from moorage.core.policy.eligibility import could_hold, granted
from moorage.core.policy.parking import is_in_own_way
from moorage.core.state.records import Job
from moorage.store.errors import MissingSegment
from moorage.store.ledger import Ledger
from moorage.store.tables.finished_records import FinishedRange
from moorage_protocol.errors import PayloadError
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads import payload_store
from moorage_protocol.wire import messages as m

_PRELOADING = 8
"""How many other workers prepare for a session."""
_ONE_FILE = m.Stored()


def _is_content(ref: Ref, data: bytes) -> bool:
    return payload_store.ref_of_pieces([data], len(data)) == ref


class SessionHolds:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._payload_refs = ledger, ledger.payload_refs
        self._offered: dict[Ref, m.Stored] = {}
        """The checkpoint of the latest message that had one."""
        self.sketch: bytes | None = None
        """That of the call whose end is being recorded."""
        self.libraries: dict[str, tuple[str, ...]] = {}
        """By session: those that are slow to import."""

    def accepts(self, peer: Peer, session: str, ref: Ref, stored: m.Stored | None) -> bool:
        """Whether all of a checkpoint is here."""
        stored, payload_refs = stored or _ONE_FILE, self._payload_refs
        self._offered = {ref: stored}
        files = [*stored.new_packs]
        files += (old for old in stored.old_packs if not payload_refs.has(state_of(session), old))
        if stored.data is None:
            files.append(ref)
        elif not _is_content(ref, stored.data):
            return False
        return all(has_sent(self._ledger, peer.key, file) for file in files)

    def keep_step(self, parent: Job, call: Job) -> None:
        ledger, holder = self._ledger, steps_of(parent.work.id)
        if not parent.session or not parent.session.history:  # It will never be replayed.
            self.keep_checkpoint(parent)
            return
        self._payload_refs.add(holder, call.work.input, ledger.inline.get(call.seq))
        if (ref := parent.session.history[-1].sketch) and _is_content(ref, self.sketch or b""):
            self._payload_refs.add(holder, ref, self.sketch)
        if call.work.uses or call.work.after:
            self._payload_refs.copy(call.work.id, holder)

    def keep_steps(self, parent: Job, calls: FinishedRange) -> None:
        inputs = self._ledger.inline.ranges.some(calls.first.seq, calls.count)
        if inputs and parent.session and parent.session.history:
            holder = steps_of(parent.work.id)
            for step, data in zip(
                parent.session.history[-calls.count :], inputs.each(), strict=True
            ):
                self._payload_refs.add(holder, step.input, data)

    def keep_checkpoint(self, parent: Job) -> None:
        """If a session has a new checkpoint, hold that, and let go of all that it replaces."""
        session, payload_refs, holder = parent.session, self._payload_refs, state_of(parent.work.id)
        if not session or not (ref := session.checkpoint) or ref not in self._offered:
            return
        stored = self._offered.pop(ref)
        payload_refs.release_all(holder)
        if session.history:
            with contextlib.suppress(MissingSegment):  # Then all stays until the next checkpoint.
                payload_refs.keep_only(steps_of(parent.work.id), set(self._needed_by_steps(parent)))
        else:
            payload_refs.release_all(steps_of(parent.work.id))
        payload_refs.add(holder, ref, stored.data)
        for pack in (*stored.new_packs, *stored.old_packs):
            payload_refs.add(holder, pack)

    def _needed_by_steps(self, parent: Job) -> Iterator[str]:
        assert parent.session
        for step in parent.session.history:
            entries = filter(None, map(self._ledger.finished_jobs.get, step.after))
            results = (entry.outcome.ending and entry.outcome.ending.payload for entry in entries)
            refs = step.input, step.sketch, *step.uses, *results
            yield from (ref.digest for ref in refs if ref)

    def park_order(self, parent: Job) -> m.Park:
        attempt = parent.attempts[-1]
        is_for_room = bool(attempt.parking and attempt.parking.why in ("room", "idle_node"))
        return m.Park(
            attempt.ticket, is_for_room and not is_in_own_way(self._ledger.cluster, parent)
        )

    def preloads(self, session: str) -> Iterator[tuple[str, m.Preload]]:
        """For other workers that it could move to."""
        ledger, cluster = self._ledger, self._ledger.cluster
        if not (parent := cluster.sessions.placed.get(session)):
            return
        work, placed = parent.work, parent.attempts[-1].placed
        classes = (cls for cls in granted(cluster, work.needs) if could_hold(cluster, parent, cls))
        others = (name for cls in classes for name in cls.members if name not in placed.workers)
        with contextlib.suppress(PayloadError):
            launch = payload_store.first_part(
                ledger.inline.get(parent.seq) or self._payload_refs.files.start(work.input)
            )
            order = m.Preload(work.tenant, launch, placed.hold != "host", self.libraries[session])
            yield from ((name, order) for name in heapq.nsmallest(_PRELOADING, others))
