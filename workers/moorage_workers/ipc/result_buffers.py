"""Memory through which a runner leaves a result to its worker, and goes on to its next job.

A new file's pages take milliseconds to fault in, for which the device would stand still. These
pages are used again. A buffer starts with the size of its payload, which is 0 while it is free.
"""

import errno
import mmap
import os
import struct
from collections.abc import Sequence
from io import FileIO

from moorage_protocol.limits import INLINE_PAYLOAD, MIB
from moorage_protocol.payloads.payload_store import Part

LARGEST, MOST = 16 * MIB, 3
_SIZE = struct.Struct("<Q56x")


def create() -> FileIO:
    file = FileIO(os.memfd_create("moorage-result"), "r+")
    file.truncate(_SIZE.size + LARGEST)
    return file


def fill(buffer: mmap.mmap, pieces: Sequence[Part], size: int) -> bool:
    """False if the worker has yet to take the last payload."""
    if any(_SIZE.unpack_from(buffer)):
        return False
    buffer.seek(0)
    for piece in _SIZE.pack(size), *pieces:
        buffer.write(piece)
    return True


def take(descriptor: int) -> bytes:
    """A copy, since a job can write to its buffers at any time. Raises OSError."""
    (size,) = _SIZE.unpack(os.pread(descriptor, _SIZE.size, 0).ljust(_SIZE.size))
    payload = os.pread(descriptor, size, _SIZE.size) if INLINE_PAYLOAD < size <= LARGEST else b""
    if not payload or len(payload) != size:
        raise OSError(errno.EINVAL, "its process has written over it")
    os.pwrite(descriptor, _SIZE.pack(0), 0)
    return payload
