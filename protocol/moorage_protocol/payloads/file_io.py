"""Writing, reading and deleting large files, with the copy, the hash and the disk overlapped."""

import contextlib
import ctypes
import functools
import hashlib
import io
import mmap
import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from moorage_protocol.limits import MIB

_STEP = 2 * MIB
_SYNC_FILE_RANGE_WRITE = 2
_MAP_FIXED = 0x10


def _beside(work: Callable[[], object], size: int) -> Callable[[], object]:
    """Start `work` on another thread, if that pays. Call what is returned to see it finished."""
    if size > _STEP:
        # No thread can be had while the interpreter shuts down.
        with contextlib.suppress(RuntimeError):
            (thread := threading.Thread(target=work, name="moorage-bulk", daemon=True)).start()
            return thread.join
    return work


class _Digest:
    def __init__(self, size: int) -> None:
        self._hash = hashlib.sha256()
        self._pieces: queue.SimpleQueue[bytes | memoryview | None] = queue.SimpleQueue()
        self.add = self._pieces.put
        self._finish = _beside(self._work, size)

    def _work(self) -> None:
        while (piece := self._pieces.get()) is not None:
            self._hash.update(piece)

    def close(self) -> str:
        self._pieces.put(None)
        self._finish()
        return self._hash.hexdigest()


@functools.cache
def write_back() -> Callable[[int], object]:
    """Has the disk start on a file's new pages. It is only a hint: errors show at the sync."""
    try:
        call = ctypes.CDLL(None).sync_file_range
    except (AttributeError, OSError):
        return lambda _: None
    call.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    return lambda descriptor: call(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)


def write(file: BinaryIO, pieces: Sequence[bytes | memoryview], size: int) -> str:
    """Returns their SHA-256, once they are on disk."""
    digest = _Digest(size)
    try:
        for piece in pieces:
            digest.add(piece)
        for view in (memoryview(piece) for piece in pieces):
            for start in range(0, len(view), _STEP):
                if file.write(view[start : start + _STEP]) == _STEP:
                    write_back()(file.fileno())
        file.flush()
        os.fsync(file.fileno())
    finally:
        name = digest.close()
    return name


def hash_and_sync(file: io.BufferedReader) -> str:
    write_back()(file.fileno())
    name = hashlib.file_digest(file, "sha256").hexdigest()
    os.fsync(file.fileno())
    return name


def read(descriptor: int, into: memoryview) -> str:
    """Returns the SHA-256 of what was read."""
    digest, at = _Digest(len(into)), 0
    try:
        while at < len(into) and (count := os.readv(descriptor, [into[at : at + _STEP]])):
            digest.add(into[at : at + count])
            at += count
    finally:
        name = digest.close()
    return name


@functools.cache
def _mmap() -> Callable[..., int | None]:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
    call.restype = ctypes.c_void_p
    return call


def map_privately(descriptor: int, size: int) -> mmap.mmap:
    """`mmap.mmap` would keep a descriptor for each file, so the file is laid over blank pages."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if _mmap()(address, size, access, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def delete(path: Path) -> None:
    """Its name goes at once. Its blocks go at the last close, which the caller does not await."""
    descriptor = os.open(path, os.O_PATH)
    try:
        size = os.fstat(descriptor).st_size
        path.unlink()
    except OSError:
        os.close(descriptor)
        raise
    if _beside(close := functools.partial(os.close, descriptor), size) is close:
        close()
