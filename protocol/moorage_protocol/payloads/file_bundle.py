"""A job's outputs as one payload: a list of the files, and then each one's content."""

import contextlib
import glob
import hashlib
import mmap
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from moorage_protocol import limits
from moorage_protocol.errors import PayloadError
from moorage_protocol.payloads.payload_store import Part, first_part, part_sizes
from moorage_protocol.record import Record

T = TypeVar("T")
OURS = b".moorage-"
"""How the names begin of what Moorage keeps in a job's directory meanwhile."""
_MAPPED_FROM = limits.INLINE_PAYLOAD


class BundledFile(Record, frozen=True):
    path: bytes
    sha256: str
    changed_ns: int
    executable: bool = False


def is_inside(path: bytes) -> bool:
    return bool(path) and not os.path.isabs(path) and b".." not in path.split(b"/")


def _raise(error: OSError) -> None:
    raise error


def matching(pattern: bytes) -> Iterator[bytes]:
    """The files that it names, or that are in a folder that it names."""
    found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    for path in map(os.path.normpath, found):
        if os.path.isdir(path):
            for folder, _, names in os.walk(path, onerror=_raise):
                inner = (
                    os.path.normpath(os.path.join(folder, name))
                    for name in names
                    if not name.startswith(OURS)
                )
                yield from filter(os.path.isfile, inner)
        elif os.path.isfile(path):
            yield path


def pack(paths: Sequence[bytes]) -> list[Part]:
    """Large files are mapped, not read. Raises OSError."""
    if len(paths) > limits.OUTPUT_FILES:
        raise PayloadError(
            f"its outputs are {len(paths):,} files, and the limit is {limits.OUTPUT_FILES:,}. "
            "Have the job put them into an archive."
        )
    listing, contents = [], list[Part]()
    for path in paths:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size < _MAPPED_FROM:
                contents.append(file.read())
            else:
                contents.append(memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))
            digest, mode = hashlib.sha256(contents[-1]).hexdigest(), status.st_mode
            listing.append(BundledFile(path, digest, status.st_mtime_ns, bool(mode & stat.S_IXUSR)))
    return [msgspec.msgpack.encode(listing), *contents]


def _paired(listing: Part, values: Sequence[T]) -> list[tuple[BundledFile, T]]:
    try:
        files = [*zip(msgspec.msgpack.decode(listing, type=list[BundledFile]), values, strict=True)]
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise PayloadError("the job's outputs are damaged") from None
    for file, _ in files:
        if not is_inside(file.path) or b"\0" in file.path:
            raise PayloadError(f"the job's outputs name a file outside them: {file.path!r}")
    return files


def files_in(parts: Sequence[memoryview]) -> list[tuple[BundledFile, memoryview]]:
    return _paired(parts[0], parts[1:])


def _newest(files: Iterable[tuple[BundledFile, T]]) -> list[tuple[BundledFile, T]]:
    latest = {each[0].path: each for each in sorted(files, key=lambda f: f[0].changed_ns)}
    return [latest[path] for path in sorted(latest)]


def newest(bundles: Iterable[Sequence[memoryview]]) -> list[tuple[BundledFile, memoryview]]:
    """Of each path. Several ranks may have stored a file, some only as they were given it."""
    return _newest(each for bundle in bundles for each in files_in(bundle))


def newest_sizes(starts: Iterable[bytes | mmap.mmap]) -> list[tuple[BundledFile, int]]:
    """As `newest`, from only the start of each bundle."""
    return _newest(each for s in starts for each in _paired(first_part(s), part_sizes(s)[1:]))


def is_same(file: BundledFile, path: bytes) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as present:
        return hashlib.file_digest(present, "sha256").hexdigest() == file.sha256
    return False


def write(file: BundledFile, content: memoryview, path: bytes) -> None:
    """It appears whole or not at all."""
    folder = os.path.dirname(path) or b"."
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, OURS + os.urandom(8).hex().encode())
    mode = 0o777 if file.executable else 0o666
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as target:
            target.write(content)
        with contextlib.suppress(OverflowError):
            os.utime(draft, ns=(file.changed_ns, file.changed_ns))
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
