"""Everything that crosses a coordinator's socket.

A connection opens with a hello and a `Welcome`. A worker or client keeps each later message until
the coordinator acknowledges it, which it does only after the commit, and sends it again on the next
connection. So every one of them is safe to receive twice.
"""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from moorage_protocol import limits
from moorage_protocol.capabilities.kernel_program import Target
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.model.columns import Payloads, Refs, Successes
from moorage_protocol.model.events import ErasedFrom, Offer, Way, tag_of
from moorage_protocol.model.id_ranges import ids_of
from moorage_protocol.model.inference import Blocks, GpuRoom, Model, Pin, Prompt, Route, Serving
from moorage_protocol.model.input_names import InputName
from moorage_protocol.model.keys import Key, PublicKey
from moorage_protocol.model.process_spec import Variables
from moorage_protocol.model.ranges import can_repeat, check_ids, works_of
from moorage_protocol.model.tenants import Allowance
from moorage_protocol.model.usage import Activity
from moorage_protocol.model.views import (
    ActiveJob,
    Chunk,
    Explanation,
    Finding,
    JobInfo,
    KeyRing,
    OutputPage,
    PoolInfo,
    SecretInfo,
    Status,
    Submission,
    TenantInfo,
    WorkerInfo,
)
from moorage_protocol.model.work import (
    Digest,
    Ending,
    Hold,
    Id,
    Outcome,
    Priority,
    Ref,
    Resident,
    Resumption,
    Stage,
    SuspendReason,
    Work,
)
from moorage_protocol.record import Count, Name, Record

Inline = Annotated[bytes, Meta(max_length=limits.INLINE_PAYLOAD)] | None
"""A payload's bytes, or None if it is a file."""
Ids = Annotated[tuple[Id, ...], Meta(max_length=limits.IDS)]
_ITEMS, _TOKENS = Meta(max_length=limits.ITEMS), Meta(max_length=limits.TOKENS)
_PACKS = Meta(max_length=limits.INPUTS)
_CACHED = Meta(max_length=limits.CACHED_NAMES)
Drift = Annotated[float, Meta(ge=0, le=2)]
Libraries = Annotated[tuple[Name, ...], Meta(max_length=16)]


class Message(Record, frozen=True, tag=tag_of):
    pass


class Welcome(Message, frozen=True):
    log: str
    heartbeat_ms: int
    key: Key | None = None
    """Over TCP: what the allow-list says of the peer."""
    transport_key: str = ""
    sealing_key: str = ""
    """Both are public. Variables and secrets are encrypted with the second."""


class Opening(Record, frozen=True):
    """What a channel leads to, in a job that runs."""

    job: Id
    how: Way
    argv: Annotated[tuple[bytes, ...], _PACKS] = ()
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    terminal: Name = ""
    """Its type, as in `TERM`, if the program is to have one."""
    ticket: Count = 0
    """The coordinator fills this in."""


PieceKind = Literal["data", "error", "end", "size", "read", "exit", "problem"]
Piece = tuple[PieceKind, Annotated[bytes, Meta(max_length=limits.CHANNEL_PIECE)]]


class Relay(Message, frozen=True):
    """Between a client and a worker, on a `wire.channel`. The coordinator only passes it on."""

    channel: Id
    first: Count = 0
    pieces: Annotated[tuple[Piece, ...], Meta(max_length=limits.CHANNEL_WINDOW)] = ()
    received: Count = 0
    consumed: Count = 0
    opening: Opening | None = None
    """In each of the client's."""
    closed: str = ""
    """Why the channel has ended."""


# From a worker


class WorkerHello(Message, frozen=True):
    """Sent again, on a new connection, whenever the report changes."""

    log: Name
    """The log that it last spoke to, if any."""
    offer: Offer
    report: Report
    tickets: Annotated[tuple[Count, ...], _ITEMS]
    """Its attempts: waiting, running, or ended and not yet acknowledged."""
    uses_folder: bool = False
    """It reads and writes the coordinator's folder of payloads itself."""


class StartingHello(Message, frozen=True):
    """On a connection of its own, for as long as a worker is probing its device."""

    log: Name
    incarnation: Id


class GetInputs(Message, frozen=True):
    """Asks for an attempt's next `Inputs`."""

    ticket: Count


class Stored(Record, frozen=True):
    """What a session's checkpoint consists of, besides its own file if it has one."""

    data: Inline = None
    new_packs: Annotated[tuple[Ref, ...], _PACKS] = ()
    old_packs: Annotated[tuple[Ref, ...], _PACKS] = ()
    """These files belong to the checkpoint before it too."""

    @property
    def pack_bytes(self) -> int:
        return sum(ref.size for ref in (*self.new_packs, *self.old_packs))


class Ended(Message, frozen=True):
    job: Id
    ticket: Count
    ending: Ending
    data: Inline = None
    model: Model | None = None
    """This and the prompt are what a reader found."""
    prompt: Prompt | None = None
    stored: Stored | None = None
    sketch: Inline = None


class EndedRange(Message, frozen=True):
    """Attempts that succeeded. Their ids and tickets count up from these."""

    job: Id
    ticket: Count
    micros: tuple[Count, ...]
    results: Payloads
    digests: tuple[Name, ...] = ()

    def __post_init__(self) -> None:
        check_ids(self.job, len(self.results.own))
        if self.results.shared or not all(self.results.own):
            raise ValueError("each result must be whole")
        if not len(self.results.own) == len(self.micros) == len(self.digests or self.micros):
            raise ValueError("each ending must have one time, result and digest")

    def endings(self) -> Successes:
        return Successes(self.micros, Refs.of_payloads(self.results.own), self.digests)

    def each(self) -> list[Ended]:
        endings, results = self.endings(), self.results.own
        jobs = enumerate(ids_of(self.job, len(results)))
        return [Ended(job, self.ticket + n, endings.at(n), results[n]) for n, job in jobs]


class Tokens(Message, frozen=True):
    """Part of a reply that is being generated, from its token number `start`. It is not stored."""

    job: Id
    ticket: Count
    start: Count
    tokens: Annotated[tuple[Count, ...], _TOKENS]
    texts: Annotated[tuple[str, ...], _TOKENS]
    """What each token adds to the text."""


class EngineState(Message, frozen=True):
    """A change to an engine's cached blocks. After each welcome, all of them are sent again."""

    engine: Name
    added: Annotated[Blocks, _TOKENS] = ()
    removed: Annotated[Blocks, _TOKENS] = ()
    ended: bool = False


class Output(Message, frozen=True):
    job: Id
    chunk: Chunk


class Listening(Message, frozen=True):
    job: Id
    ticket: Count
    port: Count


class Opened(Message, frozen=True):
    job: Id
    ticket: Count
    micros: Count
    checkpoint: Ref | None = None
    stored: Stored | None = None
    drift: Drift = 0.0


class Progressed(Message, frozen=True):
    job: Id
    ticket: Count
    stage: Stage
    step: Count


class Saved(Message, frozen=True):
    job: Id
    ticket: Count
    step: Count
    checkpoint: Ref
    stored: Stored


class Imported(Message, frozen=True):
    """A session uses these libraries, which are slow to import. It is not logged."""

    job: Id
    ticket: Count
    libraries: Libraries


class Pinned(Message, frozen=True):
    job: Id
    ticket: Count


class Suspended(Message, frozen=True):
    job: Id
    ticket: Count
    order: Count
    size: Count


class NotSuspended(Message, frozen=True):
    """Without a `problem`, its `size` is more than was reserved."""

    job: Id
    ticket: Count
    order: Count
    size: Count
    problem: Name = ""


class Resumed(Message, frozen=True):
    job: Id
    ticket: Count
    order: Count


class Used(Message, frozen=True):
    """Input has come for an attempt that this order suspended."""

    job: Id
    ticket: Count
    order: Count


SuspensionNews = Suspended | NotSuspended | Resumed | Used


class Memory(Message, frozen=True):
    available: Count
    residents: Annotated[tuple[Resident, ...], _ITEMS] = ()


class Cached(Message, frozen=True):
    """A change to the large inputs in its own folder. After each welcome, all are sent again."""

    added: Annotated[tuple[tuple[InputName, Count], ...], _CACHED] = ()
    removed: Annotated[tuple[InputName, ...], _CACHED] = ()


class Unsound(Message, frozen=True):
    """Its device has failed a probe."""

    problem: Name


class Credential(Message, frozen=True):
    """A process of this attempt wants to be a client, and has the secret of this key."""

    job: Id
    ticket: Count
    public: PublicKey


class Activities(Message, frozen=True):
    """Of all its attempts that it has looked at."""

    attempts: Annotated[tuple[Activity, ...], _ITEMS]


class Copies(Message, frozen=True):
    """Asks which of the code and the sessions' scratch on its disk are no longer wanted."""

    through: Count
    """That of the `Purge` that it answers, if any."""
    code: Annotated[tuple[Digest, ...], _ITEMS]
    sessions: Annotated[tuple[Id, ...], _ITEMS]


class Purged(Message, frozen=True):
    through: Count


class Building(Message, frozen=True):
    """How the build of an environment stands. It is not logged."""

    tenant: Name
    environment: Name
    lines: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()
    """The last that it printed."""
    is_over: bool = False


class Leaving(Message, frozen=True):
    done: bool = False
    """False: send no more work. True: all its endings have been reported."""


# To a worker


class Dependency(Record, frozen=True):
    job: str
    result: Ref | None
    data: bytes | None


class Replay(Record, frozen=True):
    """A step to take again."""

    job: str
    attempt: int
    input: Ref
    data: bytes | None
    dependencies: tuple[Dependency, ...]
    digest: str
    micros: int = 0
    sketch: bytes | None = None


class Restore(Record, frozen=True):
    """A session is its checkpoint, or without one its constructor, and the steps after that."""

    checkpoint: Ref | None
    step: int
    replay: tuple[Replay, ...]
    data: bytes | None = None
    """The checkpoint, unless it is a file."""
    accepted: bool = False
    """Its user accepts whatever this replay gives."""


class Reading(Record, frozen=True, tag=True):
    """For a reader: inspect the model, and tokenize the prompt if this is a turn."""

    serving: Serving
    salt: bytes
    """The tenant's, for the names of blocks."""
    transcript: Ref | None = None
    formats: tuple[str, ...] = ()
    """Those that the cluster's outside engines load."""
    room: GpuRoom | None = None


class Generating(Record, frozen=True, tag=True):
    serving: Serving
    salt: bytes
    pin: Pin
    route: Route
    prepared: Ref
    data: bytes | None
    forced: tuple[int, ...] = ()
    """What an earlier attempt has streamed."""
    streamed: tuple[str, ...] = ()
    """The same as text."""
    prompt_tokens: int = 0
    outside: str = ""
    """The name of its engine, unless that is the native one."""
    is_shared: bool = False


class Rank(Record, frozen=True):
    """One worker's part in a gang. The first finds a port, and the others are sent once it has."""

    index: int
    local_index: int
    """Among the ranks on its host."""
    local_size: int
    host_index: int
    address: str
    """The first rank's host."""
    port: int = 0
    gpus: tuple[str, ...] = ()
    """The devices of the ranks on its host, in their order."""


class Dispatch(Message, frozen=True):
    ticket: int
    attempt: int
    work: Work
    hold: Hold
    data: bytes | None
    ahead: bool = False
    """Queued behind short work: hand it back unless it starts soon."""
    dependencies: tuple[Dependency, ...] = ()
    port: int = 0
    """The port that a service had before, to be used again if it is free."""
    restore: Restore | None = None
    within: int = 0
    """For a call: the ticket of its session's generation."""
    text: Reading | Generating | None = None
    rank: Rank | None = None
    files: tuple[Ref, ...] = ()
    """All that the attempt may read."""
    more: bool = False
    """Its dependencies and steps go on in `Inputs`."""
    micros: int = 0
    """How long it is expected to take, if it is short."""
    is_guest: bool = False
    """It came with a key, and not from the cluster's owner."""
    env: Variables = ()
    secrets: Variables = ()
    problem: str = ""
    """Why it cannot start."""
    restarts: int = 0
    inputs: tuple[tuple[str, Ref], ...] = ()
    """The outputs of other jobs, and of its own earlier attempt, each with that job's id."""


class DispatchRange(Message, frozen=True):
    """Attempts at a range of jobs, to be run in this order. Their tickets count up."""

    first: Dispatch
    """Without its data."""
    inputs: Refs
    payloads: Payloads

    def each(self) -> list[Dispatch]:
        first = self.first
        pairs = zip(works_of(first.work, self.inputs), self.payloads.each(), strict=True)
        return [
            replace(first, ticket=ticket, work=work, data=data)
            for ticket, (work, data) in enumerate(pairs, first.ticket)
        ]


class Inputs(Message, frozen=True):
    ticket: int
    dependencies: tuple[Dependency, ...] = ()
    """Further ones of the last step so far, or without one, of the attempt itself."""
    steps: tuple[Replay, ...] = ()
    more: bool = False
    is_over: bool = False
    """The attempt is, so the rest is not sent."""


class Park(Message, frozen=True):
    """After the calls that were sent: checkpoint the session, and end its runner."""

    ticket: int
    optional: bool = False
    """Only if it would come back as it is."""


class Preload(Message, frozen=True):
    """Have a template ready, in case a session with this launch moves here."""

    tenant: str
    launch: bytes
    with_device: bool
    libraries: tuple[str, ...]
    is_guest: bool = False
    cpus: int = 0


class QueuedInputs(Record, frozen=True):
    job: str
    tenant: str
    input: Ref
    files: tuple[Ref, ...]
    names: tuple[str, ...]
    """For each file its name among the `input_names`, or nothing."""


class Prefetch(Message, frozen=True):
    """Fetch these, as far as the cache has room. It replaces the last such order."""

    jobs: tuple[QueuedInputs, ...] = ()


class Purge(Message, frozen=True):
    """Drop all that is cached of these tenants, for the erasures up to this event."""

    through: int
    tenants: tuple[ErasedFrom, ...]


class Discard(Message, frozen=True):
    """The answer to `Copies`."""

    through: int
    code: tuple[str, ...]
    sessions: tuple[str, ...]


class Stop(Message, frozen=True):
    ticket: int


class Suspend(Message, frozen=True):
    ticket: int
    order: int
    """The number of the decision, by which a repeated order is told from a new one."""
    host_memory: int
    why: SuspendReason


class Resume(Message, frozen=True):
    ticket: int
    order: int


class Retime(Message, frozen=True):
    """A running attempt has another time limit."""

    ticket: int
    timeout_ms: int


# From a client


class ClientHello(Message, frozen=True):
    log: Name
    user: Name
    uses_folder: bool = False


class Define(Message, frozen=True):
    """Precedes the first job that names these needs by their digest."""

    needs: Needs


class JobKey(Record, frozen=True):
    """An idempotency key. None of this is logged."""

    digest: Digest
    """Of the tenant and the key."""
    fingerprint: Digest
    """Of the code and the arguments."""
    until_success: bool = False
    """A job that failed does not count."""


class Submit(Message, frozen=True):
    work: Work
    data: Inline = None
    key: JobKey | None = None


class SubmitRange(Message, frozen=True):
    """Jobs that differ only in their inputs, and in their ids, which count up."""

    work: Work
    """That of the first. The coordinator names its input."""
    inputs: Payloads

    def __post_init__(self) -> None:
        own = self.inputs.own
        check_ids(self.work.id, len(own))
        if not can_repeat(self.work):
            raise ValueError("such work cannot be a range")
        if not all(own) or max(map(len, own)) + len(self.inputs.shared) > limits.INLINE_PAYLOAD:
            raise ValueError("an input of a range is empty or too large")
        if sum(map(len, own[:-1])) > limits.RANGE_BYTES:
            raise ValueError("the inputs of a range are too large")

    @property
    def ids(self) -> list[str]:
        return ids_of(self.work.id, len(self.inputs.own))

    def each(self) -> list[Submit]:
        payloads = self.inputs.each()
        return [*map(Submit, works_of(self.work, Refs.of_payloads(payloads)), payloads)]


class Rerun(Message, frozen=True):
    """Submits a finished job again, under a new id."""

    job: Id
    id: Id
    check: bool = False
    needs: Needs | None = None
    """Each of these replaces the job's own need of that name."""


class Watch(Message, frozen=True):
    jobs: Ids


class Fetched(Message, frozen=True):
    """Their results have reached a user, so the retention may delete them."""

    jobs: Ids


class Awaiting(Message, frozen=True):
    """From a client in a job: some of the jobs that it now waits for."""

    jobs: Ids


class Follow(Message, frozen=True):
    """Asks for a turn's text so far, and for the rest as it comes."""

    job: Id


class WatchTargets(Message, frozen=True):
    """Asks for the fleet's `Targets`, now and whenever they change."""


class Cancel(Message, frozen=True):
    """Cancels the jobs, and watches them."""

    jobs: Ids
    spare_started: bool = False


class CloseSession(Message, frozen=True):
    """Once the calls before this have finished."""

    session: Id


class ParkSession(Message, frozen=True):
    session: Id


class ResumeSession(Message, frozen=True):
    session: Id
    generation: Count
    """The one that differed, so that a message that is sent again answers no later one."""
    choice: Resumption


class Drain(Message, frozen=True):
    workers: Annotated[tuple[Name, ...], _ITEMS]
    undo: bool = False


class Retire(Message, frozen=True):
    workers: Annotated[tuple[Name, ...], _ITEMS]


class SetAllowance(Message, frozen=True):
    tenant: Name
    allowance: Allowance | None


class GetPools(Message, frozen=True):
    pass


class GetTenants(Message, frozen=True):
    pass


class GetStatus(Message, frozen=True):
    pass


class GetActivity(Message, frozen=True):
    pass


class GetWorkers(Message, frozen=True):
    absent: bool = False
    """Also those that have been away for longer than their lease."""


class GetJob(Message, frozen=True):
    job: Name
    """An id, or its start or end, or a name."""
    session: bool = False
    """Among names, look only at those of sessions."""


class GetJobs(Message, frozen=True):
    name: Name = ""
    tags: Annotated[tuple[Name, ...], _ITEMS] = ()
    states: Annotated[tuple[Name, ...], _ITEMS] = ()
    user: Name = ""
    limit: Count = 100
    before: Count = 0
    """Continues a listing: only jobs submitted before this sequence number."""
    sessions: bool = False
    """Only sessions."""


class GetExplanation(Message, frozen=True):
    job: Id | None = None
    needs: Needs | None = None


class GetOutput(Message, frozen=True):
    job: Id
    ticket: Count = 0
    offset: Count = 0


class SurveyHead(Message, frozen=True):
    pass


class SurveyCluster(Message, frozen=True):
    pass


class SurveyFleet(Message, frozen=True):
    text: Name = ""
    state: Name = ""
    report: Name = ""
    offset: Count = 0
    limit: Count = 0


class SurveyWorker(Message, frozen=True):
    name: Name


class SurveyClasses(Message, frozen=True):
    offset: Count = 0


class SurveyQueue(Message, frozen=True):
    tenant: Name = ""
    offset: Count = 0
    limit: Count = 50


class SurveyJobs(Message, frozen=True):
    text: Name = ""
    """Part of the name."""
    state: Name = ""
    """A state, or "unfinished"."""
    tenant: Name = ""
    user: Name = ""
    tag: Name = ""
    worker: Name = ""
    sessions: bool = False
    before: Count = 0
    limit: Count = 50


class SurveyJob(Message, frozen=True):
    job: Name


class SurveyContents(Message, frozen=True):
    """A job's command, the end of its output, and the names of its files."""

    job: Name


class SurveyModels(Message, frozen=True):
    offset: Count = 0


class SurveyRunning(Message, frozen=True):
    workers: Annotated[tuple[Name, ...], _ITEMS]


class SurveyHistory(Message, frozen=True):
    """The attempts that ended last between two events."""

    after: Count = 0
    before: Count = 0


class SurveyEvents(Message, frozen=True):
    before: Count = 0
    limit: Count = 50


class SurveyEvent(Message, frozen=True):
    seq: Count


Survey = (
    SurveyHead
    | SurveyCluster
    | SurveyFleet
    | SurveyWorker
    | SurveyClasses
    | SurveyQueue
    | SurveyJobs
    | SurveyJob
    | SurveyContents
    | SurveyModels
    | SurveyRunning
    | SurveyHistory
    | SurveyEvents
    | SurveyEvent
)
"""What the dashboard asks. Each is answered with a `Finding` of bounded size."""

Question = (
    Survey
    | GetActivity
    | GetStatus
    | GetTenants
    | GetPools
    | GetWorkers
    | GetJob
    | GetJobs
    | GetExplanation
    | GetOutput
)


MOST_ERASED = 2000


class Erase(Message, frozen=True):
    """Asked again under the same id, it only tells how far the erasure is."""

    id: Id
    jobs: Annotated[tuple[Id, ...], Meta(max_length=MOST_ERASED)] = ()
    tenant: Name = ""
    user: Name = ""


class Update(Message, frozen=True):
    """None leaves a thing as it is."""

    jobs: Ids
    held: bool | None = None
    priority: Priority | None = None
    timeout_ms: Count | None = None
    retries: Count | None = None
    start_ms: Count | None = None
    throttle: Count | None = None
    needs: Needs | None = None


class SetSuspended(Message, frozen=True):
    job: Id
    suspended: bool


class GetSubmission(Message, frozen=True):
    job: Id


class GetSecrets(Message, frozen=True):
    tenant: Name


class SetSecret(Message, frozen=True):
    tenant: Name
    name: Name
    sealed: Annotated[bytes, Meta(max_length=limits.SECRET + limits.KIB)]


class DeleteSecret(Message, frozen=True):
    tenant: Name
    name: Name


class GetKeys(Message, frozen=True):
    pass


class AddKey(Message, frozen=True):
    key: Key


class RevokeKey(Message, frozen=True):
    public: PublicKey


class ConfirmKeys(Message, frozen=True):
    pass


class GetBatches(Message, frozen=True):
    """The stored batches after an event, for an auditor's copy of the log."""

    after: Count


class GetCheckpoint(Message, frozen=True):
    """One that is signed now."""


class GetConsistency(Message, frozen=True):
    """Between two sizes of the tree of finished jobs."""

    old: Count
    size: Count


class GetReceipt(Message, frozen=True):
    """One job's part of a receipt, in the tree of this size."""

    job: Name
    size: Count
    steps: bool = False
    """Name the jobs that it waited for."""


class GetUsage(Message, frozen=True):
    """Asked again under the same id until the answer has `usage`. Both are the audit's to read."""

    id: Id
    query: Annotated[bytes, Meta(max_length=limits.INLINE_PAYLOAD)]


ProofRequest = GetCheckpoint | GetConsistency | GetReceipt
KeyRequest = GetKeys | AddKey | RevokeKey | ConfirmKeys
SecretRequest = GetSecrets | SetSecret | DeleteSecret
JobRequest = Update | SetSuspended | GetSubmission
Request = (
    Question
    | Erase
    | KeyRequest
    | SecretRequest
    | GetBatches
    | JobRequest
    | ProofRequest
    | GetUsage
)


class Ask(Message, frozen=True):
    request: Count
    question: Request


# To a client


class Problem(Record, frozen=True):
    kind: Literal[
        "unknown",
        "expired",
        "invalid",
        "closed",
        "erased",
        "forbidden",
        "conflict",
        "damaged",
        "unfinished",
    ]
    text: str


class Finished(Message, frozen=True):
    job: str
    outcome: Outcome | None
    """None if there is no such job, or it was not taken."""
    data: bytes | None = None
    explanation: Explanation | None = None
    problem: Problem | None = None


class FinishedRange(Message, frozen=True):
    """Jobs that succeeded. Their ids count up from this one."""

    job: str
    results: tuple[bytes, ...]


class SameJob(Message, frozen=True):
    """A submission was not taken, since its key names this job. That is watched in its place."""

    submitted: str
    job: str


class Waiting(Message, frozen=True):
    """A job was taken, but all workers that could run it are away or absent."""

    job: str
    workers: str


class CodeDeleted(Message, frozen=True):
    """A code snapshot that this client has used may be gone: erased, or expired."""


class Streamed(Message, frozen=True):
    job: str
    start: int
    texts: tuple[str, ...]


class Targets(Message, frozen=True):
    targets: tuple[Target, ...]


class Erasure(Record, frozen=True, omit_defaults=False):
    event: int
    """The sequence number of the request."""
    done: bool = False
    jobs: int = 0
    waits_for: str = ""
    unreached: tuple[str, ...] = ()
    """Workers that are away. Each drops its copies when it comes back."""


class Answer(Message, frozen=True):
    request: int
    problem: Problem | None = None
    status: Status | None = None
    workers: tuple[WorkerInfo, ...] = ()
    jobs: tuple[JobInfo, ...] = ()
    before: int = 0
    """Where the listing of jobs continues, if it does."""
    explanation: Explanation | None = None
    output: OutputPage | None = None
    tenants: tuple[TenantInfo, ...] = ()
    finding: Finding | None = None
    erasure: Erasure | None = None
    ring: KeyRing | None = None
    batches: tuple[bytes, ...] = ()
    secrets: tuple[SecretInfo, ...] = ()
    active: tuple[ActiveJob, ...] = ()
    submission: Submission | None = None
    checkpoint: str = ""
    proof: tuple[bytes, ...] = ()
    receipt: bytes = b""
    usage: bytes = b""
    pools: tuple[PoolInfo, ...] = ()


FromWorker = (
    WorkerHello
    | StartingHello
    | GetInputs
    | Ended
    | EndedRange
    | Tokens
    | EngineState
    | Output
    | Listening
    | Opened
    | Progressed
    | Saved
    | Imported
    | Pinned
    | SuspensionNews
    | Memory
    | Cached
    | Unsound
    | Credential
    | Activities
    | Copies
    | Purged
    | Building
    | Relay
    | Leaving
)
ToWorker = (
    Welcome
    | Dispatch
    | DispatchRange
    | Inputs
    | Stop
    | Park
    | Preload
    | Prefetch
    | Purge
    | Discard
    | Suspend
    | Resume
    | Retime
    | Relay
)
FromClient = (
    ClientHello
    | Define
    | Submit
    | SubmitRange
    | Rerun
    | Relay
    | Watch
    | Fetched
    | Awaiting
    | Follow
    | WatchTargets
    | Cancel
    | CloseSession
    | ParkSession
    | ResumeSession
    | Drain
    | Retire
    | SetAllowance
    | Ask
)
ToClient = (
    Welcome
    | Finished
    | FinishedRange
    | SameJob
    | Waiting
    | CodeDeleted
    | Streamed
    | Targets
    | Relay
    | Answer
)
