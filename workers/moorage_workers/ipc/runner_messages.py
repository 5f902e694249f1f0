"""What a worker and its runner say to each other: length-prefixed messages on a socket.

Several jobs may be sent ahead. The runner starts one only after reading its ticket from a second
socket, from which the worker can read too. A ticket goes to exactly one of them, so the worker can
take jobs back from a runner that is busy, and knows which job a dead one had started.

After each job the runner writes a marker to its stdout and stderr, and then its `Result`.
"""

import struct
from typing import Literal

import msgspec

from moorage_protocol.capabilities.device_profile import DeviceProfile
from moorage_protocol.capabilities.kernel_program import Target
from moorage_protocol.model.work import Ending, Ref, SessionTerms, Stage
from moorage_protocol.record import Count, Name, Record
from moorage_protocol.wire.messages import Dependency, Drift, Inline, Restore, Stored

Action = Literal["run", "open", "call", "park", "park_if_whole", "name_background_work"]
"""A function job is run. The others are done to a session, which has a runner to itself."""

PRELOADED = ("numpy", "pandas", "torch", "torch._dynamo", "cupy", "jax", "transformers")
"""Slow to import, and safe to fork afterwards."""

MOST_FILES = 8
"""That come with one write to a runner."""
TICKET = struct.Struct("<Q")
_length = TICKET.unpack_from
_encode = msgspec.msgpack.Encoder().encode


class GangPosition(Record, frozen=True):
    """A runner's place in a gang. Such a runner takes one job."""

    rank: int
    world_size: int
    device: int
    """Its own, among those that it sees."""


class Folders(Record, frozen=True):
    payloads: bytes
    scratch: bytes
    kernels: bytes
    cache: bytes
    spill: bytes
    is_uploaded: bool = False
    """Its worker sends on what it writes, and deletes a background checkpoint's files then."""
    is_trusted: bool = False
    """Its worker takes its word for the digest of what it writes."""


class Setup(Record, frozen=True, tag=True):
    worker: str
    host: str
    profile: DeviceProfile
    gpu: bool
    simulated: bool
    folders: Folders
    marker: bytes
    target: Target | None
    position: GangPosition | None = None
    located: tuple[bytes, ...] = ()
    """Where this host has each root of its jobs' code."""
    secrets: tuple[bytes, ...] = ()
    directory: bytes = b""
    """In place of its jobs' own."""


class Run(Record, frozen=True, tag=True):
    ticket: int
    job: str
    attempt: int
    input: Ref
    data: bytes | None
    arrived: float
    """On the host's monotonic clock."""
    budget: int
    """How many bytes the runner's resident objects may take."""
    resident: str = ""
    dependencies: tuple[Dependency, ...] = ()
    snapshot: bytes = b""
    """The folder of its unpacked code."""
    action: Action = "run"
    terms: SessionTerms | None = None
    restore: Restore | None = None
    inode: int = 0
    """Of its input's file, if that has just been found to match its digest, and was sent along."""
    restarts: int = 0
    retry_on: tuple[str, ...] = ()
    code: str = ""
    """This and the rest are given only for a session."""
    timeout_ms: int = 0
    once: bool = False


class More(Record, frozen=True, tag=True):
    """Runs that are like the one before, but for their tickets, jobs, inputs and data."""

    runs: list[tuple[int, str, Ref, bytes | None]]


class Ready(Record, frozen=True, tag=True):
    pass


class Saving(Record, frozen=True, tag=True):
    """The time until its next result, or until this comes with `done`, is no call's."""

    done: bool = False


class Saved(Record, frozen=True, tag=True):
    step: Count
    checkpoint: Ref
    stored: Stored
    of_held: bool = False
    """It belongs to the last of the results that are held."""


class Progress(Record, frozen=True, tag=True):
    stage: Stage
    step: Count
    timeout_ms: Count
    """For this part of opening a session."""


class Loading(Record, frozen=True, tag=True):
    """The job loads a resident object, which is no part of the memory that it declared."""


class Yielded(Record, frozen=True, tag=True):
    """The next bytes of what its generator has yielded."""

    data: bytes


class Outdated(Record, frozen=True, tag=True):
    """It has imported another version of the next job's code. That job has not started."""


class Imported(Record, frozen=True, tag=True):
    """A job has imported these of the libraries that a template may."""

    modules: tuple[Name, ...]


class Result(Record, frozen=True, tag=True):
    """Bounded as the messages made from it are, or a job could get its worker refused."""

    ending: Ending
    data: Inline = None
    residents: tuple[tuple[Name, Count], ...] = ()
    spent: bool = False
    """The runner is unfit for more work, and takes no other ticket."""
    held: bool = False
    """It should wait for the checkpoint that comes with a later call, or by itself."""
    stored: Stored | None = None
    sketch: Inline = None
    drift: Drift = 0.0
    draft: Name = ""
    """The file or buffer with its result, which the worker is to hash, sync and name."""


class Preload(Record, frozen=True, tag=True):
    """To a template. Its messages are datagrams."""

    modules: tuple[str, ...]


class Fork(Record, frozen=True, tag=True):
    """With the descriptors of a sandbox, and then a runner's two sockets."""


class Preloaded(Record, frozen=True):
    names: tuple[str, ...]
    """Of the top-level modules that the libraries have brought."""
    unfit: str = ""
    """A library that left it unfit to fork. It has ended."""
    path: tuple[bytes, ...] = ()
    """The folders that it imports from."""


def pack(message: Record) -> bytes:
    body = _encode(message)
    return TICKET.pack(len(body)) + body


def take_messages(buffer: bytearray) -> list[bytearray]:
    """Remove the whole messages at the start of `buffer`."""
    bodies, at, size, head = [], 0, len(buffer), TICKET.size
    while (start := at + head) <= size and (end := start + _length(buffer, at)[0]) <= size:
        bodies.append(buffer[start:end])
        at = end
    del buffer[:at]
    return bodies
