"""What the coordinator writes into a submission, whatever its client claims."""

from msgspec.structs import replace

from moorage.coordinator.decisions.recorder import Recorder
from moorage.coordinator.guests import is_guests
from moorage.coordinator.peers.connections import Peer
from moorage.core.state.records import Job
from moorage_protocol import limits
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import show_seconds
from moorage_protocol.model.events import NeedsDefined
from moorage_protocol.model.size_checks import check_size
from moorage_protocol.model.work import Work
from moorage_protocol.record import digest_of

_REMEMBERED = 4096


class Submitters:
    def __init__(self, recorder: Recorder) -> None:
        self._record, self._cluster = recorder.record, recorder.ledger.cluster
        self._state = self._cluster.state
        self._for_guests: dict[str, str] = {}
        """By the digest of some needs: that of the same with `guest`."""

    def is_guest(self, peer: Peer) -> bool:
        """A job's client is what its job's was."""
        parent = self._state.jobs.get(peer.job)
        return is_guests(self._state, parent) if parent else peer.key is not None

    def define(self, needs: Needs) -> str:
        check_size("the list of needs", needs, limits.NEEDS)
        if (digest := digest_of(needs)) not in self._state.needs:
            if Needs(**needs.given()).static() != needs:
                raise InvalidValue(f"{needs!r} is not in its canonical form")
            self._record(NeedsDefined(digest, needs))
        return digest

    def _define_again(self, digest: str) -> None:
        """A client defines its needs only once, and they may have left memory since."""
        if digest not in self._state.needs:
            dropped = self._cluster.definitions.find(digest)
            if isinstance(dropped, NeedsDefined):
                self._record(dropped)

    def as_guests(self, digest: str) -> str:
        if self._for_guests.get(digest) not in self._state.needs:
            self._define_again(digest)
            if not (needs := self._state.needs.get(digest)):
                return digest
            if len(self._for_guests) > _REMEMBERED:
                self._for_guests.clear()
            self._for_guests[digest] = self.define(replace(needs, guest=True))
        return self._for_guests[digest]

    def within_time(self, work: Work) -> Work:
        most = self._cluster.accounts.allowance_of(work.tenant).max_time_ms
        if most and work.timeout_ms > most:
            raise InvalidValue(
                f"its timeout is {show_seconds(work.timeout_ms / 1000)}, and the tenant "
                f"{work.tenant} has a max_time of {show_seconds(most / 1000)}"
            )
        is_unlimited = most and not work.timeout_ms and work.kind != "chat"
        return replace(work, timeout_ms=most) if most and is_unlimited else work

    def check_entry(self, peer: Peer, job: Job) -> None:
        """Before the peer gets to run code in the job's process or sandbox."""
        is_admin = peer.key and peer.key.role == "admin"
        if self.is_guest(peer) and not (is_admin or is_guests(self._state, job)):
            raise InvalidValue(
                f"{job.work.id} is the cluster's owner's, and has that user's variables and "
                "files. Only an admin's key may use it."
            )

    def complete(self, peer: Peer, work: Work) -> Work:
        """With its user, its parent, its tenant's longest time, and needs that are defined."""
        if peer.key and (session := self._state.jobs.get(work.session)) and not session.text:
            self.check_entry(peer, session)
        if peer.key and not work.session and self.is_guest(peer):
            work = replace(work, needs=self.as_guests(work.needs))
        else:
            self._define_again(work.needs)
        if peer.key or work.parent:
            user = peer.key.name if peer.key else work.submitter
            work = replace(work, submitter=user, parent=peer.job)
        parent = self._state.jobs.get(peer.job) if peer.job and not work.detached else None
        if parent and parent.cancelling:
            raise InvalidValue(f"its parent, job {peer.job}, is being cancelled")
        return self.within_time(work)
