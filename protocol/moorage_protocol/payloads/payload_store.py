"""Payloads: salted byte strings in parts, named by their digest.

The bytes are a 16-byte salt, the number of parts, their lengths, and the parts. A long part starts
at a multiple of 64, so that arrays can be mapped straight from a file.
"""

import contextlib
import errno
import functools
import hashlib
import mmap
import os
import stat
import struct
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from moorage_protocol import limits, random_bytes
from moorage_protocol.errors import PayloadError, PayloadGone
from moorage_protocol.model.size_checks import excess
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads import file_io

Part = bytes | memoryview
SALT = random_bytes.SIZE
_ALIGNED_FROM = 1024
_NO_PARTS = struct.Struct(f"<{SALT}sQ")
_ERROR_HALF = 15_000
_SPARE = 4 * limits.MIB


@functools.lru_cache(maxsize=16)
def _head(count: int) -> struct.Struct:
    return struct.Struct(f"<{SALT}sQ{count}Q")


def pieces_of(parts: Sequence[Part], salt: bytes | None) -> tuple[list[Part], int]:
    sizes = [*map(len, parts)]
    head = _head(len(sizes)).pack(salt or random_bytes.random_bytes(), len(sizes), *sizes)
    if (size := len(head) + sum(sizes)) < _ALIGNED_FROM:
        return [head, *parts], size
    pieces: list[Part] = [head]
    size = len(head)
    for part in parts:
        if len(part) >= _ALIGNED_FROM:
            pieces.append(bytes(-size % 64))
            size += -size % 64
        pieces.append(part)
        size += len(part)
    if size > limits.PAYLOAD:
        problem = excess("the payload", size, limits.PAYLOAD)
        raise PayloadError(f"{problem}. Keep data this large in files, and pass their paths.")
    return pieces, size


class SharedParts:
    """The first parts of many small payloads, each of which has so many more of its own."""

    def __init__(self, parts: Sequence[Part], more: int) -> None:
        head, *pieces = pieces_of([*parts, *[b""] * more], bytes(SALT))[0]
        self._parts, self._sizes = parts, [*map(len, parts)]
        self.data, self.offset = b"".join(pieces), len(head)
        self._room = limits.INLINE_PAYLOAD - len(self.data) - self.offset
        self._pack = _head(len(parts) + more).pack

    def rest(self, own: Sequence[Part]) -> bytes | None:
        """A payload without `data`, which belongs at `offset`. None if it is not small."""
        if len(own) == 1 and (size := len(own[0])) < min(_ALIGNED_FROM, self._room):
            sizes = self._sizes
            return self._pack(random_bytes.random_bytes(), len(sizes) + 1, *sizes, size) + own[0]
        if sum(map(len, own)) > self._room:
            return None
        whole = b"".join(pieces_of([*self._parts, *own], None)[0])
        rest = whole[: self.offset] + whole[self.offset + len(self.data) :]
        return rest if len(whole) <= limits.INLINE_PAYLOAD else None


def ref_of_pieces(pieces: Sequence[Part], size: int) -> Ref:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return Ref(digest.hexdigest(), size)


def part_sizes(data: bytes | bytearray | memoryview | mmap.mmap) -> tuple[int, ...]:
    try:
        if count := _NO_PARTS.unpack_from(data)[1]:
            return _head(count).unpack_from(data)[2:]
    except struct.error:
        pass
    raise PayloadError("a payload is damaged: it has no parts")


def split(data: bytes | bytearray | mmap.mmap) -> list[memoryview]:
    sizes, view = part_sizes(data), memoryview(data)
    at = SALT + 8 + 8 * len(sizes)
    parts = []
    for size in sizes:
        if size >= _ALIGNED_FROM:
            at += -at % 64
        parts.append(view[at : (at := at + size)])
    return parts


def first_span(data: bytes | memoryview | mmap.mmap) -> slice:
    sizes = part_sizes(data)
    at = SALT + 8 + 8 * len(sizes)
    if sizes[0] >= _ALIGNED_FROM:
        at += -at % 64
    return slice(at, at + sizes[0])


def first_part(data: bytes | memoryview | mmap.mmap) -> bytes:
    return bytes(data[first_span(data)])


def head_size(data: bytes) -> int:
    """How long the salt and the lengths are, by the first of these bytes."""
    return SALT + 8 + 8 * int.from_bytes(data[SALT : SALT + 8], "little")


def blank(size: int) -> mmap.mmap:
    """Memory to read a payload into. Faulting in small pages would take longer than the copy."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def error_text(text: str) -> bytes:
    """The first part of an error's payload, which is shown without unpickling anything."""
    data = text.encode(errors="backslashreplace")
    if len(data) > 2 * _ERROR_HALF:
        return data[:_ERROR_HALF] + b"\n[...]\n" + data[-_ERROR_HALF:]
    return data


LASTING = stat.S_IXUSR
"""The bit of its mode that marks a file which any number of later jobs may name."""


def is_file(ref: Ref) -> bool:
    return ref.size > limits.INLINE_PAYLOAD


class PayloadFiles:
    """The folder of large payloads. Every process on its host reads and writes it directly."""

    is_in_bucket = False

    def __init__(self, folder: Path, patient: bool = False) -> None:
        """If `patient`, a full disk makes a write wait for room."""
        self.folder, self.patient = folder, patient

    def path(self, digest: str) -> Path:
        if not digest.isalnum():
            raise PayloadError(f"{digest!r} is not a digest")
        return self.folder / digest

    def new_salt(self) -> bytes:
        return random_bytes.random_bytes()

    def store(self, parts: Sequence[Part], salt: bytes | None = None) -> tuple[Ref, bytes | None]:
        """A small payload comes back as bytes, to be sent. A large one is on disk on return."""
        pieces, size = pieces_of(parts, salt)
        if size <= limits.INLINE_PAYLOAD:
            data = b"".join(pieces)
            return Ref(hashlib.sha256(data).hexdigest(), size), data
        return self._write(pieces, size), None

    @staticmethod
    def inline(parts: Sequence[Part]) -> tuple[Ref, bytes]:
        """As bytes, whatever the size."""
        data = b"".join(pieces_of(parts, None)[0])
        return Ref(hashlib.sha256(data).hexdigest(), len(data)), data

    @staticmethod
    def ref_of(parts: Sequence[Part], salt: bytes) -> Ref:
        """What storing them would give."""
        return ref_of_pieces(*pieces_of(parts, salt))

    def store_file(self, parts: Sequence[Part], salt: bytes | None = None) -> Ref:
        """Store as a file whatever the size, for a payload that many jobs share."""
        return self._write(*pieces_of(parts, salt))

    def store_whole(self, payload: bytes) -> Ref:
        return self._write([payload], len(payload))

    def _write(self, pieces: Sequence[Part], size: int) -> Ref:
        while True:
            try:
                return self._write_once(pieces, size)
            except OSError as error:
                if not (self.patient and error.errno == errno.ENOSPC and self._await_room(size)):
                    problem = f"cannot store {size} bytes in {self.folder}: {error}"
                    raise PayloadError(problem) from None

    def _disk(self) -> os.statvfs_result:
        return os.statvfs(self.folder)

    def _await_room(self, size: int) -> bool:
        """False if the disk could never have it. A log on that disk is left some room too."""
        wanted = size + _SPARE
        with contextlib.suppress(OSError):
            while self.patient and (disk := self._disk()).f_blocks * disk.f_frsize > wanted:
                time.sleep(0.5)
                if disk.f_bavail * disk.f_frsize >= wanted:
                    return True
        return False

    def _write_once(self, pieces: Sequence[Part], size: int) -> Ref:
        draft, file = self.create_draft()
        try:
            with file:
                name = file_io.write(file, pieces, size)
            self.name_draft(draft, ref := Ref(name, size))
        except BaseException:
            self.drop_draft(draft)
            raise
        return ref

    def create_draft(self) -> tuple[str, BinaryIO]:
        name = f"draft-{os.urandom(8).hex()}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return name, open(os.open(self.folder / name, flags, 0o400), "wb")

    def name_draft(self, draft: str, ref: Ref) -> None:
        """It is on disk, and has this digest."""
        (self.folder / draft).rename(self.path(ref.digest))
        sync_folder(self.folder)

    def drop_draft(self, draft: str) -> None:
        (self.folder / draft).unlink(missing_ok=True)

    def draft(self, parts: Sequence[Part]) -> str:
        """Write a large payload, and leave the slow rest to `publish`. Empty if it does not."""
        pieces, size = pieces_of(parts, None)
        try:
            return self._write_draft(pieces) if size > limits.INLINE_PAYLOAD else ""
        except OSError:  # Storing it will wait for room, or say what is wrong.
            return ""

    def _write_draft(self, pieces: Sequence[Part]) -> str:
        draft, file = self.create_draft()
        try:
            with file:
                file.writelines(pieces)
        except BaseException:
            self.drop_draft(draft)
            raise
        return draft

    def publish(self, draft: str) -> Ref:
        """On return, the draft is a payload on disk. Raises OSError."""
        with (self.folder / draft).open("rb") as file:
            ref = Ref(file_io.hash_and_sync(file), os.fstat(file.fileno()).st_size)
        self.name_draft(draft, ref)
        return ref

    def map_checked(self, ref: Ref, room: Path) -> mmap.mmap:
        """For one that may be larger than memory. A copy of it can be put in the folder `room`."""
        self.check(ref, mapped := self.map(ref))
        return mapped

    def size_of(self, digest: str) -> int | None:
        """None if it is gone."""
        try:
            return self.path(digest).stat().st_size
        except (OSError, PayloadError):
            return None

    def has(self, ref: Ref) -> bool:
        return self.size_of(ref.digest) == ref.size

    def is_there(self, digest: str) -> bool:
        """For an audit, which takes no list's word for it."""
        return self.path(digest).exists()

    def delete(self, digest: str) -> None:
        self.path(digest).unlink(missing_ok=True)

    def release(self, digest: str, finished: float) -> bool:
        """Delete it, unless it has been touched since then. Tells whether it went."""
        try:
            status = (path := self.path(digest)).stat()
            if status.st_mode & LASTING and status.st_mtime > finished + 0.001:
                return False
            file_io.delete(path)
        except OSError:
            return False
        return True

    def is_deleting(self, since: float) -> str:
        """Why the bytes of a payload that was deleted by then still exist, if any do."""
        return ""

    def touch(self, ref: Ref) -> bool:
        """Have a file stay for the retention, even if no job holds it. False if it is gone."""
        try:
            os.utime(path := self.path(ref.digest))
            if not (mode := path.stat().st_mode) & LASTING:
                path.chmod(mode | LASTING)
        except FileNotFoundError:
            return False
        return True

    def receipt(self, digest: str, sender: str) -> Path:
        """An empty file beside a payload, which shows who sent it, as in "tenant lab"."""
        return self.path(digest).with_suffix(f".{tag_of(sender)}")

    def note_sender(self, digest: str, sender: str) -> None:
        self.receipt(digest, sender).touch(0o600)

    def was_sent_by(self, digest: str, sender: str) -> bool:
        return os.path.exists(self.receipt(digest, sender))

    def sent_by(self, sender: str) -> list[str]:
        return [path.stem for path in self.folder.glob(f"*.{tag_of(sender)}")]

    def senders(self) -> Iterator[tuple[str, str]]:
        """Each digest with the tag of each of its senders, and maybe with an empty one."""
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            yield from (entry.name.partition(".")[::2] for entry in entries)

    def forget_sender(self, digest: str, sender: str) -> None:
        self.receipt(digest, sender).unlink(missing_ok=True)

    def note_senders(self, ref: Ref, tenant: str, user: str) -> None:
        """So that an erasure finds an object which no job has used."""
        with contextlib.suppress(OSError):
            for sender in (f"tenant {tenant}", f"user {user}"):
                self.note_sender(ref.digest, sender)

    def forget(self) -> None:
        """Files that were there a moment ago may have been deleted."""

    def open_file(self, ref: Ref) -> BinaryIO:
        return self.path(ref.digest).open("rb")

    def pieces(self, digest: str) -> Iterator[bytes]:
        """Its bytes, unchecked, a MiB at a time. There are none if it is gone."""
        with contextlib.suppress(FileNotFoundError), self.path(digest).open("rb") as file:
            yield from iter(functools.partial(file.read, limits.MIB), b"")

    def start(self, ref: Ref) -> bytes | mmap.mmap:
        """Unchecked: its salt; and its first part if that is a launch, an error or a list."""
        return self.map(ref)

    def _place_of(self, digest: str) -> str:
        return str(self.path(digest))

    @contextlib.contextmanager
    def _open(self, ref: Ref) -> Iterator[int]:
        path = self._place_of(ref.digest)
        try:
            with self.open_file(ref) as file:
                if os.fstat(file.fileno()).st_size != ref.size:
                    raise PayloadError(f"the payload {path} is damaged: its size has changed")
                yield file.fileno()
        except OSError as error:
            kind = PayloadGone if isinstance(error, FileNotFoundError) else PayloadError
            raise kind(f"cannot read the payload {path}: {error.strerror}") from None

    def map(self, ref: Ref) -> mmap.mmap:
        """The file's bytes, unchecked. Writes go to private pages, never to the file."""
        with self._open(ref) as descriptor:
            try:
                return file_io.map_privately(descriptor, ref.size)
            except OSError as error:
                raise PayloadError(f"cannot map the payload {ref.digest}: {error}") from None

    def read(self, ref: Ref) -> mmap.mmap:
        """A checked copy of the file's bytes that holds no descriptor and outlives the file."""
        copy = blank(ref.size)
        with self._open(ref) as descriptor:
            if file_io.read(descriptor, memoryview(copy)) != ref.digest:
                raise _changed(ref)
        return copy

    def check(self, ref: Ref, data: bytes | mmap.mmap) -> None:
        if hashlib.sha256(data).hexdigest() != ref.digest:
            raise _changed(ref)

    def load(self, ref: Ref, data: bytes | None) -> list[memoryview]:
        """A payload's parts, checked and writable, from `data` or else from its file."""
        if data is None:
            return split(self.read(ref))
        self.check(ref, data)
        return split(bytearray(data))


def tag_of(sender: str) -> str:
    return hashlib.sha256(sender.encode()).hexdigest()[:32]


def _changed(ref: Ref) -> PayloadError:
    return PayloadError(f"the payload {ref.digest} is damaged: its digest has changed")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, data: bytes, publish: Callable[[str, Path], None]) -> None:
    """The file has mode 0600, and after a crash it is whole or absent."""
    descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        publish(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    sync_folder(path.parent)
