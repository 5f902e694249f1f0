"""How much an attempt may use."""

from typing import NamedTuple

from moorage_protocol.format.units import show_bytes
from moorage_protocol.limits import GIB, MIB
from moorage_protocol.wire.messages import Dispatch
from moorage_workers.worker.context import WorkerContext

_INTERPRETER = 512 * MIB
_CUDA_CONTEXT = GIB
"""Nobody counts these in what they declare."""


class Limit(NamedTuple):
    stated: int = 0
    enforced: int = 0
    """With what a process needs besides. Zero is no limit."""

    def passed_by(self, size: int) -> tuple[str, str]:
        margin = show_bytes(self.enforced - self.stated)
        return show_bytes(self.stated), f"{show_bytes(size)}, past a margin of {margin}"


def memory_limits(worker: WorkerContext, dispatch: Dispatch, resident: int) -> tuple[Limit, Limit]:
    """On the host, and on the device. Without a real GPU, `memory` is the host's too."""
    work, plan = dispatch.work, worker.plan
    if work.traits.is_internal:  # Its amounts are Moorage's estimates.
        return Limit(), Limit()
    is_capped = dispatch.hold != "host" and (plan.memory_limit or (plan.gpu and plan.parts > 1))
    memory = work.memory or (worker.device.memory if is_capped else 0)
    resident = resident if work.memory or not plan.gpu else 0
    host, device = (work.host_memory, memory) if plan.gpu else (work.host_memory + memory, 0)
    if work.gang and work.gang.one_process:
        host *= work.gang.size
    copies = 2 if work.terms else 1  # A session's checkpoint is copied before it is written.
    return (
        Limit(host, host and copies * host + resident + _INTERPRETER),
        Limit(device, device and copies * device + resident + _CUDA_CONTEXT),
    )
