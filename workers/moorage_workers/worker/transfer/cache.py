"""The files in a worker's own payload folder: which stay, and whose jobs they may serve.

A digest is no secret, and a tenant can claim any. So a file serves a tenant only once that tenant's
own copy has passed the check, or its job has made it. An empty file in `tenants` records that, for
the other workers on the host.
"""

import contextlib
import hashlib
import itertools
import os
import shutil
import time
from collections import Counter, OrderedDict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from moorage_protocol import limits
from moorage_protocol.host.state_dir import Home, lock_owner
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads import file_io
from moorage_protocol.payloads.payload_store import PayloadFiles

KEEP_SECONDS = 86400.0
"""A file that is not used goes after this long, even if there is room."""
_DISK_PARTS = 4
_SPARE_PARTS, _MOST_SPARE = 20, 4 * limits.GIB
_TENANTS = "tenants"


def default_limit(folder: Path, workers_on_host: int) -> int:
    return shutil.disk_usage(folder).total // _DISK_PARTS // workers_on_host


def _mark(folder: Path, digest: str, tenant: str) -> Path:
    return folder / _TENANTS / f"{digest}.{hashlib.sha256(tenant.encode()).hexdigest()[:32]}"


def drop_orphans(home: Home, own: Path) -> None:
    """Empty the folders of the host's workers that have died. Raises OSError."""
    for folder in own.parent.glob("worker-*"):
        if folder != own:  # Asking for its own lock would release that.
            # Listed first, so that nothing of a successor that has just started is among them.
            paths = [path for path in folder.rglob("*") if not path.is_dir()]
            if lock_owner(home.worker_lock(folder.name.removeprefix("worker-"))) is None:
                for path in paths:
                    path.unlink(missing_ok=True)


@dataclass(slots=True)
class _File:
    size: int
    used: float
    tenants: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    """What placement knows it by."""


class PayloadCache:
    def __init__(self, files: PayloadFiles, limit: int) -> None:
        self._files, self.limit = files, limit
        self._stored: OrderedDict[str, _File] = OrderedDict()
        """By digest, the least recently used first."""
        self._named: OrderedDict[str, dict[str, int]] = OrderedDict()
        """By name, in the same order: digests and sizes. The outputs of a gang are several."""
        self._reusable: set[str] = set()
        """Any other goes as soon as nothing needs it."""
        self._holds = Counter[str]()
        self._size = 0
        self.arriving = 0
        """The bytes of the fetches that have begun."""
        (files.folder / _TENANTS).mkdir(mode=0o700, exist_ok=True)

    def __contains__(self, digest: object) -> bool:
        return digest in self._stored

    def serves(self, ref: Ref, tenant: str) -> bool:
        file = self._stored.get(ref.digest)
        return file is not None and tenant in file.tenants and self._files.has(ref)

    def take_from_sibling(self, ref: Ref, tenant: str) -> bool:
        """True if another worker on this host has it for this tenant, and it is now here too."""
        target = self._files.path(ref.digest)
        for folder in self._files.folder.parent.glob("*"):
            if folder != self._files.folder and PayloadFiles(folder).has(ref):
                with contextlib.suppress(OSError):
                    _mark(folder, ref.digest, tenant).stat()
                    if not self._files.has(ref):
                        os.link(folder / ref.digest, target)
                    return True
        return False

    def add(self, ref: Ref, tenant: str) -> None:
        """It is in the folder, and this tenant has shown that it has these bytes."""
        if (file := self._stored.get(ref.digest)) is None:
            file = self._stored[ref.digest] = _File(ref.size, time.monotonic())
            self._size += ref.size
        file.tenants.add(tenant)
        with contextlib.suppress(OSError):  # Then the other workers fetch it for themselves.
            _mark(self._files.folder, ref.digest, tenant).touch(0o600)

    def name(self, ref: Ref, name: str) -> None:
        if name and ref.size >= limits.LARGE_INPUT and (file := self._stored.get(ref.digest)):
            file.names.add(name)
            self._named.setdefault(name, {})[ref.digest] = ref.size
            self._named.move_to_end(name)

    def latest(self) -> dict[str, int]:
        """The sizes of the large inputs that were used last, by name."""
        names = itertools.islice(reversed(self._named), limits.CACHED_NAMES)
        return {name: sum(self._named[name].values()) for name in names}

    def hold(self, refs: Iterable[Ref]) -> None:
        """Until `release`, nothing deletes these. They need not have arrived."""
        self._holds.update([ref.digest for ref in refs])

    def keep(self, ref: Ref) -> None:
        """Later jobs may use it. Call this while it is held or wanted."""
        self._reusable.add(ref.digest)

    def is_held(self, ref: Ref) -> bool:
        return ref.digest in self._holds

    def release(self, refs: Iterable[Ref]) -> None:
        for digest in (ref.digest for ref in refs):
            self._holds[digest] -= 1
            if not self._holds[digest]:
                del self._holds[digest]
            if file := self._stored.get(digest):
                file.used = time.monotonic()
                self._stored.move_to_end(digest)

    def delete(self, digest: str, at_once: bool = False) -> None:
        """Unless `at_once`, a thread frees its blocks. Raises OSError."""
        with contextlib.suppress(FileNotFoundError):
            (os.unlink if at_once else file_io.delete)(self._files.path(digest))
        if file := self._stored.pop(digest, None):
            self._size -= file.size
            self._reusable.discard(digest)
            for name in file.names:
                del self._named[name][digest]
                if not self._named[name]:
                    del self._named[name]
            for tenant in file.tenants:
                _mark(self._files.folder, digest, tenant).unlink(missing_ok=True)

    def _excess(self, more: int) -> int:
        """Jobs write their results and scratch to the same disk, so some of that is kept free."""
        excess = self._size + self.arriving + more - self.limit
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(self._files.folder)
            spare = min(disk.total // _SPARE_PARTS, _MOST_SPARE)
            excess = max(excess, self.arriving + more + spare - disk.free)
        return excess

    def make_room(self, size: int, last: Container[str] = ()) -> None:
        """As far as that goes, since an attempt runs even if its files alone exceed the limit."""
        if self._excess(size) > 0 or len(self._stored) > limits.CACHED_FILES:
            unused = (digest for digest in self._stored if digest not in self._holds)
            order = sorted(unused, key=lambda digest: (digest in last, digest in self._reusable))
            self._evict(order, size)

    def make_spare_room(self, size: int, spared: Container[str]) -> bool:
        """False, with nothing deleted, if that much would not fit beside what is needed."""
        unused = [each for each in self._stored if each not in self._holds and each not in spared]
        if self._excess(size) > sum(self._stored[digest].size for digest in unused):
            return False
        return self._evict(unused, size)

    def _evict(self, digests: list[str], size: int) -> bool:
        for digest in digests:
            # Looked at anew each time: a file that another worker has linked frees nothing.
            if self._excess(size) <= 0 and len(self._stored) <= limits.CACHED_FILES:
                break
            with contextlib.suppress(OSError):
                self.delete(digest, at_once=True)
        return self._excess(size) <= 0

    def trim(self, wanted: Container[str]) -> None:
        """`wanted` are the files of queued jobs, which are the last to go."""
        oldest = time.monotonic() - KEEP_SECONDS
        old = itertools.takewhile(lambda each: self._stored[each].used < oldest, self._stored)
        for digest in [*old, *self._stored.keys() - self._reusable]:
            if digest not in self._holds and digest not in wanted:
                with contextlib.suppress(OSError):
                    self.delete(digest)
        gone = self._reusable - self._stored.keys() - self._holds.keys()
        self._reusable -= {digest for digest in gone if digest not in wanted}
        self.make_room(0, wanted)

    def purge(self) -> None:
        """What an attempt still reads goes when that has ended. Raises OSError."""
        self._reusable.clear()
        for digest in self._stored.keys() - self._holds.keys():
            self.delete(digest)

    def drop_unclaimed(self, before: float) -> None:
        """Old files that no report named, such as the result of a job that was cancelled."""
        for name in {*os.listdir(self._files.folder)} - self._stored.keys() - {_TENANTS}:
            with contextlib.suppress(OSError):
                path = self._files.folder / name
                if name not in self._holds and path.lstat().st_ctime <= before:
                    path.unlink()
