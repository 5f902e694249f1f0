"""The log's vocabulary.

A fact is something that reached the coordinator. A decision is what it concluded; it follows the
fact that caused it, and can be derived again from the events before it. Times are milliseconds
since 1970, and a *ticket* is the sequence number of the `Placed` event that began an attempt.
"""

import re
from typing import ClassVar, Literal

from moorage_protocol.capabilities.kernel_checks import ValidationStamp
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.model.inference import Blocks, Model, Prompt, Route
from moorage_protocol.model.keys import Key
from moorage_protocol.model.pools import Pool
from moorage_protocol.model.tenants import Allowance
from moorage_protocol.model.work import (
    Ending,
    Final,
    Hold,
    Id,
    Outcome,
    Ref,
    Resident,
    Resumption,
    Stage,
    SuspendReason,
    Work,
)
from moorage_protocol.record import Count, Name, Record

FORMAT = 3
SIMULATIONS_START_MS = 946_684_800_000
"""2000-01-01. Every simulation starts then, so that the same input gives the same events."""


def tag_of(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


class Fact(Record, frozen=True, tag=tag_of):
    count: ClassVar[int] = 1
    """Of events, as opposed to a range's."""


class Decision(Record, frozen=True, tag=tag_of):
    count: ClassVar[int] = 1
    cause: int


class Offer(Record, frozen=True):
    """Who a worker is. Its name outlasts it; its incarnation names this one process."""

    name: Name
    incarnation: Id
    host: Name
    pid: Count
    report: Name
    available: Count
    gpu: Name = ""
    """The device's UUID."""
    gpu_memory: Count = 0
    """The whole device's memory, if the worker is limited to a part of it."""
    key: Name = ""
    """The name of the key that it came with, over TCP. The coordinator fills this in."""
    node: Name = ""
    """The pool's node that it says it is part of."""


Routing = Literal["cost", "round_robin", "least_loaded", "longest_prefix"]
"""How turns are routed. All but the first are there for a simulation to compare it with."""


Way = Literal["input", "terminal", "exec", "debugger", "port"]


class CoordinatorStarted(Fact, frozen=True):
    epoch: int
    policy: int
    release: str
    lease_ms: int
    retention_ms: int
    reserve_after_ms: int = 0
    routing: Routing = "cost"
    key: str = ""
    """The public key that signs this epoch's checkpoints: Ed25519, in hex."""
    expiry_from: int = 0
    """Nothing expires before this time."""


class ClockStepped(Fact, frozen=True):
    """The log's time has just leapt forward by this much, which did not really pass."""

    ms: int


class AllowanceSet(Fact, frozen=True):
    tenant: str
    allowance: Allowance | None
    by: str
    """A user, or "" for the coordinator's settings."""


class PoolsSet(Fact, frozen=True):
    pools: tuple[Pool, ...]


class PoolsReviewed(Fact, frozen=True):
    """It is time to order nodes, or to give some back."""


class NodeFailed(Fact, frozen=True):
    """Its provider could not start it, no longer has it, or cannot stop it."""

    node: str
    problem: str


class NodeEnded(Fact, frozen=True):
    """Its provider has taken it back."""

    node: str


class KeyAdded(Fact, frozen=True):
    key: Key
    by: str


class KeyRevoked(Fact, frozen=True):
    key: Key
    by: str


class SecretSet(Fact, frozen=True):
    """Its value is stored beside the log, encrypted."""

    tenant: str
    name: str
    by: str


class SecretDeleted(Fact, frozen=True):
    tenant: str
    name: str
    by: str


class CredentialIssued(Fact, frozen=True):
    """For as long as this attempt runs, the key stands for its job's tenant and user."""

    job: str
    ticket: int
    public: str


class DeadlockFound(Fact, frozen=True):
    """The job cannot start or resume before `awaited_by`, which waits for it, or its like ends."""

    job: str
    awaited_by: str


class BackupRestored(Fact, frozen=True):
    """Any key may have been revoked since that backup, so none counts until they are confirmed."""


class KeysConfirmed(Fact, frozen=True):
    by: str


class NeedsDefined(Fact, frozen=True):
    digest: str
    needs: Needs


class ReportDefined(Fact, frozen=True):
    digest: str
    report: Report


class DefinitionsDropped(Fact, frozen=True):
    """Nothing unfinished uses these needs, reports and models. A new use defines them again."""

    digests: tuple[str, ...]


class WorkerOffered(Fact, frozen=True):
    offer: Offer


class OfferUnreadable(Fact, frozen=True):
    incarnation: str
    problem: str


class WorkerLeaving(Fact, frozen=True):
    worker: str


class WorkerGone(Fact, frozen=True):
    worker: str
    why: Literal["silent", "died", "left", "revoked"]


class WorkerOverdue(Fact, frozen=True):
    """A worker has been away for a whole lease. From policy 3 on, work still waits for its kind."""

    worker: str


class WorkersRetired(Fact, frozen=True):
    """These absent workers will not come back."""

    workers: tuple[str, ...]
    by: str
    """A user. Without one, the work that was accepted for them goes on waiting."""


class MemoryChanged(Fact, frozen=True):
    worker: str
    available: int
    residents: tuple[Resident, ...] = ()


class CacheChanged(Fact, frozen=True):
    """A worker has a payload folder of its own, and the large inputs in it have changed so."""

    worker: str
    added: tuple[tuple[str, int], ...] = ()
    """Their `input_names`, and their sizes."""
    removed: tuple[str, ...] = ()


class ProbeFailed(Fact, frozen=True):
    """A worker has found its device broken, by probing it again or from NVML."""

    worker: str
    problem: str


class JobSubmitted(Fact, frozen=True):
    work: Work
    settled: tuple[tuple[str, Final], ...] = ()
    """Those of its dependencies that had finished, as looked up in the index."""
    workers_starting: bool = False
    """A worker may be about to join, whose report is not known yet."""
    takes_large: bool = False
    """It takes a large result or large outputs of one of those in `settled`."""


class JobsReviewed(Fact, frozen=True):
    """No more workers are starting, so it is time to refuse those of these that none could run."""

    jobs: tuple[str, ...]


class DependentsDue(Fact, frozen=True):
    """It is the turn of the next of those that still wait for this finished job."""

    job: str


class CancelRequested(Fact, frozen=True):
    job: str
    by: str


class JobUpdated(Fact, frozen=True):
    job: str
    by: str
    work: Work
    """All of it. Only the fields in `CHANGEABLE` may differ."""


CHANGEABLE = (
    *("priority", "timeout_ms", "retries", "start_ms", "member", "starts_once"),
    *("needs", "memory", "cpus", "host_memory", "gang"),
)


class HoldChanged(Fact, frozen=True):
    job: str
    by: str
    held: bool


class StartTimeCame(Fact, frozen=True):
    job: str


class JobEntered(Fact, frozen=True):
    """Somebody has opened a terminal, a program, a debugger or a port in a running attempt."""

    job: str
    ticket: int
    by: str
    how: Way
    port: int = 0


class SuspendRequested(Fact, frozen=True):
    """With `undo`, it is to be resumed, whoever has suspended it."""

    job: str
    ticket: int
    by: str
    undo: bool = False


class SuspendDeclined(Fact, frozen=True):
    """The attempt runs on unharmed. Without a `problem`, it needs more than was reserved."""

    job: str
    ticket: int
    size: int
    problem: str = ""


class AttemptSuspended(Fact, frozen=True):
    """Its processes stand still, and take `size` more of the host's memory than it declared."""

    job: str
    ticket: int
    size: int


class SuspendedJobUsed(Fact, frozen=True):
    """Somebody has typed into a job that was suspended as idle, or has connected to it."""

    job: str
    ticket: int


class AttemptResumed(Fact, frozen=True):
    job: str
    ticket: int


class SuspensionsReviewed(Fact, frozen=True):
    """Time has passed, and that lets a job be suspended or resumed."""

    idle: tuple[str, ...] = ()
    """The jobs that nobody has used for as long as their tenants' terms say."""


class AttemptEnded(Fact, frozen=True):
    job: str
    ticket: int
    worker: str
    ending: Ending


class OutputRecorded(Fact, frozen=True):
    """An attempt that has ended printed `size` bytes. The digest covers all that is kept."""

    job: str
    ticket: int
    digest: str
    size: int


class ServiceStarted(Fact, frozen=True):
    """A service has this port; or the first rank of a gang has, so that the others can start."""

    job: str
    ticket: int
    port: int


class BackoffElapsed(Fact, frozen=True):
    job: str


class SessionOpened(Fact, frozen=True):
    """Its object is built, or rebuilt, and takes calls."""

    job: str
    ticket: int
    micros: int
    checkpoint: Ref | None = None
    pack_bytes: int = 0
    drift: float = 0.0
    """The largest relative difference of its replay, which rounding accounts for."""


class SessionProgressed(Fact, frozen=True):
    """It is taking a while to open."""

    job: str
    ticket: int
    stage: Stage
    step: int


class SessionSaved(Fact, frozen=True):
    """A checkpoint of an earlier step has been written."""

    job: str
    ticket: int
    step: int
    checkpoint: Ref
    pack_bytes: int = 0


class ResumeRequested(Fact, frozen=True):
    job: str
    by: str
    choice: Resumption


class SessionPinned(Fact, frozen=True):
    """It was to be parked, but would not come back as it is."""

    job: str
    ticket: int


class SessionRested(Fact, frozen=True):
    """It has been idle for as long as it took to open, while other work waits."""

    job: str


class SessionExpired(Fact, frozen=True):
    job: str


class ParkRequested(Fact, frozen=True):
    job: str
    by: str


class CloseRequested(Fact, frozen=True):
    job: str
    by: str


class DrainRequested(Fact, frozen=True):
    worker: str
    by: str
    undo: bool = False


class ModelDefined(Fact, frozen=True):
    digest: str
    model: Model


class InputRead(Fact, frozen=True):
    """Ends a reader's attempt: a chat's model is pinned, or a turn's prompt is tokenized.

    The ending's checkpoint is the chat's transcript, and its payload the turn's tokens.
    """

    job: str
    ticket: int
    ending: Ending
    model: str
    prompt: Prompt | None = None
    is_shared: bool = False
    """Other tenants' turns may use its engine."""
    is_guest: bool = False
    """It came with a key, so its engine has another sandbox than those of the cluster's owner."""


class EngineReported(Fact, frozen=True):
    """A worker has this engine loaded, and the blocks that it can reuse have changed so."""

    worker: str
    engine: str
    added: Blocks = ()
    removed: Blocks = ()


class EngineEnded(Fact, frozen=True):
    worker: str
    engine: str


class DryRunRequested(Fact, frozen=True):
    """For a kernel's launch."""

    needs: str
    by: str


class PayloadsExpired(Fact, frozen=True):
    through: int
    """Payloads and output were deleted for jobs that finished up to this sequence number,"""
    kept: tuple[int, ...] = ()
    """except the results and output of these finishes, which nobody has fetched."""
    late: tuple[int, ...] = ()
    """These were kept so before, and are deleted now."""


class ErasureRequested(Fact, frozen=True):
    """Covers these jobs and their steps, or else every finished job of the tenant or the user."""

    id: str
    by: str
    jobs: tuple[str, ...] = ()
    tenant: str = ""
    user: str = ""


class ErasedFrom(Record, frozen=True):
    """A tenant that an erasure has touched, and which of its caches that spoils."""

    tenant: str
    prompts: bool = False
    whole: bool = False


class PayloadsErased(Fact, frozen=True):
    """The bytes are gone that the request with this sequence number covers."""

    request: int
    jobs: int
    tenants: tuple[ErasedFrom, ...] = ()


class WorkerPurged(Fact, frozen=True):
    """It has dropped its copies, for the erasures that were requested up to the event `through`."""

    worker: str
    through: int


class Verdict(Decision, frozen=True):
    needs: str
    report: str
    misses: tuple[Miss, ...] = ()
    stamp: ValidationStamp | None = None
    """For a kernel whose program is valid there, whatever its launch."""
    stamped_before: bool = False


class NeedsDerived(Decision, frozen=True):
    digest: str
    needs: Needs


class Negotiated(Decision, frozen=True):
    """A chat's or a turn's needs now include those of its mechanisms, its chat or its model."""

    job: str
    needs: str
    passed_over: tuple[tuple[str, str], ...] = ()
    """If an outside engine is chosen: those that would have been preferred, and why each is not."""


class WorkerAdmitted(Decision, frozen=True):
    offer: Offer


class WorkerRejected(Decision, frozen=True):
    incarnation: str
    reason: str


Rule = Literal[
    "idle",
    "best_fit",
    "resident",
    "host",
    "ahead",
    "session",
    "reader",
    "cost",
    "gang",
    "reserved",
    "inputs",
    "prefetched",
]


class Placed(Decision, frozen=True):
    job: str
    attempt: int
    workers: tuple[str, ...]
    report: str
    """With the job's needs, this names the verdict that allowed it."""
    hold: Hold
    rule: Rule
    """Why this worker won."""
    cpus: int = 0
    cost: int = 0
    """Its expected microseconds if it is known to be short, so that work may queue behind it."""
    route: Route | None = None
    over: str = ""
    """Another tenant with queued work, which had used more of its share."""
    cached: int = 0
    """How many bytes of its large inputs the worker had."""


class PrefetchOrdered(Decision, frozen=True):
    """A busy worker is to fetch the inputs of a queued job, which may still start anywhere.

    The order ends when the job leaves the queue, or the worker stops taking work.
    """

    job: str
    worker: str


class Reserved(Decision, frozen=True):
    """What starts on these workers from now on must leave this much for the job, on each."""

    job: str
    workers: tuple[str, ...]
    hold: Hold
    memory: int = 0
    cpus: int = 0
    host_memory: int = 0
    preempts: bool = False
    """It got them by its priority, and not by waiting."""


class Unreserved(Decision, frozen=True):
    """The job loses its reservations. Those of one that starts or finishes end without this."""

    job: str


class NodeOrdered(Decision, frozen=True):
    node: str
    job: str = ""
    """The first that it is for. Without one, it is for its pool's minimum."""


class NodeDrained(Decision, frozen=True):
    """Its workers take no new work, and it is released once they hold none."""

    node: str
    why: str


class NodeReleased(Decision, frozen=True):
    node: str


class PoolBackedOff(Decision, frozen=True):
    pool: str
    until: int
    problem: str


class Quarantined(Decision, frozen=True):
    worker: str
    reason: str


class AttemptLost(Decision, frozen=True):
    job: str
    ticket: int
    ending: Ending
    worker: str = ""
    """Of a gang: the one whose rank is lost."""


class StopOrdered(Decision, frozen=True):
    job: str
    ticket: int
    room_for: str = ""
    """The job that preempts it."""


class SuspendOrdered(Decision, frozen=True):
    job: str
    ticket: int
    why: SuspendReason
    host_memory: int
    """What is reserved for the contents of its device."""
    room_for: str = ""


class SuspendRefused(Decision, frozen=True):
    """A user's request is dropped."""

    job: str
    ticket: int
    problem: str


class ResumeWanted(Decision, frozen=True):
    """A suspended session has a call, or the device of an idle job has stayed free."""

    job: str
    ticket: int


class DeviceClaimed(Decision, frozen=True):
    """A suspended job is next on its worker, and counts against its tenant's quota again."""

    job: str
    ticket: int


class ResumeOrdered(Decision, frozen=True):
    job: str
    ticket: int
    protected_ms: int = 0
    """It has been passed over for long, so it now runs for at least this time."""


ParkReason = Literal["room", "drain", "asked", "idle_node"]


class ParkOrdered(Decision, frozen=True):
    job: str
    ticket: int
    why: ParkReason
    room_for: str = ""


class Parked(Decision, frozen=True):
    """A session holds nothing, and is placed again at its next call."""

    job: str
    counted: int


class StepTaken(Decision, frozen=True):
    job: str
    number: int
    call: str


class Queued(Decision, frozen=True):
    """A job returns to the queue, or joins it after its dependencies or its back-off.

    It is *held* instead while it is on hold, its start time has not come, or its array is full.
    """

    job: str
    counted: int = 0
    """How many of its attempts count so far."""
    avoid: str = ""
    """A worker on which it is not to run while another could take it."""


class BackedOff(Decision, frozen=True):
    job: str
    counted: int
    streak: int
    until: int


class RefusalPostponed(Decision, frozen=True):
    """It waits for a review: a worker that is starting may run it, or it has too many calls."""

    job: str


class DependentsPostponed(Decision, frozen=True):
    """The job finishes next, and more wait for it than one batch should deal with."""

    job: str


class JobFinished(Decision, frozen=True):
    job: str
    outcome: Outcome


Event = (
    CoordinatorStarted
    | ClockStepped
    | AllowanceSet
    | PoolsSet
    | PoolsReviewed
    | NodeFailed
    | NodeEnded
    | KeyAdded
    | KeyRevoked
    | SecretSet
    | SecretDeleted
    | CredentialIssued
    | DeadlockFound
    | BackupRestored
    | KeysConfirmed
    | DefinitionsDropped
    | NeedsDefined
    | ReportDefined
    | WorkerOffered
    | OfferUnreadable
    | WorkerLeaving
    | WorkerGone
    | WorkerOverdue
    | WorkersRetired
    | MemoryChanged
    | CacheChanged
    | ProbeFailed
    | JobSubmitted
    | JobsReviewed
    | DependentsDue
    | CancelRequested
    | JobUpdated
    | HoldChanged
    | StartTimeCame
    | JobEntered
    | SuspendRequested
    | SuspendDeclined
    | AttemptSuspended
    | SuspendedJobUsed
    | AttemptResumed
    | SuspensionsReviewed
    | AttemptEnded
    | OutputRecorded
    | ServiceStarted
    | BackoffElapsed
    | SessionOpened
    | SessionProgressed
    | SessionSaved
    | ResumeRequested
    | SessionPinned
    | SessionRested
    | SessionExpired
    | ParkRequested
    | CloseRequested
    | DrainRequested
    | ModelDefined
    | InputRead
    | EngineReported
    | EngineEnded
    | DryRunRequested
    | PayloadsExpired
    | ErasureRequested
    | PayloadsErased
    | WorkerPurged
    | Verdict
    | NeedsDerived
    | Negotiated
    | WorkerAdmitted
    | WorkerRejected
    | Placed
    | PrefetchOrdered
    | Reserved
    | Unreserved
    | NodeOrdered
    | NodeDrained
    | NodeReleased
    | PoolBackedOff
    | Quarantined
    | AttemptLost
    | StopOrdered
    | SuspendOrdered
    | SuspendRefused
    | ResumeWanted
    | DeviceClaimed
    | ResumeOrdered
    | ParkOrdered
    | Parked
    | StepTaken
    | Queued
    | BackedOff
    | RefusalPostponed
    | DependentsPostponed
    | JobFinished
)


class Batch(Record, frozen=True):
    """The events of one commit."""

    format: int
    log: str
    epoch: int
    first: int
    time: int
    previous: str
    events: list[Event]
