"""How a payload file gets from the coordinator's store to a worker's own folder, and back."""

import time
from typing import BinaryIO

from moorage_protocol.errors import PayloadError, PayloadGone, StoreFull
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_protocol.payloads.running_digest import RunningDigest
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.transfer_client import Check, TransferClient


class TcpTransport:
    """Its methods block, on a thread of their own, and raise `PayloadError`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._transfers = TransferClient(endpoint)

    def fetch(self, job: str, ref: Ref, files: PayloadFiles, check: Check) -> None:
        """It is fetched and checked even if the folder has it, which then stays if that fails."""
        target = files.path(ref.digest)
        try:
            draft, file = files.create_draft()
            try:
                with file:
                    self._download(job, ref, file, check)
                (files.folder / draft).rename(target)
            finally:
                files.drop_draft(draft)
        except OSError as error:
            raise PayloadError(
                f"cannot store {ref.size} bytes in {files.folder}: {error}"
            ) from None

    def _download(self, job: str, ref: Ref, file: BinaryIO, check: Check) -> None:
        digest = RunningDigest()

        def write(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        if not self._transfers.fetch(ref, job, write, check):
            raise PayloadGone(f"the coordinator no longer has the payload {ref.digest}")
        if digest.hexdigest() != ref.digest:
            raise PayloadError(f"the payload {ref.digest} is damaged: its digest has changed")

    def send(self, ref: Ref, files: PayloadFiles, check: Check) -> None:
        whole = files.map(ref)
        while True:
            try:
                return self._transfers.send(ref, [memoryview(whole)], check)
            except StoreFull:  # A result is worth waiting for room.
                time.sleep(1)
