"""Compiled kernels and compile errors on disk, shared by processes."""

import contextlib
import hashlib
import os
import tempfile
import time
from pathlib import Path

import msgspec

from moorage_protocol.nvrtc import binding
from moorage_protocol.nvrtc.errors import CompileError
from moorage_protocol.nvrtc.results import Binary
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.record import digest_of

# Raise this whenever the same source would compile or scan differently.
SCANNER_VERSION = 7

_SUFFIX = ".kernel"
_DECODER = msgspec.msgpack.Decoder(Binary | tuple[str, int])


class KernelCache:
    """Keeps the most recently used `limit` bytes. Trouble with the disk only causes misses."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit

    def get(self, source: Source, architecture: int) -> Binary | CompileError | None:
        path = self._path(source, architecture)
        try:
            data = path.read_bytes()
            if data[:32] != _checksum(path, data[32:]):
                return None
            entry: Binary | tuple[str, int] = _DECODER.decode(data[32:])
        except (OSError, msgspec.DecodeError):
            return None
        _touch(path)
        return entry if isinstance(entry, Binary) else CompileError(*entry)

    def put(self, source: Source, architecture: int, outcome: Binary | CompileError) -> None:
        path = self._path(source, architecture)
        body = msgspec.msgpack.encode(
            msgspec.structs.replace(outcome, compiled=False)
            if isinstance(outcome, Binary)
            else (str(outcome), outcome.line)
        )
        data = _checksum(path, body) + body
        if len(data) > self.limit:
            return
        with contextlib.suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            # With the suffix, what a killed process leaves behind is evicted like any entry.
            descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(data)
                os.replace(draft, path)
            except OSError:
                os.unlink(draft)
                raise
            _touch(path)
            self._evict()

    def _path(self, source: Source, architecture: int) -> Path:
        # Installing headers that were missing must not leave their error cached.
        compiler = SCANNER_VERSION, binding.version(), binding.include_folders()
        key = hashlib.sha256(f"{digest_of(source)} {compiler}".encode()).hexdigest()[:32]
        return self.folder / f"{key}-{architecture}{_SUFFIX}"

    def _evict(self) -> None:
        entries = []
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self.limit:
                path.unlink(missing_ok=True)


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def _touch(path: Path) -> None:
    # The file system's own clock ticks too coarsely to order uses.
    now = time.time_ns()
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))
