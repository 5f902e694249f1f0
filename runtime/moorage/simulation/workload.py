"""What is submitted, and when. Times are microseconds from the first arrival."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.limits import GIB
from moorage_protocol.model.inference import Blocks
from moorage_protocol.model.work import Ref, Status, Work

TRACE_BLOCK = 512
NO_PAYLOAD = Ref("0" * 64, 0)


class HostSize(NamedTuple):
    """The defaults are those of a simulated host that is given none."""

    cpus: int = 64
    memory: int = 512 * GIB


USUAL_HOST = HostSize()


class Task(NamedTuple):
    """A job that runs for a known time."""

    arrival: int
    duration: int | None
    """None: until it is cancelled."""
    work: Work
    needs: Needs
    """The static ones."""
    status: Status = "succeeded"
    cancel_after: int | None = None
    """From its arrival."""


class ChatRequest(NamedTuple):
    """A turn of text generation."""

    arrival: int
    blocks: Blocks
    prompt_tokens: int
    reply_tokens: int


@dataclass(frozen=True)
class Workload:
    """Tasks or requests, in the order of their arrival."""

    tasks: Sequence[Task] = ()
    requests: Sequence[ChatRequest] = ()
    block_tokens: int = TRACE_BLOCK
    notes: list[str] = field(default_factory=list)
    """What was left out or assumed in making it."""
    host: HostSize | None = None
    """Only for the record of another scheduler: a host that any of its jobs fits on."""

    def __len__(self) -> int:
        return len(self.tasks) + len(self.requests)

    @property
    def span(self) -> int:
        return (self.tasks or self.requests)[-1].arrival


def made_up_work(id: str, name: str, needs: str) -> Work:
    """Without payloads. As a command it is never queued ahead; with retries it can be preempted."""
    return Work(id, "default", "trace", name, "", NO_PAYLOAD, needs, kind="command", retries=2)
