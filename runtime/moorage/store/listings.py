"""The SHA-256 of each of an attempt's files or streams. The log has only such a list's digest."""

import hashlib

import msgspec

from moorage_protocol.errors import PayloadError
from moorage_protocol.limits import MIB
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.file_bundle import BundledFile
from moorage_protocol.payloads.payload_store import SALT, PayloadFiles, first_part
from moorage_protocol.record import Record

LONGEST = 32 * MIB


class Listing(Record, frozen=True):
    salt: str
    """Without it, the digest would let anyone confirm a guess at what was erased."""
    sha256: tuple[tuple[str, str], ...]
    """Each after its name."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()


def of_bundle(files: PayloadFiles, ref: Ref) -> Listing | None:
    """None if the outputs are gone or damaged."""
    try:
        start = memoryview(files.start(ref))[:LONGEST]
        found = msgspec.msgpack.decode(first_part(start), type=list[BundledFile])
    except (PayloadError, msgspec.MsgspecError, ValueError, RecursionError):
        return None
    found.sort(key=lambda file: file.path)
    pairs = ((file.path.decode(errors="backslashreplace"), file.sha256) for file in found)
    return Listing(start[:SALT].hex(), tuple(pairs))
