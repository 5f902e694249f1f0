"""The start of a payload, which is kept with the log since decisions cannot wait for a bucket."""

import contextlib
from collections.abc import Callable

import msgspec

from moorage.store import listings
from moorage_protocol.errors import Error
from moorage_protocol.limits import KIB
from moorage_protocol.model.process_spec import decode_launch
from moorage_protocol.payloads.file_bundle import BundledFile
from moorage_protocol.payloads.payload_store import SALT, first_span, head_size

_ANY = 32 * KIB
"""So much of any first part is kept, which is enough for the text of an error."""
_FIRST_READ = 64 * KIB
_CONTAINERS = frozenset([*range(0x81, 0xA0), *range(0xDC, 0xE0)])
"""How MessagePack begins a list or a record. A pickle begins with 0x80."""
_UNREADABLE = Error, ValueError, RecursionError, msgspec.MsgspecError


def _is_read_whole(part: bytes) -> bool:
    for decode in (decode_launch, msgspec.msgpack.Decoder(list[BundledFile]).decode):
        with contextlib.suppress(*_UNREADABLE):
            decode(part)
            return True
    return False


def start_of(read: Callable[[int], bytes]) -> bytes:
    """`read` gives up to so many of a payload's first bytes. Those may be anything."""
    data = read(_FIRST_READ)
    if (head := head_size(data)) > listings.LONGEST:
        return data[:SALT]
    if head + _ANY > len(data) == _FIRST_READ:
        data = read(head + _FIRST_READ)
    with contextlib.suppress(Error):
        span = first_span(data)
        if span.stop - span.start <= _ANY:
            return data[: span.stop]
        if span.stop <= listings.LONGEST and _CONTAINERS.intersection(data[span][:1]):
            data = data if span.stop <= len(data) else read(span.stop)
            if _is_read_whole(data[span]):
                return data[: span.stop]
    return data[:SALT]
