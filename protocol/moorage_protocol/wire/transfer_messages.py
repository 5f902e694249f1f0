"""How a large payload crosses hosts, on a connection of its own.

It travels in pieces, or faster in a stream (`transport.stream_socket`) where the coordinator's
transfer port can be reached. Where the cluster has a bucket, the coordinator only signs URLs.
Each request has one reply, and repeating it does no harm.
"""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_protocol import limits
from moorage_protocol.model.work import Id, Ref
from moorage_protocol.record import Count, Name, Record

IDENTITY = b"f:"
PIECE = 256 * limits.KIB
WINDOW = 16
"""How many requests may be unanswered."""
RECORD = limits.MIB
"""How much of a payload a stream seals at a time."""
TICKET_ID, TICKET_SECRET = 16, 32
PART = 16 * limits.MIB
"""How much of a payload one request to a bucket carries."""
_Text = Annotated[str, Meta(max_length=2048)]


def part_count(size: int) -> int:
    return -(-size // PART)


def part_size(size: int, part: int) -> int:
    return min(PART, size - part * PART)


class Touch(Record, frozen=True, tag=True):
    """Asks whether a file is there, and keeps it until a job holds it."""

    ref: Ref
    tenant: Name = ""
    user: Name = ""
    """Whose it is. Only the state directory's owner says so, since a key tells for others."""


class Put(Record, frozen=True, tag=True):
    """A piece that is out of turn, or empty, only asks how much has arrived."""

    ref: Ref
    upload: Id
    offset: Count = 0
    data: Annotated[bytes, Meta(max_length=PIECE)] = b""
    wants_ticket: bool = False


class Get(Record, frozen=True, tag=True):
    ref: Ref
    offset: Count
    job: Name = ""
    """For a worker: the job that reads it."""
    wants_ticket: bool = False


class Ticket(Record, frozen=True):
    """For one stream, which carries the payload from the reply's offset on."""

    port: Annotated[int, Meta(ge=1, le=65535)]
    id: Annotated[bytes, Meta(min_length=TICKET_ID, max_length=TICKET_ID)]
    secret: Annotated[bytes, Meta(min_length=TICKET_SECRET, max_length=TICKET_SECRET)]


class BucketUpload(Record, frozen=True):
    """The sender keeps this, so that another coordinator can carry on with the upload."""

    token: Id
    id: _Text
    """The bucket's own."""


class SignPart(Record, frozen=True, tag=True):
    ref: Ref
    upload: BucketUpload
    part: Count


class Finish(Record, frozen=True, tag=True):
    ref: Ref
    upload: BucketUpload
    tags: Annotated[tuple[Name, ...], Meta(max_length=part_count(limits.PAYLOAD))]
    """The ETag of each part."""


Request = Touch | Put | Get | SignPart | Finish


class Reply(Record, frozen=True):
    status: Literal["ok", "done", "missing", "busy", "full", "refused"]
    offset: Count = 0
    """Of the piece that was fetched, or of the next one that is expected."""
    data: bytes = b""
    problem: str = ""
    upload: BucketUpload | None = None
    """To a `Put`: send it to the bucket instead."""
    url: str = ""
    """To a `Get` or a `SignPart`."""
    ticket: Ticket | None = None
