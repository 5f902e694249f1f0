"""A worker's handle on one runner. `ipc.runner_messages` describes what passes between them."""

import contextlib
import functools
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from moorage_protocol.capabilities.device_profile import DeviceProfile
from moorage_protocol.capabilities.kernel_program import target_of
from moorage_protocol.model.process_spec import ProcessSpec, decode_launch
from moorage_protocol.model.views import ITEMS
from moorage_protocol.model.work import Ending, Ref
from moorage_protocol.wire.messages import Stored
from moorage_workers.ipc import runner_messages
from moorage_workers.ipc.channel import DONTWAIT, Channel
from moorage_workers.ipc.masking import masked, to_mask
from moorage_workers.isolation.entering import FIRST_DESCRIPTOR
from moorage_workers.isolation.spawn import Stream
from moorage_workers.worker import images
from moorage_workers.worker.attempt import LocalAttempt
from moorage_workers.worker.context import ProcessTerms, WorkerContext
from moorage_workers.worker.drivers.declared_files import with_inputs
from moorage_workers.worker.drivers.ranks import Part
from moorage_workers.worker.drivers.templates import Templates, kind_of
from moorage_workers.worker.drivers.workspace import Workspace
from moorage_workers.worker.job_processes import JobProcess

News = (
    runner_messages.Saving
    | runner_messages.Saved
    | runner_messages.Progress
    | runner_messages.Imported
)
_Told = (
    News
    | runner_messages.Ready
    | runner_messages.Loading
    | runner_messages.Yielded
    | runner_messages.Outdated
    | runner_messages.Result
)
_decode = msgspec.msgpack.Decoder(_Told).decode
_FALSE_STARTS = 3
_LONG_LINE = 5
_TINY_US = 200
"""Waking for each result of jobs that take fewer microseconds would cost more than they do."""
_GATHER_SECONDS = 0.002
"""A runner's socket holds only some 270 results, and then the runner waits."""
_MOST_DIGESTS = 1000
_FORGED = "its report names a file that it did not write"

Key = tuple[bytes, ProcessTerms]
"""The launch names the client."""
RETIRED: Key = (b"", ProcessTerms("", False))
"""No job has this key."""


def key_of(attempt: LocalAttempt) -> Key:
    return attempt.launch, ProcessTerms.of(attempt.dispatch)


def _files_of(checkpoint: Ref | None, stored: Stored | None) -> list[Ref | None]:
    if not stored:
        return [checkpoint]
    return [None if stored.data else checkpoint, *stored.new_packs, *stored.old_packs]


class Runner:
    def __init__(
        self,
        worker: WorkerContext,
        first: LocalAttempt,
        launch: ProcessSpec,
        on_end: Callable[["Runner", LocalAttempt, Ending, bytes | None], None],
        on_exit: Callable[["Runner", list[LocalAttempt]], None],
        part: Part | None = None,
        templates: Templates | None = None,
    ) -> None:
        """For the attempt `first`, and others like it.

        `on_exit` is given the attempts that had not started. Raises OSError.
        """
        self._worker, self._on_exit = worker, on_exit
        self._on_end = functools.partial(on_end, self)
        self._session = first if first.dispatch.work.terms else None
        self._secrets = to_mask(value for _, value in first.dispatch.secrets)
        self._budget = 0
        self.key = key_of(first) if launch.is_shared and not part else RETIRED
        self._is_for_one_job = self.key is RETIRED and first.dispatch.work.kind == "function"
        self.launch = launch
        self.tenant, self.user = first.dispatch.work.tenant, first.dispatch.work.submitter
        self.with_device = with_device = first.dispatch.hold != "host"
        self.workspace = workspace = Workspace(worker, first, launch)
        is_copied = workspace.private or launch.snapshot_path
        self._only_snapshot = first.snapshot if is_copied else None
        self._is_outdated = self._has_finished_one = self._has_changed_client = False
        self._is_tiny = False
        self.attempts: deque[LocalAttempt] = deque()
        self.residents: tuple[tuple[str, int], ...] = ()
        self.used = time.monotonic()
        self.ending = False
        self.ready = False
        self.on_news: Callable[[News], None] = lambda _: None
        self._marker = os.urandom(16)
        self._markers = {1: 0, 2: 0}
        """By how many jobs each stream is ahead of the results."""
        self._last_words = b""
        self._streams_until = self._pace = 0.0
        """The second is how many seconds each of its latest jobs took, all told."""
        self._new_tickets = bytearray()
        self._tickets, self._ticket_queue = socket.socketpair()
        self._channel = Channel(worker.children.poller, self.read_results)
        theirs = self._channel.theirs
        self._python = os.fsdecode(launch.python) if launch.python else sys.executable
        descriptors = theirs.fileno(), self._ticket_queue.fileno()
        numbers = map(str, (FIRST_DESCRIPTOR, FIRST_DESCRIPTOR + 1))
        argv = [self._python, "-P", "-m", "moorage_workers.runner", *numbers]
        terms = ProcessTerms.of(first.dispatch)
        env = part.env if part else worker.environment(launch, terms)
        self._templates = templates
        self._kind = kind_of(worker, launch, terms)
        with theirs, contextlib.ExitStack() as undo:
            undo.callback(self._close)
            sandbox = worker.open_sandbox(first, workspace.start or launch.cwd)
            self.process = JobProcess(worker.processes, sandbox, self._current, self.read_results)
            undo.callback(self.process.close, comes_back=bool(self._session))
            if terms.cpus:
                self.process.limit(first)
            path = workspace.places.import_path
            if prefix := images.prefix(first, launch, sandbox):
                argv, self.process.prefix, templates = [*prefix, "python3", *argv[1:]], prefix, None
                env = env | {b"PYTHONPATH": os.fsencode(f"{first.environment}/moorage")}
                self._templates = None
            template = templates.choose(self._kind, launch, path) if templates else None
            fork, folders = template.fork if template else None, worker.children.folders
            program: Sequence[bytes | str] = argv
            if launch.outputs or launch.inputs or workspace.start:
                is_own = launch.starts_anywhere and not os.path.isdir(launch.cwd)
                first.folder = workspace.start or (workspace.own_folder() if is_own else launch.cwd)
                program, env = with_inputs(worker, first, sandbox, argv, env)
                fork, folders = None if program is not argv else fork, [first.folder]
            self.child = self.process.start(
                program, env, folders, self._output, self._exited, descriptors, fork
            )
            undo.pop_all()
        device = worker.device
        self._channel.put(
            runner_messages.Setup(
                worker.name,
                worker.host,
                device.profile if with_device or not device.gpu else DeviceProfile("numpy"),
                bool(worker.gpu) and with_device,
                device.simulated,
                worker.folders(sandbox),
                self._marker,
                target_of(device) if worker.gpu and with_device else None,
                part.position if part else None,
                workspace.places.located,
                self._secrets,
                workspace.start,
            )
        )
        self.flush()

    def _current(self) -> LocalAttempt | None:
        try:
            return self._session or self.attempts[0]
        except IndexError:
            return None

    def serves(self, attempt: LocalAttempt) -> bool:
        """As its client's own runner. One that has served several takes only its objects' jobs."""
        if self._has_changed_client and attempt.dispatch.work.resident not in dict(self.residents):
            return False
        return self.key == key_of(attempt)

    def adopt(self, attempt: LocalAttempt) -> None:
        if (key := key_of(attempt)) != self.key:
            self._has_changed_client |= decode_launch(attempt.launch).client != self.launch.client
            self.key = key

    def has_code_of(self, attempt: LocalAttempt) -> bool:
        """Or can change to it. The runner declines if it has imported a file that differs."""
        return self._only_snapshot in (None, attempt.snapshot)

    @property
    def resident_bytes(self) -> int:
        return 0 if self.child.is_frozen else sum(size for _, size in self.residents)

    @property
    def gathering(self) -> float:
        """For how many seconds to let results gather: a third of what its line will take."""
        if len(self.attempts) < _LONG_LINE or time.monotonic() > self._streams_until:
            return 0
        return min(len(self.attempts) * self._pace / 3, _GATHER_SECONDS)

    def give(self, attempt: LocalAttempt, budget: int) -> None:
        dispatch = attempt.dispatch
        work, self._budget = dispatch.work, budget
        if dispatch.files:
            self.process.sandbox.give(dispatch.files)
        is_new = attempt.action in ("run", "open") and not self.attempts
        if is_new and (work.cpus or work.memory or work.host_memory):
            self.process.limit(attempt)
            self.process.meter.baseline *= self._has_finished_one
        terms = () if attempt.action == "run" else (work.code, work.timeout_ms, not work.retries)
        self._channel.put(
            runner_messages.Run(
                dispatch.ticket,
                work.id,
                dispatch.attempt,
                work.input,
                dispatch.data,
                attempt.arrived,
                budget,
                work.resident,
                dispatch.dependencies,
                attempt.snapshot,
                attempt.action,
                work.terms,
                dispatch.restore if attempt.action == "open" else None,
                self._send_input(attempt),
                dispatch.restarts,
                work.retry_on,
                *terms,
            )
        )
        self._new_tickets += runner_messages.TICKET.pack(dispatch.ticket)
        self.attempts.append(attempt)

    def _send_input(self, attempt: LocalAttempt) -> int:
        """The inode of its file, if that is whole. Otherwise its runner will ask for it."""
        if attempt.checked and attempt.checked.done() and attempt.checked.result():
            with contextlib.suppress(OSError):
                file = self._worker.files.open_file(attempt.dispatch.work.input)
                inode = os.fstat(file.fileno()).st_ino
                self._channel.put_file(file)
                return inode
        return 0

    def give_more(self, attempts: list[LocalAttempt]) -> None:
        """They differ from the last that it was given only in their jobs' ids and inputs."""
        last, orders = self.attempts[-1], [attempt.dispatch for attempt in attempts]
        for attempt in attempts:
            attempt.launch, attempt.snapshot, attempt.action = (
                last.launch,
                last.snapshot,
                last.action,
            )
        runs = [(order.ticket, order.work.id, order.work.input, order.data) for order in orders]
        self._channel.put(runner_messages.More(runs))
        self._new_tickets += b"".join([runner_messages.TICKET.pack(run[0]) for run in runs])
        self.attempts += attempts

    def flush(self) -> None:
        """Send what `give` has gathered, as far as the runner takes it."""
        self._channel.flush()
        with contextlib.suppress(BlockingIOError):
            if self._new_tickets:
                del self._new_tickets[: self._tickets.send(self._new_tickets, DONTWAIT)]
        if self.ready and self.attempts and self.attempts[0].started is None:
            self.attempts[0].started = time.monotonic()

    def take_back(self) -> list[LocalAttempt]:
        """The attempts that have not started, in order. The runner will not start them."""
        size = len(self._new_tickets)
        self._new_tickets.clear()
        with contextlib.suppress(BlockingIOError):
            size += len(self._ticket_queue.recv(1 << 20, DONTWAIT))
        taken = [self.attempts.pop() for _ in range(size // runner_messages.TICKET.size)]
        for attempt in taken:
            attempt.started = None
        is_stranded = self.child.is_frozen and not (self.attempts or self._session)
        if taken and (self._is_for_one_job or is_stranded) and not self.ending:
            self.end(gently=False)
        return taken[::-1]

    def end(self, gently: bool) -> None:
        self.ending = True
        self.residents = ()
        self.child.stop(gently, self.attempts[0].grace if self.attempts else None)

    def _output(self, stream: Stream, data: bytes) -> None:
        if not self.ready:
            self._last_words = (self._last_words + data)[-4000:]
        if data == self._marker * (silent := len(data) // len(self._marker)):
            self._markers[stream] += silent
            return
        for count, text in enumerate(data.split(self._marker)):
            self._markers[stream] += count > 0
            if text and self._markers[stream] < len(self.attempts):
                ticket = self.attempts[self._markers[stream]].dispatch.ticket
                self._worker.link.output(ticket, stream, text, self._secrets)

    def read_results(self) -> None:
        began, before = self.attempts[0].started if self.attempts else None, len(self.attempts)
        self._read_messages()
        if (count := before - len(self.attempts)) > 0:
            self.used = now = time.monotonic()
            self._pace = (now - (began or now)) / count
            self._streams_until = now + 10 * _GATHER_SECONDS if self._is_tiny else 0

    def _read_messages(self) -> None:
        for message in self._channel.take(_decode):
            self.ready = True
            if type(message) is runner_messages.Result and self.attempts:
                self._finish(message)
            elif type(message) is runner_messages.Yielded and self.attempts:
                self._worker.link.output(self.attempts[0].dispatch.ticket, ITEMS, message.data)
            elif type(message) is runner_messages.Loading:
                self.process.extra_memory = self._budget
            elif type(message) is runner_messages.Saved and not self.process.has_written(
                _files_of(message.checkpoint, message.stored)
            ):
                self.end(gently=False)
            elif isinstance(message, News):
                if self._templates and type(message) is runner_messages.Imported:
                    self._templates.imported(self._kind, message.modules)
                self.on_news(message)
            elif type(message) is runner_messages.Outdated and self._has_finished_one:
                self._is_outdated = True
                self.end(gently=False)
            elif type(message) is not runner_messages.Ready:
                self.end(gently=False)

    def _finish(self, result: runner_messages.Result) -> None:
        markers = self._markers
        if not (markers[1] and markers[2]):
            self.child.read_output()  # Its markers were written before its result.
        markers[1] -= markers[1] > 0
        markers[2] -= markers[2] > 0
        attempt, process = self.attempts.popleft(), self.process
        if result.stored or result.ending.checkpoint or result.ending.outputs or not result.data:
            result = self._checked(attempt, result)
        attempt.result = None if attempt.stopping else result
        self._has_finished_one, self._is_tiny = True, result.ending.micros < _TINY_US
        if result.spent or (attempt.is_paused and not self._session):
            self.end(gently=False)
        elif not self.ending:
            self.residents = result.residents
        elif not self.attempts:  # It outlived SIGTERM, and need not sit out the grace period.
            with contextlib.suppress(OSError):
                self._tickets.shutdown(socket.SHUT_WR)
        if result.residents or process.extra_memory:
            process.extra_memory = self.resident_bytes
        if not (self.attempts or self._session):
            process.release_cpus()
            if len(process.sandbox.digests) > _MOST_DIGESTS:
                process.sandbox.digests.clear()
        ending = attempt.cut_short(time.monotonic()) if attempt.stopping else result.ending
        if attempt.paused_seconds and not attempt.stopping:
            micros = max(ending.micros - int(attempt.paused_seconds * 1e6), 0)
            ending = msgspec.structs.replace(ending, micros=micros)
        if process.meter.tally:
            ending = process.measured(attempt, ending)
        self._on_end(attempt, ending, None if attempt.stopping else result.data)

    def _checked(
        self, attempt: LocalAttempt, result: runner_messages.Result
    ) -> runner_messages.Result:
        """No report may name a file of another job's."""
        ending, sandbox = result.ending, self.process.sandbox
        payload = None if result.data else ending.payload
        is_own = self.process.has_written([payload, *_files_of(ending.checkpoint, result.stored)])
        is_given = result.draft in sandbox.drafts or result.draft in sandbox.buffers
        if not is_own or ending.outputs or (result.draft and (self._session or not is_given)):
            crash = Ending("crashed", ending.micros, detail=_FORGED)
            return runner_messages.Result(crash, spent=True)
        if result.draft and not attempt.stopping:
            sandbox.drafts.discard(result.draft)
        if payload:
            sandbox.digests.discard(payload.digest)
        if attempt.action == "call":
            sandbox.digests.discard(attempt.dispatch.work.input.digest)
        return result

    def _exited(self) -> None:
        told_to_end, self.ending = self.ending, True
        self.read_results()
        unstarted = self.take_back()
        if self._is_outdated and self.attempts and not self.attempts[0].stopping:
            unstarted.insert(0, self.attempts.popleft())
            unstarted[0].started = None
        self._close()
        self.process.close(comes_back=bool(self._session))
        for attempt in self.attempts:
            crash = Ending(
                "crashed",
                attempt.micros(time.monotonic()),
                None,
                self.child.returncode,
                self.child.cause,
            )
            ending = attempt.cut_short(time.monotonic()) if attempt.stopping else crash
            self._on_end(attempt, self.process.measured(attempt, ending), None)
        if unstarted and not self.ready and not told_to_end:
            first = unstarted[0]
            first.false_starts += 1
            if self.child.returncode >= 0 or first.false_starts >= _FALSE_STARTS:
                said = masked(self._last_words, self._secrets).decode(errors="replace")
                ending, data = self._worker.unstartable(
                    self.child.problem
                    or f"{self._python} could not start a runner ({self.child.cause}). It needs "
                    f"Moorage installed.\n{said}",
                )
                self._on_end(unstarted.pop(0), ending, data)
        self._on_exit(self, unstarted)

    def _close(self) -> None:
        self.workspace.close()
        for end in (self._channel, self._tickets, self._ticket_queue):
            end.close()
