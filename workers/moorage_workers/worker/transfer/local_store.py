"""Where a worker's payload files are, and what carries them there if it is not the store itself."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from moorage_protocol.host.safe_remove import remove
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_protocol.transport.endpoint import Endpoint
from moorage_workers.worker.transfer.transport import TcpTransport


class LocalStore(NamedTuple):
    files: PayloadFiles
    transport: TcpTransport | None = None


@contextlib.contextmanager
def open_local_store(endpoint: Endpoint, worker: str, uses_folder: bool) -> Iterator[LocalStore]:
    """It starts empty: what a predecessor left, the coordinator has or does not want."""
    if uses_folder:
        yield LocalStore(PayloadFiles(endpoint.home.payloads))
        return
    folder = endpoint.home.path / "fetched" / f"worker-{worker}"
    remove(folder)
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        yield LocalStore(PayloadFiles(folder), TcpTransport(endpoint))
    finally:
        remove(folder)
