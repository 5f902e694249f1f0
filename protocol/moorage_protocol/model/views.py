"""What the coordinator answers when asked how things stand."""

import struct
from typing import Literal

from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.format.units import show_bytes, show_seconds
from moorage_protocol.model.events import Event, Rule
from moorage_protocol.model.explanations import RULES, ending_text, model_text
from moorage_protocol.model.inference import Model, Route
from moorage_protocol.model.keys import Role
from moorage_protocol.model.pools import NodePhase
from moorage_protocol.model.process_spec import ProcessSpec
from moorage_protocol.model.tenants import Allowance
from moorage_protocol.model.usage import Activity, Reading, Usage
from moorage_protocol.model.work import Ending, Hold, Recovery, Ref, Resident, Work
from moorage_protocol.record import Record

Stream = Literal[1, 2, 3]
ITEMS: Stream = 3
"""Beside stdout and stderr: what a generator has yielded, each pickle after its length."""
ITEM_SIZE = struct.Struct("<Q")
WorkerPhase = Literal["present", "rejoining", "leaving", "away"]
WorkerState = WorkerPhase | Literal["draining", "drained", "quarantined", "absent"]
SuspensionStage = Literal["suspending", "suspended", "resuming", "over"]
JOB_STATES = ("blocked", "held", "queued", "running", "suspended", "backoff", "parked")
FINAL_STATES = ("succeeded", "failed", "cancelled", "refused")
UNFETCHED = "unfetched"
"""As a filter of jobs, it goes with the states."""


class View(Record, frozen=True, omit_defaults=False, forbid_unknown_fields=False):
    """Unlike what is acted on, what is only shown may carry fields that its reader lacks."""


class Status(View, frozen=True):
    release: str
    log: str
    epoch: int
    events: int
    pid: int
    workers: int
    simulated_workers: int
    jobs: dict[str, int]
    absent_workers: int = 0
    retention_ms: int = 0
    results: int = 0
    """How many finished jobs the retention has not taken yet."""
    unfetched: int = 0
    """Of those, the ones that stay until they are fetched or erased."""
    unfetched_bytes: int = 0
    bucket: str = ""
    bucket_problem: str = ""
    """Why work that needs the bucket waits, if it does."""


class NodeInfo(View, frozen=True):
    id: str
    state: NodePhase
    ordered: int
    workers: tuple[str, ...]
    job: str
    """The first that it was ordered for."""
    why: str
    """It is given back for this."""


class PoolInfo(View, frozen=True):
    name: str
    provider: str
    model: str
    workers: int
    """On each node."""
    min: int
    max: int
    price: float
    cost: float
    """Of all its nodes so far, each from its order to its end."""
    nodes: tuple[NodeInfo, ...]
    problem: str
    """Why a node cannot be stopped, or else why it last failed, unless one has started since."""
    until: int | None
    """It is not tried before this time."""


class WorkerInfo(View, frozen=True):
    id: str
    state: WorkerState
    host: str
    pid: int
    model: str
    simulated: bool
    gpu: str
    memory: int
    available: int
    reserved: int
    jobs: tuple[str, ...]
    residents: tuple[Resident, ...]
    report: Report
    reserved_for: str | None = None
    """The waiting job that it is kept for."""
    quarantine: str = ""
    protocol: int = 2


class TenantInfo(View, frozen=True):
    name: str
    allowance: Allowance
    gpus: float
    """This and the memory are what it holds or has reserved."""
    memory: int
    waiting: int
    used: float
    """The seconds of a device that fair share counts against it. Only differences matter."""
    stored: int | None = None
    """The bytes that the coordinator keeps for it, if it has a quota of storage."""


class KeyInfo(View, frozen=True):
    name: str
    role: Role
    tenant: str
    public: str
    created: int
    by: str
    revoked: int | None = None
    revoked_by: str = ""
    confirmed: bool = True
    """False after a backup was restored. It does not work until an admin confirms the list."""


class KeyRing(View, frozen=True):
    """With what a key file needs besides its key. A coordinator without TCP has no addresses."""

    keys: tuple[KeyInfo, ...]
    coordinator: str
    addresses: tuple[str, ...]


class AttemptInfo(View, frozen=True):
    number: int
    ticket: int
    worker: str
    host: str
    gpu: str
    model: str
    simulated: bool
    hold: Hold
    rule: Rule
    placed: int
    ending: Ending | None
    notes: tuple[str, ...] = ()
    route: Route | None = None
    workers: tuple[str, ...] = ()
    """All of a gang's, by rank."""
    isolation: str = "none"


class SessionInfo(View, frozen=True):
    recovery: Recovery
    generation: int
    steps: int
    checkpoint_step: int | None
    checkpoint_bytes: int
    unchecked_steps: int
    """Those since the checkpoint that a replay cannot compare."""
    pending_calls: int
    pinned: bool
    """It cannot be saved as it is, so it is not parked to make room."""
    last_active: int
    memory: int
    transcript: Ref | None = None
    differs: str = ""
    """Why it waits to be resumed, if it does."""


class SuspensionInfo(View, frozen=True):
    stage: SuspensionStage
    """Of the latest one."""
    count: int
    seconds: float
    """For how long it has been suspended, all told."""
    host_memory: int
    """What is reserved for it now."""
    asked: bool
    """It stays suspended until a user resumes it."""
    problem: str
    """Why it could not be suspended."""


class JobInfo(View, frozen=True):
    id: str
    name: str
    state: str
    kind: str
    user: str
    tenant: str
    tags: tuple[str, ...]
    submitted: int
    finished: int | None
    attempts: int
    worker: str | None
    simulated: bool
    address: str | None
    cause: str
    session: SessionInfo | None = None
    call_of: str | None = None
    model: Model | None = None
    """Of a chat or a turn, once a worker has read it."""
    expires: int | None = None
    """When its result and output are deleted, or were."""
    unfetched: bool = False
    """They are kept until somebody fetches them."""
    parent: str | None = None
    usage: Usage | None = None
    priority: int = 0
    needs: str = ""
    seconds: float | None = None
    """For how long its latest attempt has run."""
    array: str | None = None
    index: int | None = None
    """Its number in that array."""
    suspension: SuspensionInfo | None = None
    """If its attempt has been suspended, or was to be."""


class Submission(View, frozen=True):
    """A job as it was submitted, or last updated."""

    job: JobInfo
    work: Work
    needs: Needs
    launch: ProcessSpec | None
    """None once its input is gone. The values of its variables are only for their submitter."""
    outputs: tuple[Ref, ...] = ()
    """What its latest attempt that left any has left: one payload for each directory."""


class ActiveJob(View, frozen=True):
    """A line of `moorage top`: an attempt on one worker."""

    job: str
    name: str
    tenant: str
    user: str
    worker: str
    holds_gpu: bool
    simulated: bool
    seconds: float
    activity: Activity
    state: str = "running"


class SecretInfo(View, frozen=True):
    name: str
    tenant: str
    changed: int
    by: str


class ClassVerdict(View, frozen=True):
    """How one class of workers measures up to some needs."""

    model: str
    simulated: bool
    workers: int
    misses: tuple[Miss, ...]


class Explanation(View, frozen=True):
    """Why a job waits, ran where it did, or cannot run. `str()` puts it into words."""

    job: JobInfo | None
    """None for a dry run."""
    needs: Needs
    satisfiable: bool
    summary: str
    classes: tuple[ClassVerdict, ...]
    reasons: tuple[str, ...] = ()
    ahead: tuple[str, ...] = ()
    attempts: tuple[AttemptInfo, ...] = ()
    error: str = ""
    kept: str = ""
    """Until when its result and output are."""
    build: tuple[str, ...] = ()
    """The last lines of the build of its environment, while that goes on."""

    def __str__(self) -> str:
        return explanation_text(self)

    def _repr_html_(self) -> str:
        import html

        return f"<pre>{html.escape(str(self))}</pre>"


class Chunk(Record, frozen=True):
    """A piece of an attempt's output. Offsets count both streams, so a gap shows."""

    ticket: int
    offset: int
    stream: Stream
    data: bytes


class OutputPage(View, frozen=True):
    chunks: tuple[Chunk, ...]
    more: bool
    finished: bool
    is_result: bool = False
    """It is that of a command that has finished, which gives nothing else."""


# For the dashboard


class MemoryUse(View, frozen=True):
    """The parts add up to the devices' memory."""

    held: int
    resident: int
    outside: int
    out_of_service: int
    """What would be free, if its worker took work."""
    free: int


class WorkerRow(View, frozen=True):
    """Names its report by the digest, and its first few jobs by id and name."""

    id: str
    state: WorkerState
    host: str
    gpu: str
    model: str
    simulated: bool
    report: str
    memory: MemoryUse
    running: int
    jobs: tuple[tuple[str, str], ...]
    reserved_for: str
    quarantine: str


class ClassRow(View, frozen=True):
    digest: str
    report: Report
    workers: int
    busy: int
    memory: MemoryUse


class ClassOffer(View, frozen=True):
    digest: str
    report: Report
    workers: int
    misses: tuple[Miss, ...]


class QueueRow(View, frozen=True):
    job: JobInfo
    priority: int
    needs: str
    reasons: tuple[str, ...]


class Span(View, frozen=True):
    """An attempt's time on one worker. `share` is a fraction of its device, or 0 for all of it."""

    job: str
    name: str
    tenant: str
    submitted: int
    ticket: int
    worker: str
    rank: int
    ranks: int
    start: int
    end: int | None
    status: str
    share: float
    simulated: bool


class SuspensionMark(View, frozen=True):
    """An attempt gave up its device, or took it again."""

    ticket: int
    time: int
    is_suspended: bool


class ModelRow(View, frozen=True):
    """A model that is loaded for a tenant, or for all."""

    name: str
    tenant: str
    workers: tuple[str, ...]
    """The first few."""
    replicas: int
    memory: int
    turns: int


class EngineRow(View, frozen=True):
    name: str
    format: str
    features: tuple[str, ...]
    workers: int


class EventRow(View, frozen=True):
    seq: int
    time: int
    kind: str
    text: str
    cause: int
    job: str


class LogHead(View, frozen=True, tag=True):
    log: str
    events: int
    epoch: int
    time: int
    scope: str = ""
    """The tenant that the asker is confined to, if any."""
    is_auditor: bool = False


class Classes(View, frozen=True, tag=True):
    rows: tuple[ClassRow, ...]
    total: int


class Overview(View, frozen=True, tag=True):
    jobs: dict[str, int]
    sessions: int
    workers: dict[str, int]
    memory: MemoryUse
    classes: Classes
    simulated: int
    troubled: tuple[WorkerRow, ...]
    restarting: tuple[JobInfo, ...]
    """The first of the services that have just ended, and are started again."""


class Models(View, frozen=True, tag=True):
    rows: tuple[ModelRow, ...]
    total: int
    engines: tuple[EngineRow, ...]


class FleetPage(View, frozen=True, tag=True):
    rows: tuple[WorkerRow, ...]
    names: tuple[str, ...]
    """Of all that match."""


class WorkerDetail(View, frozen=True, tag=True):
    row: WorkerRow
    info: WorkerInfo
    jobs: tuple[JobInfo, ...]


class QueuePage(View, frozen=True, tag=True):
    rows: tuple[QueueRow, ...]
    total: int


class JobSlice(View, frozen=True, tag=True):
    jobs: tuple[JobInfo, ...]
    before: int
    """Where the search continues, if it does."""


class JobDetail(View, frozen=True, tag=True):
    """With the events that submitted and finished it, and its place in the queue; or 0."""

    explanation: Explanation
    work: Work
    submitted: int
    finished: int
    place: int
    readings: tuple[tuple[Reading, ...], ...] = ()
    """Of the first ranks of its latest attempt."""


class JobContents(View, frozen=True, tag=True):
    argv: tuple[bytes, ...] = ()
    cwd: bytes = b""
    output: tuple[Chunk, ...] = ()
    """The end of that of the latest attempt that printed anything."""
    files: tuple[tuple[bytes, int], ...] = ()
    """The paths and sizes of the first."""
    file_count: int = 0
    """Without `files`, they are too many to list, and at least so many."""
    gone: str = ""
    """What became of them all."""
    problem: str = ""


class Running(View, frozen=True, tag=True):
    workers: tuple[WorkerRow, ...]
    spans: tuple[Span, ...]
    marks: tuple[SuspensionMark, ...]
    tenants: tuple[str, ...]
    """In the order in which they first submitted work."""


class HistorySlice(View, frozen=True, tag=True):
    """If there is more, it is before the event `before`, and no later than `time`."""

    spans: tuple[Span, ...]
    marks: tuple[SuspensionMark, ...]
    newest: int
    before: int
    time: int


class EventsPage(View, frozen=True, tag=True):
    rows: tuple[EventRow, ...]


class EventDetail(View, frozen=True, tag=True):
    row: EventRow
    event: Event
    fact: EventRow
    decisions: tuple[EventRow, ...]
    """The first of those that followed from the fact."""
    job: JobInfo | None = None
    summary: str = ""
    needs: Needs | None = None
    classes: tuple[ClassOffer, ...] = ()
    class_count: int = 0


Finding = (
    LogHead
    | Classes
    | Overview
    | FleetPage
    | WorkerDetail
    | QueuePage
    | JobSlice
    | JobDetail
    | JobContents
    | Models
    | Running
    | HistorySlice
    | EventsPage
    | EventDetail
)


def state_text(job: JobInfo) -> str:
    """A chat that can take turns holds nothing, so its state is that of a parked session."""
    return "open" if job.kind == "chat" and job.state == "parked" else job.state


def usage_text(usage: Usage) -> str:
    parts = [f"{show_seconds(usage.cpu_seconds)} of CPU"]
    parts.append(f"at most {show_bytes(usage.peak_host_memory)} of host memory")
    if usage.gpu_utilization is not None:
        parts.append(f"{usage.gpu_utilization:.0%} of its GPU")
    if usage.peak_device_memory:
        parts.append(f"at most {show_bytes(usage.peak_device_memory)} of device memory")
    if usage.energy_joules is not None:
        parts.append(f"{usage.energy_joules / 3600:,.2f} Wh")
    return ", ".join(parts)


def _attempt_lines(attempt: AttemptInfo, noun: str) -> list[str]:
    device = model_text(attempt.model, attempt.simulated)
    title = "read" if attempt.hold == "reader" else f"{noun} {attempt.number}"
    lines = [
        f"{title} on {attempt.worker}, {device} (event {attempt.ticket})",
        f"  chosen as {RULES[attempt.rule]}",
        f"  isolation: {attempt.isolation}",
        *(f"  {note}" for note in attempt.notes),
    ]
    if ending := attempt.ending:
        took = f" ({show_seconds(ending.micros / 1e6)})" if ending.micros else ""
        if ending.device_nanos:
            took = f"{took[:-1]}, {show_seconds(ending.device_nanos / 1e9)} of it on the device)"
        lines.append(f"  {ending_text(ending)}{took}")
        if ending.usage:
            lines.append(f"  used {usage_text(ending.usage)}")
    return lines


def explanation_text(explanation: Explanation) -> str:
    lines = [explanation.summary]
    labels = [f"{c.workers} x {model_text(c.model, c.simulated)}" for c in explanation.classes]
    width = max(map(len, labels), default=0)
    for label, verdict in zip(labels, explanation.classes, strict=True):
        for index, miss in enumerate(verdict.misses or ("meets every need",)):
            lines.append(f"  {'' if index else label:{width}}  {miss}")
    lines += explanation.reasons
    if explanation.attempts:
        lines.append(f"needs: {explanation.needs}")
    lines += (f"  | {line}" for line in explanation.build)
    noun = "generation" if explanation.job and explanation.job.session else "attempt"
    for attempt in explanation.attempts:
        lines += _attempt_lines(attempt, noun)
    if explanation.kept:
        lines.append(f"result and output: kept {explanation.kept}")
    if explanation.error:
        lines.append(explanation.error.rstrip())
    return "\n".join(lines)
