"""The fold of the log. A snapshot is this, encoded."""

import msgspec
from msgspec import Struct, field

from moorage_protocol.capabilities.matching import Miss
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.report import Report
from moorage_protocol.events import Offer, Placed
from moorage_protocol.views import WorkerPhase
from moorage_protocol.work import Ending, Phase, Resident, Work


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

    @property
    def rank(self) -> tuple[int, int, str]:
        """The order of the queue: higher priority first, then older."""
        return -self.work.priority, self.seq, self.work.id


def code_key(work: Work) -> str:
    return f"{work.code}/{work.tenant}"


class Worker(Struct, omit_defaults=True):
    offer: Offer
    phase: WorkerPhase
    available: int
    residents: tuple[Resident, ...] = ()
    stalled: bool = False
    """It has handed work back, and finished nothing since."""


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

    def needs_of(self, work: Work) -> Needs:
        return msgspec.structs.replace(
            self.needs[work.needs], memory=work.memory, cpus=work.cpus, host_memory=work.host_memory
        )
