"""The numbers and switches of a policy. The defaults are those of the current one."""

import math
from dataclasses import dataclass, replace

from moorage_protocol.model.views import WorkerPhase


@dataclass(slots=True)
class Parameters:
    call_window: int = 1024
    """How many calls a session's worker may hold."""
    short_us: int = 50_000
    """A function that takes fewer microseconds than this is short, and may be queued ahead."""
    strikes: float = 3
    """A worker is quarantined after so many faults that were its device's doing."""
    suspect_faults: float = 2
    """After so many faults in a row on a worker, retries go elsewhere."""
    most_crashes: float = 5
    most_buckets: float = 32
    """A tenant's further shapes of job are merged."""
    absent_kept: int = 10_000
    keeps_name: tuple[WorkerPhase, ...] = ("present", "rejoining", "leaving")
    """A restart of the coordinator must not let a replaced process oust its successor."""
    queues_by_tenant: bool = True
    times_shares: bool = False
    """Only a job that takes a worker whole is ever queued ahead, so needs its time known."""
    bounds_decisions: bool = True
    parks_across_host: bool = True
    requeues_at_shutdown: bool = True
    suspends: bool = True
    prefetches: bool = True
    counts_own_reservations: bool = True
    """What a gang has reserved of a host serves its other ranks there too."""


CURRENT = Parameters()
_SECOND = replace(
    CURRENT,
    short_us=10_000,
    most_buckets=math.inf,
    absent_kept=0,
    bounds_decisions=False,
    parks_across_host=False,
    requeues_at_shutdown=False,
    suspends=False,
    prefetches=False,
    counts_own_reservations=False,
)
_FIRST = replace(
    _SECOND,
    call_window=256,
    strikes=math.inf,
    suspect_faults=math.inf,
    most_crashes=math.inf,
    keeps_name=("present",),
    queues_by_tenant=False,
    times_shares=True,
)
RELEASED = {1: _FIRST, 2: _SECOND}
