"""What the log says of pools and their nodes."""

from msgspec import Struct, field
from msgspec.structs import replace

from moorage_protocol.capabilities.matching import lacking, match
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.model.pools import NodePhase, Pool

_LEAST_PERCENT = 90
"""Of the memory that was declared. A driver and a kernel keep some."""


def shortfall(pool: Pool, report: Report) -> str:
    """What a worker has less of than its pool has declared."""
    offers, device = pool.offers, pool.offers.device
    needs = Needs(gpu=device.gpu or None, compute_capability=device.compute_capability)
    needs = replace(needs, labels=offers.labels)
    memory, host_memory = (n * _LEAST_PERCENT // 100 for n in (device.memory, offers.host_memory))
    return "; ".join(
        map(str, match(needs, report) + lacking(memory, offers.cpus, host_memory, report))
    )


class PoolState(Struct, omit_defaults=True):
    pool: Pool
    found: Report | None = None
    """What its latest worker in this epoch has reported, with the pool's own labels."""
    available: int = 0
    """The most memory that one with that report has had free."""
    is_removed: bool = False
    """From the settings. It stays until its last node has ended."""
    failures: int = 0
    """Since a job last succeeded on it, or an hour passed without one."""
    until: int = 0
    problem: str = ""
    cost: float = 0.0
    """Of its nodes that have ended."""

    def failures_at(self, time: int) -> int:
        return self.failures if time < self.until + 3_600_000 else 0

    @property
    def most(self) -> int:
        return 0 if self.is_removed else self.pool.most


class Node(Struct, omit_defaults=True):
    pool: str
    ordered: int
    price: float
    job: str = ""
    phase: NodePhase = "starting"
    workers: list[str] = field(default_factory=list)
    """All that have ever joined."""
    joined: int = 0
    """When the last of them did."""
    active: int = 0
    """When one of them last joined, or ended an attempt."""
    why: str = ""
    """It was drained for this."""
    problem: str = ""
    """Why it is still there, though it is released."""

    @property
    def is_wanted(self) -> bool:
        return self.phase in ("starting", "ready")

    def cost(self, now: int) -> float:
        return self.price * (now - self.ordered) / 3_600_000
