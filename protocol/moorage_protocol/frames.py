"""The envelope around messages. Its header is the same in every protocol version."""

import enum
import struct
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from moorage_protocol.limits import PROTOCOL
from moorage_protocol.messages import Message

_HEADER = struct.Struct(">HBQQQQ")
_encode = msgspec.msgpack.Encoder().encode

WORKER, CLIENT = b"w:", b"c:"
"""A peer's socket identity is one of these, followed by its incarnation."""

Undecodable = (ValueError, RecursionError, struct.error, msgspec.MsgspecError)


class Kind(enum.IntEnum):
    DATA = 0
    RESET = 1  # This connection is unknown or has a gap: open another.
    REFUSED = 2  # The body is the reason, as text.


class Header(NamedTuple):
    version: int
    kind: int
    epoch: int
    connection: int
    number: int
    ack: int
    """The number of the last frame whose effects are on disk."""


def pack(
    kind: Kind, epoch: int, connection: int, number: int, ack: int, body: Sequence[Message] | str
) -> bytes:
    data = body.encode() if isinstance(body, str) else _encode(body)
    return _HEADER.pack(PROTOCOL, kind, epoch, connection, number, ack) + data


def unpack(frame: bytes) -> tuple[Header, memoryview]:
    return Header._make(_HEADER.unpack_from(frame)), memoryview(frame)[_HEADER.size :]
