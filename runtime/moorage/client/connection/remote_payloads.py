"""The payload store for a client on another host, or of a cluster with a bucket.

Nothing goes to the client's own disk.
"""

import copy
import math
import mmap
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from moorage_protocol.errors import PayloadError, PayloadGone
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import Part, PayloadFiles, blank, ref_of_pieces
from moorage_protocol.payloads.running_digest import RunningDigest
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.transfer_client import Check, TransferClient

_FRESH_SECONDS = 60.0
"""For how many seconds a file that was just touched is taken to be there."""
_STALL_SECONDS = 2.0
"""After this many seconds without a byte, a fetch counts as waiting."""


class RemoteFiles(PayloadFiles):
    def __init__(self, endpoint: Endpoint, on_stall: Callable[[], None]) -> None:
        super().__init__(endpoint.home.payloads)
        self._transfers = TransferClient(endpoint, on_stall)
        self._fresh: set[Ref] = set()
        self._fresh_until = 0.0
        self._deadline = math.inf

    def within(self, seconds: float) -> "RemoteFiles":
        """These files, but a read that is waiting after so long raises `TimeoutError`."""
        view = copy.copy(self)
        view._deadline = time.monotonic() + seconds
        return view

    def _write(self, pieces: Sequence[Part], size: int) -> Ref:
        self._transfers.send(ref := ref_of_pieces(pieces, size), pieces)
        return ref

    def has(self, ref: Ref) -> bool:
        return self._transfers.touch(ref)

    def touch(self, ref: Ref) -> bool:
        if (now := time.monotonic()) > self._fresh_until:
            self._fresh, self._fresh_until = set(), now + _FRESH_SECONDS
        if ref not in self._fresh and not self.has(ref):
            return False
        self._fresh.add(ref)
        return True

    def note_senders(self, ref: Ref, tenant: str, user: str) -> None:
        self._transfers.touch(ref, tenant, user)

    def forget(self) -> None:
        self._fresh = set()

    def _fetch(self, ref: Ref, write: Callable[[bytes], object], check: Check) -> None:
        digest = RunningDigest()

        def take(piece: bytes) -> None:
            digest.update(piece)
            write(piece)

        if not self._transfers.fetch(ref, "", take, check):
            raise PayloadGone(f"the coordinator has no payload {ref.digest} for this key")
        if digest.hexdigest() != ref.digest:
            raise PayloadError(f"the payload {ref.digest} is damaged: its digest has changed")

    def map_checked(self, ref: Ref, room: Path) -> mmap.mmap:
        with tempfile.TemporaryFile(dir=room) as file:
            self._fetch(ref, file.write, lambda: None)
            file.flush()
            return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    def read(self, ref: Ref) -> mmap.mmap:
        memory, heard = blank(ref.size), time.monotonic()

        def write(piece: bytes) -> None:
            nonlocal heard
            memory.write(piece)
            heard = time.monotonic()

        def check() -> None:
            if time.monotonic() > max(self._deadline, heard + _STALL_SECONDS):
                raise TimeoutError(
                    "the job has finished, but its result does not arrive: the coordinator, or "
                    "its bucket, does not answer"
                )

        self._fetch(ref, write, check)
        return memory
