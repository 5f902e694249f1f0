"""The base of every struct that is sent or stored, and the digest that names one."""

import hashlib
from typing import Annotated

import msgspec

# Bounded well below 64 bits, so that sums of them can still be encoded.
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
Name = Annotated[str, msgspec.Meta(max_length=256)]
Pairs = tuple[tuple[str, str], ...]


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Immutable, and encoded by field name.

    Defaults are left out of the encoding. So a new field with a default changes no digest, and
    a released default must never change.
    """


def digest_of(record: Record) -> str:
    """The name of a record's content: equal records have equal digests."""
    return hashlib.sha256(msgspec.msgpack.encode(record, order="sorted")).hexdigest()[:24]
