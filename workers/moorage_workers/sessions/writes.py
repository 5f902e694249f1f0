"""Noticing that a call has written to a file, since a replay would do that again."""

import contextlib
import fcntl
import os
import re
import stat
import sys
from typing import Any

_CHANGES = frozenset({"os.rename", "os.remove", "os.rmdir", "os.truncate", "os.link", "os.symlink"})
_HEARD = _CHANGES | {"open", "sqlite3.connect"}
_WRITING = os.O_WRONLY | os.O_RDWR
_SCRATCH = re.compile(
    r"^/(dev|proc|sys|memfd:)|/(__pycache__|\.cache|\.cupy|\.nv|\.triton|torchinductor_[^/]*|pymp-[^/]*)/"
    r"| \(deleted\)$"
)
_COUNTERS = re.compile(rb"wchar: (\d+).*\nwrite_bytes: (\d+)", re.DOTALL)
_MORE_THAN_A_LINE = 1024


class FileWrites:
    def __init__(self, own_folder: str) -> None:
        self._own = own_folder
        self._has_heard = self._must_scan = self.has_filled_caches = False
        self._open: dict[int, tuple[int, ...]] = {}
        """The files that are open for writing, as they last were."""
        self._counters = -1
        with contextlib.suppress(OSError):
            self._counters = os.open("/proc/thread-self/io", os.O_RDONLY)
        sys.addaudithook(self._hear)

    def _counts(self, path: str) -> bool:
        return not path.startswith(self._own) and not _SCRATCH.search(path)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _HEARD or (event == "open" and not arguments[2] & _WRITING):
            return
        if isinstance(path := arguments[0], int) or os.fsdecode(path).startswith(self._own):
            return
        if not self._counts(os.fsdecode(path)):
            self.has_filled_caches = True
        else:
            self._must_scan = True
            caller = sys._getframe(1).f_code.co_name
            self._has_heard |= event != "sqlite3.connect" and caller != "_get_default_tempdir"

    def _stamps(self, descriptors: Any) -> dict[int, tuple[int, ...]]:
        found: dict[int, tuple[int, ...]] = {}
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                status = os.fstat(descriptor)
                if descriptor in self._open or (
                    stat.S_ISREG(status.st_mode)
                    and fcntl.fcntl(descriptor, fcntl.F_GETFL) & _WRITING
                    and self._counts(os.readlink(f"/proc/self/fd/{descriptor}"))
                ):
                    found[descriptor] = status.st_ino, status.st_mtime_ns, status.st_size
        return found

    def any_since_asked(self) -> bool:
        """Through Python, or through a file that stays open."""
        wrote = self._has_heard
        if self._must_scan or self._open:
            before = self._open
            if self._must_scan:
                self._open = {}
            self._open = self._stamps(
                map(int, os.listdir("/proc/self/fd")) if self._must_scan else before
            )
            wrote |= any(before.get(fd) != now for fd, now in self._open.items() if now[2])
        self._has_heard = self._must_scan = self.has_filled_caches = False
        return wrote

    def counters(self) -> tuple[int, int]:
        """Of this thread: the bytes given to `write`, and those that are bound for a disk."""
        found = self._counters >= 0 and _COUNTERS.search(os.pread(self._counters, 512, 0))
        return (int(found[1]), int(found[2])) if found else (0, 0)

    def any_native_since(self, before: tuple[int, int]) -> bool:
        """Neither counter tells alone: printing moves one, and a file's access time the other."""
        given, for_disk = (now - then for now, then in zip(self.counters(), before, strict=True))
        return given >= _MORE_THAN_A_LINE and for_disk > 0
