"""A unit of work, and how an attempt at it and the work itself can end."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from moorage_protocol import limits
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.model.inference import Serving, TokenCounts
from moorage_protocol.model.usage import Usage
from moorage_protocol.record import Count, Name, Record

Id = Annotated[str, Meta(min_length=1, max_length=64)]
Digest = Annotated[str, Meta(min_length=64, max_length=64)]
Priority = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]

Hold = Literal["whole", "share", "host", "session", "reader", "engine"]
"""What an attempt occupies: a worker, some of its memory, only host resources, or its session.

A reader, which inspects a model or tokenizes a prompt, occupies nothing. An engine's turns share
one reservation.
"""
ON_DEVICE = "whole", "share", "engine"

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
    "unsaved",  # A call after which its session could not be checkpointed, and had to be.
    "parked",
    "diverged",  # In formats 1 and 2, where it ended the session.
    "differs",  # The session cannot be rebuilt as it was, and waits to be resumed.
    "unsupported",  # This and the next two refuse a model, or a turn.
    "too_long",
    "invalid",
    "over_limit",  # It used more memory, processes or space than it may.
    "uncollected",  # It succeeded, but its outputs could not be stored.
    "building",  # Handed back, while its worker builds its environment. It does not count.
    "returned",  # Handed back before it started; it does not count.
]
Phase = Literal["blocked", "held", "queued", "running", "settling", "backoff", "parked"]
WAITING = "blocked", "held", "queued"
Kind = Literal["function", "command", "session", "call", "chat", "turn", "engine"]
Recovery = Literal["auto", "replay", "checkpoint", "none"]
Resumption = Literal["replay", "checkpoint"]
SuspendReason = Literal["priority", "time_slice", "idle", "room", "waiting", "asked"]
"""With `room` an idle session gives way, and with `waiting` a job to the one that it waits for."""
Stage = Literal["building", "loading", "replaying"]
STEPS = ("succeeded", "raised")
"""A call that ends so has changed its session for good."""
Final = Literal["succeeded", "failed", "cancelled", "refused"]


KEYED = "k"
"""Started a keyed job's id in formats 1 and 2. It sorts after ids that are made from the time."""


class Traits(NamedTuple):
    """What clients, the coordinator, workers and the audit must agree on about a kind of job."""

    retries: int = 2
    can_gang: bool = False
    """It can also be preemptible."""
    takes_results: bool = True
    """Of the jobs that it waits for."""
    is_pickled: bool = False
    """So it needs the Python series of its client."""
    has_state: bool = False
    parent: Kind | None = None
    """The kind of job that it is a step of."""
    runs_in_parent: bool = False
    """It is never in the queue, and reserves nothing."""
    is_inference: bool = False
    has_ranges: bool = False
    """Many that are alike can travel and be logged together."""
    is_internal: bool = False
    """Only the coordinator submits it."""


TRAITS: dict[Kind, Traits] = {
    "function": Traits(can_gang=True, is_pickled=True, has_ranges=True),
    "command": Traits(retries=0, can_gang=True, takes_results=False),
    "session": Traits(is_pickled=True, has_state=True),
    "call": Traits(parent="session", runs_in_parent=True, has_ranges=True),
    "chat": Traits(has_state=True, is_inference=True),
    "turn": Traits(parent="chat", is_inference=True),
    "engine": Traits(is_internal=True),
}


class Ref(Record, frozen=True):
    """Names a payload: the SHA-256 of its salt and content, and their length."""

    digest: Digest
    size: Count


class SessionTerms(Record, frozen=True):
    recovery: Recovery
    checkpoint_steps: Count
    checkpoint_ms: Count
    idle_ms: Count = 0


class Gang(Record, frozen=True):
    """Whole workers that start together. The amounts that the job reserves are for each."""

    size: Annotated[int, Meta(ge=1, le=limits.GANG)]
    same_host: bool = False
    one_process: bool = False
    """The first worker runs the job with all of the devices, and the others only hold theirs."""
    one_model: bool = False


def gang_of(needs: Needs) -> Gang | None:
    if not (size := needs.gpus):
        return None
    one_process, one_model = needs.processes == 1 < size, size > 1 and not needs.mixed_models
    return Gang(size, needs.same_host or one_process, one_process, one_model)


class Member(Record, frozen=True):
    """A job's place in an array."""

    array: Id
    index: Count
    throttle: Count = 0
    """How many of the array's jobs may be queued or running at once. Zero is any number."""


def array_tag(array: str) -> str:
    """Its jobs are found by this."""
    return f"array={array}"


class Check(Record, frozen=True):
    """A job repeats this one to compare with it, and so must not touch what that has written."""

    job: Id
    started: Count
    finished: Count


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
    kind: Kind = "function"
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
    terms: SessionTerms | None = None
    """Of a session, which is a job that holds an object. Each attempt at it is a generation."""
    session: Annotated[str, Meta(max_length=64)] = ""
    """Of a call or a turn: the session or chat that it is a step of."""
    serving: Serving | None = None
    """Of a chat, or a turn outside one. The amounts that its engine reserves are in here."""
    gang: Gang | None = None
    preemptible: bool = False
    unread: Count = 0
    """How many of the first in `after` it only waits for, without taking their results."""
    parent: Annotated[str, Meta(max_length=64)] = ""
    """The job that submitted it. The coordinator fills this in."""
    detached: bool = False
    """It is not cancelled with its parent."""
    secrets: Annotated[tuple[Name, ...], Meta(max_length=limits.SECRETS)] = ()
    has_env: bool = False
    """Its input has encrypted variables."""
    any_outcome: Count = 0
    """How many of the first in `after` need only end, and not succeed."""
    retry_on: Annotated[tuple[Name, ...], Meta(max_length=limits.TAGS)] = ()
    """Exit codes, names of exceptions, and "timeout"."""
    grace_ms: Annotated[int, Meta(ge=0, le=limits.GRACE_SECONDS * 1000)] = 0
    hold: bool = False
    """It was submitted on hold."""
    start_ms: Count = 0
    """It does not start before this time."""
    member: Member | None = None
    has_outputs: bool = False
    takes_files: Annotated[tuple[Id, ...], Meta(max_length=limits.INPUTS)] = ()
    """Those in `after` whose outputs it is given."""
    environment: Name = ""
    """The digest of the packages that it runs with, if not with the worker's."""
    starts_once: bool = False
    """It is preemptible, and its user has asked for no retries."""
    health: Annotated[str, Meta(max_length=256, pattern=r"^(/[!-~]*)?$")] = ""
    """Of a service: the path that answers a GET while it is well."""
    checks: Check | None = None

    @property
    def is_gated(self) -> bool:
        return self.hold or self.start_ms > 0 or self.member is not None

    def tolerates(self, dependency: str) -> bool:
        """Whether it runs although that job has not succeeded."""
        return self.any_outcome > 0 and dependency not in self.after[self.any_outcome :]

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]


class Ending(Record, frozen=True):
    """How one attempt ended. `detail` is Moorage's own wording, never the job's."""

    status: Status
    micros: Count = 0
    payload: Ref | None = None
    """The result, or the error's text and pickle."""
    exit_code: Annotated[int, Meta(ge=-256, le=256)] = 0
    detail: Name = ""
    digest: Name = ""
    """Of a call: salted digests of its result and of the state after it, as far as it has them."""
    checkpoint: Ref | None = None
    """The session's state after this call, or when it was parked."""
    device_nanos: Count = 0
    """Of a kernel: the time between its own two events."""
    pack_bytes: Count = 0
    """The size of the further files that its checkpoint names."""
    sketch: Ref | None = None
    """Of a call: some numbers of its result and state, to tell by how much a replay differs."""
    usage: Usage | None = None
    """A function that ended before its worker had looked at it has none."""
    is_listed: bool = False
    """Its exception is among those in `retry_on`."""
    outputs: Ref | None = None
    """The files that it had declared, as one payload."""
    tokens: TokenCounts | None = None
    """Of a turn that an engine has begun, however it ended."""
    printed: Name = ""
    listing: Name = ""
    """The salted digests of two lists: its streams' SHA-256, and its files'. For its receipt."""


RETURNED = Ending("returned")
IN_USE = "it has just been used"
"""Why a suspension is declined, if that says nothing of the next."""
SHUT_DOWN = "it shut down"
"""The detail of an attempt that was lost since its worker was told to stop."""


class Outcome(Record, frozen=True):
    """The one recorded end of a job."""

    state: Final
    ending: Ending | None = None
    """That of the last attempt, if it settled the matter."""
    dependency: str = ""
    """The job whose failure this one inherits, or the session that ended before this call."""
    fleet: tuple[tuple[str, int], ...] = ()
    """For a refusal: each class of worker that there was, and its size."""
    miss: Miss | None = None
    """For a refusal that no single worker is the cause of: a quota, or the size of a gang."""
    crashes: int = 0
    """If it had retries left, and was stopped for killing this many runners."""
    awaited_by: str = ""
    """For a refusal: the job that waits for it, while what it needs is held by such jobs."""


class Resident(Record, frozen=True):
    tenant: Name
    key: Name
    size: Count


def resident_key(model: str) -> str:
    """What a worker calls a loaded model among its residents."""
    return f"model {model[-240:]}"
