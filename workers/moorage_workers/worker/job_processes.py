"""The processes that run jobs on this worker, each in its sandbox."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from moorage_protocol.model.work import Ending, Ref
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_protocol.transport import worker_requests
from moorage_workers.isolation.orders import Orders
from moorage_workers.isolation.sandboxes import Sandbox, Sandboxes
from moorage_workers.isolation.spawn import Child, Children, Fork, Stream
from moorage_workers.worker.attempt import LocalAttempt
from moorage_workers.worker.streams.input_pipe import InputPipe
from moorage_workers.worker.streams.terminal import Terminal
from moorage_workers.worker.usage.cpu_claims import CpuClaim
from moorage_workers.worker.usage.meter import Meter


class JobProcesses:
    def __init__(self, children: Children, sandboxes: Sandboxes, files: PayloadFiles) -> None:
        self.children, self.sandboxes, self.files = children, sandboxes, files
        self.socket_name = f"moorage-worker-{os.urandom(8).hex()}"
        self.by_token: dict[str, JobProcess] = {}
        """Other threads read this too."""
        self.has_new_limits = threading.Event()

    def of(self, ticket: int) -> "JobProcess | None":
        for process in self.by_token.values():
            if (attempt := process.current()) and attempt.dispatch.ticket == ticket:
                return process
        return None


class JobProcess:
    def __init__(
        self,
        processes: JobProcesses,
        sandbox: Sandbox,
        current: Callable[[], LocalAttempt | None],
        settle: Callable[[], None] = lambda: None,
    ) -> None:
        """`current` is the attempt that it runs. Any thread may call that, but it is sure to be up
        to date only after `settle`. The sandbox is closed with this.
        """
        self._processes, self.sandbox = processes, sandbox
        self.current, self.settle = current, settle
        self.meter = Meter()
        self.claim: CpuClaim | None = None
        self.child: Child | None = None
        self.orders: Orders | None = None
        self.prefix: list[str] = []
        """What a program's arguments are put after, to run where the job does."""
        self.stdin: Terminal | InputPipe | None = None
        self.extra_memory = 0
        """What it may hold besides the memory that its attempt declared: resident objects."""

    def limit(self, attempt: LocalAttempt) -> None:
        """Before an attempt starts that has declared CPUs or memory."""
        self.claim_cpus(attempt)
        self.meter.note_baseline()
        self._processes.has_new_limits.set()

    def claim_cpus(self, attempt: LocalAttempt) -> None:
        if (cpus := attempt.dispatch.work.cpus) and not self.claim:
            self.claim = CpuClaim(self._processes.sandboxes.scratch.root, cpus)
            if self.child:
                self.claim.pin(self.meter.refresh())

    def release_cpus(self) -> None:
        if claim := self.claim:
            self.claim = None
            claim.close()

    def start(
        self,
        argv: Sequence[bytes | str],
        env: Mapping[bytes, bytes],
        folders: Sequence[bytes],
        on_output: Callable[[Stream, bytes], None],
        on_exit: Callable[[], None],
        pass_fds: Sequence[int] = (),
        fork: Fork | None = None,
        stdin: int | None = None,
    ) -> Child:
        """Raises OSError."""
        processes, sandbox = self._processes, self.sandbox
        token = f"{processes.socket_name}:{sandbox.token}".encode()
        orders = sandbox.orders(argv, {**env, worker_requests.VARIABLE.encode(): token}, folders)
        if self.claim:
            orders = orders._replace(confinement=orders.confinement._replace(cpus=self.claim.cpus))
        processes.by_token[sandbox.token] = self
        self.orders = orders
        self.child = Child(processes.children, orders, on_output, on_exit, pass_fds, fork, stdin)
        self.meter.init = self.child.pid
        return self.child

    def has_written(self, refs: Iterable[Ref | None]) -> bool:
        """Or was given them. A job can put anything into its runner's report."""
        return all(ref.digest in self.sandbox.digests for ref in refs if ref)

    def measured(self, attempt: LocalAttempt, ending: Ending) -> Ending:
        """For an attempt that its process outlives."""
        usage = self.meter.end(attempt)
        return replace(ending, usage=usage) if usage else ending

    def measured_whole(self, attempt: LocalAttempt, ending: Ending) -> Ending:
        """For an attempt that had the process to itself, once that has ended."""
        assert self.child
        usage = self.meter.end_with(attempt, self.child.cpu_micros / 1e6, self.child.largest_bytes)
        return replace(ending, usage=usage)

    def close(self, comes_back: bool = False) -> None:
        processes, sandbox = self._processes, self.sandbox
        processes.by_token.pop(sandbox.token, None)
        self.meter.init = 0
        if self.stdin:
            self.stdin.job_has_ended()
        self.release_cpus()
        for draft in list(sandbox.drafts):
            with contextlib.suppress(OSError):
                processes.files.drop_draft(draft)
        for buffer in list(sandbox.buffers.values()):
            buffer.close()
        processes.sandboxes.close(sandbox, comes_back)
