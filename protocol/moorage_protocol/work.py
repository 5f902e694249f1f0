"""A unit of work, and how an attempt at it and the work itself can end."""

from typing import Annotated, Literal

from msgspec import Meta

from moorage_protocol import limits
from moorage_protocol.record import Count, Name, Record

Id = Annotated[str, Meta(min_length=1, max_length=64)]
Digest = Annotated[str, Meta(min_length=64, max_length=64)]
Priority = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]

Hold = Literal["whole", "share", "host"]
"""What an attempt occupies: a worker, some of a worker's memory, or only its host's resources."""

Status = Literal[
    "succeeded",
    "raised",
    "exited",
    "unstartable",
    "timed_out",
    "device_fault",
    "stopped",
    "crashed",  # Its runner died.
    "lost",  # Its worker did, or shut down.
    "returned",  # Handed back before it started; it does not count.
]
Phase = Literal["blocked", "queued", "running", "settling", "backoff"]
Final = Literal["succeeded", "failed", "cancelled", "refused"]


KEYED = "k"
"""Starts the id of a job with a key, and sorts after every id that is made from the time."""


class Ref(Record, frozen=True):
    """Names a payload: the SHA-256 of its salt and content, and their length."""

    digest: Digest
    size: Count


class SessionStep(Record, frozen=True):
    session: Id
    number: Count


class Work(Record, frozen=True):
    """A job as it was submitted. All that may be private is in the payload `input`."""

    id: Id
    tenant: Name
    submitter: Name
    name: Name
    code: Name
    """A digest of the function's bytecode, or of the command's program."""
    input: Ref
    needs: Name
    """The digest of its static needs. The amounts that it reserves follow."""
    memory: Count = 0
    cpus: Count = 0
    host_memory: Count = 0
    kind: Literal["function", "command"] = "function"
    retries: Count = 0
    timeout_ms: Count = 0
    priority: Priority = 0
    wait: bool = False
    tags: Annotated[tuple[Name, ...], Meta(max_length=limits.TAGS)] = ()
    after: Annotated[tuple[Id, ...], Meta(max_length=limits.INPUTS)] = ()
    uses: Annotated[tuple[Ref, ...], Meta(max_length=limits.INPUTS)] = ()
    """Stored objects that it reads. They are kept while it needs them."""
    snapshot: Ref | None = None
    resident: Name = ""
    service: bool = False
    step: SessionStep | None = None


class Ending(Record, frozen=True):
    """How one attempt ended. `detail` is Moorage's own wording, never the job's."""

    status: Status
    micros: Count = 0
    payload: Ref | None = None
    """The result, or the error's text and pickle."""
    exit_code: Annotated[int, Meta(ge=-256, le=256)] = 0
    detail: Name = ""


class Outcome(Record, frozen=True):
    """The one recorded end of a job."""

    state: Final
    ending: Ending | None = None
    """That of the last attempt, if it settled the matter."""
    dependency: str = ""
    """The job whose failure this one inherits."""
    fleet: tuple[tuple[str, int], ...] = ()
    """For a refusal: each class of worker that there was, and its size."""


class Resident(Record, frozen=True):
    tenant: Name
    key: Name
    size: Count
