"""The fold of the log. A snapshot is this, encoded."""

from typing import Literal

import msgspec
from msgspec import Struct, field

from moorage.core.state.parameters import CURRENT, RELEASED, Parameters
from moorage.core.state.pools import Node, PoolState
from moorage.core.state.suspensions import Suspension, Suspensions
from moorage_protocol.capabilities.kernel_checks import ValidationStamp
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.model.events import (
    AllowanceSet,
    Offer,
    ParkOrdered,
    Placed,
    Reserved,
    Routing,
)
from moorage_protocol.model.inference import Model, Prompt, Serving
from moorage_protocol.model.tenants import Allowance
from moorage_protocol.model.views import KeyInfo, WorkerPhase
from moorage_protocol.model.work import Ending, Final, Phase, Ref, Resident, Stage, Work


class Inconsistent(Exception):
    """An event is impossible after the ones before it."""


class Attempt(Struct, omit_defaults=True, gc=False):
    ticket: int
    time: int
    placed: Placed
    host: str
    gpu: str
    port: int = 0
    ending: Ending | None = None
    stopping: bool = False
    parking: ParkOrdered | None = None
    opened: int | None = None
    """How many microseconds this generation of a session took to open."""
    first_step: int = 0
    replayed: int = 0
    drift: float = 0.0
    progress: tuple[Stage, int] | None = None
    room_for: str = ""
    """The job that preempts it."""
    ranks: dict[str, Ending] | None = None
    """Of a gang: those that have ended, by worker, in that order."""
    spell: int = 0
    """If it failed: in which of its worker's spells of faults."""
    devices: int = 0
    """Of a gang: the memory of all its devices, which need not be alike."""
    range_end: int = 0
    """If a range placed it: the ticket after that range's last."""
    suspensions: Suspensions | None = None

    @property
    def suspension(self) -> Suspension | None:
        return self.suspensions.current if self.suspensions else None

    @property
    def with_files(self) -> list[Ending]:
        endings = self.ranks.values() if self.ranks else filter(None, [self.ending])
        return [ending for ending in endings if ending.outputs]

    def ms_run(self, now: int) -> int:
        return now - self.time - (self.suspensions.ms_until(now) if self.suspensions else 0)

    @property
    def is_suspended(self) -> bool:
        """So it holds no device."""
        return (current := self.suspension) is not None and current.stage == "suspended"

    @property
    def is_leaving(self) -> bool:
        """What it holds will be free without another decision."""
        current = self.suspension
        return bool(self.stopping or self.parking or (current and current.stage == "suspending"))

    @property
    def should_resume(self) -> bool:
        if not (self.suspensions and (current := self.suspension)):
            return False
        return current.wanted and not (self.suspensions.asked or self.stopping)


class Reservation(Struct, array_like=True, gc=False):
    seq: int
    time: int
    event: Reserved
    device: int
    """The memory of its first worker's device."""


class Step(Struct, array_like=True, gc=False):
    job: str
    attempt: int
    input: Ref
    after: tuple[str, ...]
    digest: str
    micros: int = 0
    sketch: Ref | None = None
    uses: tuple[Ref, ...] = ()


class SessionState(Struct, omit_defaults=True):
    active: int
    """When it last did anything."""
    steps: int = 0
    checkpoint: Ref | None = None
    checkpoint_step: int = 0
    history: list[Step] = field(default_factory=list)
    """The steps since the checkpoint, or without one, since the constructor."""
    built: bool = False
    rested: bool = False
    pinned: bool = False
    losses: int = 0
    """Generations lost in a row, with nothing achieved between them."""
    closing: Literal["", "closed", "expired"] = ""
    launched: Needs | None = None
    """What the kernels that were launched in it need."""
    pack_bytes: int = 0
    differs: Ending | None = None
    """It cannot be rebuilt as it was, and has not been resumed."""
    accepts_replay: bool = False

    def save(self, checkpoint: Ref, pack_bytes: int = 0, later_steps: int = 0) -> None:
        self.checkpoint, self.pack_bytes = checkpoint, pack_bytes
        self.checkpoint_step = self.steps - later_steps
        self.history = self.history[len(self.history) - later_steps :]


class ChatState(Struct, omit_defaults=True, gc=False):
    """What is known of a chat or a turn. All but `serving` comes from a reader."""

    serving: Serving
    model: str = ""
    engine: str = ""
    """Turns with the same key share an engine."""
    prompt: Prompt | None = None
    prepared: Ref | None = None
    is_shared: bool = False
    is_guest: bool = False
    passed_over: tuple[tuple[str, str], ...] = ()

    @property
    def is_split(self) -> bool:
        """It is a turn for an engine on several GPUs, which another job holds."""
        return self.serving.gpus > 1 and bool(self.engine)


class Job(Struct, omit_defaults=True, gc=False):
    work: Work
    seq: int
    time: int
    phase: Phase
    attempts: list[Attempt] = field(default_factory=list)
    """The latest ones, without those that were handed back."""
    counted: int = 0
    waiting_for: set[str] | None = None
    cancelling: bool = False
    streak: int = 0
    """How many times in a row a service has ended early."""
    until: int = 0
    session: SessionState | None = None
    text: ChatState | None = None
    reservations: tuple[Reservation, ...] = ()
    avoid: str = ""
    preempted: int = 0
    to_review: bool = False
    """It may have to be refused, since workers were starting or have been retired."""
    is_merged: bool = False
    """It queues together with jobs that need other amounts."""
    range_end: int = 0
    """If it was submitted in a range: the number after that range's last."""
    held: bool = False
    is_early: bool = False
    """Its start time has not come."""
    updated: bool = False
    has_large_inputs: bool = False
    """So a busy worker may be told to fetch them."""

    @property
    def rank(self) -> int:
        """The order of one tenant's jobs: higher priority first, then older."""
        return self.seq - (self.work.priority << 54)

    @property
    def reserved_workers(self) -> list[str]:
        return [worker for made in self.reservations for worker in made.event.workers]


def state_of(job: Job) -> str:
    """Of an unfinished job, as users see it."""
    current = job.attempts[-1].suspension if job.phase == "running" else None
    return "suspended" if current and current.stage != "suspending" else job.phase


def endings_with_files(job: Job) -> list[Ending]:
    """Those of its latest attempt that left any outputs."""
    found = (attempt.with_files for attempt in reversed(job.attempts) if job.work.has_outputs)
    return next(filter(None, found), [])


def is_building(job: Job) -> bool:
    """Whether its last attempt was handed back for a build."""
    ending = job.attempts[-1].ending if job.attempts else None
    return ending is not None and ending.status == "building"


class TenantUsage(Struct, omit_defaults=True):
    """One tenant's. Devices are counted in thousandths."""

    allowance: Allowance
    since: int
    used: int = 0
    """Microseconds of a device, up to `since`."""
    rate: int = 0
    """By how many that grows in a millisecond."""
    gpus: int = 0
    """This and the memory are what it holds or has reserved."""
    memory: int = 0
    waiting: int = 0
    typical_ms: int = 0
    limited: bool = False
    lasting: tuple[int, int] = (0, 0)
    """How much of its GPUs and memory is held by sessions and services."""
    short: int = 0
    """How many short jobs it has at workers."""
    active: int = 0
    """When the last of those, or any other attempt, ended."""
    bounded: int = 0
    """When the debts of others were last bounded by its level."""
    ahead: int = 0
    """Its attempts that were queued ahead. What they hold is not in `gpus` or `memory`."""
    spared: dict[str, int] = field(default_factory=dict)
    """By needs: when a share that had a reservation last started without it."""


def code_key(work: Work) -> str:
    return f"{work.code}/{work.tenant}"


class Worker(Struct, omit_defaults=True):
    offer: Offer
    phase: WorkerPhase
    available: int
    residents: tuple[Resident, ...] = ()
    stalled: bool = False
    """It has handed work back, and finished nothing since."""
    drained: bool = False
    engines: dict[str, set[int]] = field(default_factory=dict)
    """The loaded ones, each with the blocks that it can reuse."""
    routed: int = 0
    """The ticket of the latest turn that was sent to one of its engines."""
    faults: int = 0
    """How many attempts have crashed or faulted here since one last succeeded."""
    strikes: int = 0
    """How many of those were the device's doing."""
    spell: int = 1
    quarantine: str = ""
    cached: dict[str, int] | None = None
    """The sizes of its large inputs, by name. None if it has reported no cache."""
    passes: tuple[int, ...] = ()
    """The latest placements here that went before an older job."""

    @property
    def takes_work(self) -> bool:
        return self.phase == "present" and not self.drained and not self.quarantine


class Absent(Struct, array_like=True, gc=False):
    """A worker that has been away for longer than its lease, and is not retired."""

    offer: Offer
    since: int


class Prefetch(Struct, array_like=True, gc=False):
    worker: str
    seq: int


class State(Struct):
    seq: int = 0
    """The number of the latest event. The first is 1."""
    time: int = 0
    epoch: int = 0
    policy: int = 0
    expired_through: int = 0
    needs: dict[str, Needs] = field(default_factory=dict)
    reports: dict[str, Report] = field(default_factory=dict)
    verdicts: dict[str, dict[str, tuple[Miss, ...]]] = field(default_factory=dict)
    """By needs, then by report."""
    workers: dict[str, Worker] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    """Unfinished ones only."""
    runtimes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The microseconds of the latest runs, by `code_key`, the least recently run code first."""
    epoch_ends: list[int] = field(default_factory=list)
    """The last event of each epoch before this one, from epoch 0."""
    finished: dict[str, int] = field(default_factory=dict)
    models: dict[str, Model] = field(default_factory=dict)
    stamps: set[ValidationStamp] = field(default_factory=set)
    reserve_after_ms: int = 0
    routing: Routing = "cost"
    allowances: dict[str, AllowanceSet] = field(default_factory=dict)
    accounts: dict[str, TenantUsage] = field(default_factory=dict)
    highest_level: int = 0
    quarantined: dict[str, str] = field(default_factory=dict)
    """Why, of workers that are no longer waited for."""
    halving: int = 0
    """When the accounts are next halved."""
    keys: dict[str, KeyInfo] = field(default_factory=dict)
    """By public key. One that is revoked stays, so that it cannot come back."""
    absent: dict[str, Absent] = field(default_factory=dict)
    """The longest absent first."""
    postponed: dict[str, Final] = field(default_factory=dict)
    """The finished jobs that others still wait for."""
    policy_since: int = 0
    retention_ms: int = 0
    expiry_from: int = 0
    lease_ms: int = 0
    clock_steps: list[tuple[int, int]] = field(default_factory=list)
    """The time after each leap, and its size."""
    credentials: dict[str, tuple[str, int]] = field(default_factory=dict)
    """By public key: a job and a ticket. Some of those attempts have ended."""
    erased: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """By tenant: the latest request that erased anything of it, a prompt, and all of it."""
    purged: dict[str, int] = field(default_factory=dict)
    """By worker: the latest request for which it has dropped its copies."""
    pools: dict[str, PoolState] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    prefetches: dict[str, Prefetch] = field(default_factory=dict)
    """By queued job, the oldest order first."""

    @property
    def parameters(self) -> Parameters:
        return RELEASED.get(self.policy, CURRENT)

    def readers_of(self, job: Job) -> tuple[str, ...]:
        """The workers that may fetch its files."""
        if job.phase == "running":
            return job.attempts[-1].placed.workers
        return (prefetch.worker,) if (prefetch := self.prefetches.get(job.work.id)) else ()

    def needs_of(self, work: Work) -> Needs:
        needs = msgspec.structs.replace(
            self.needs[work.needs], memory=work.memory, cpus=work.cpus, host_memory=work.host_memory
        )
        if gang := work.gang:
            return msgspec.structs.replace(
                needs,
                gpus=gang.size,
                same_host=gang.same_host,
                processes=int(gang.one_process),
                mixed_models=gang.size > 1 and not gang.one_model,
            )
        return needs
