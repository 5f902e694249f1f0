"""A client's socket, and the one thread that uses it."""

import contextlib
import functools
import os
import pwd
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import zmq

from moorage.client.code.project import Projects
from moorage.client.connection.gathering import Gathering, Repetition
from moorage.client.connection.protocol import ClientProtocol, Watcher
from moorage.client.connection.remote_payloads import RemoteFiles
from moorage.client.environments.pinned import Environments
from moorage.errors import (
    ClientClosed,
    Forbidden,
    error_of,
)
from moorage_protocol import codec
from moorage_protocol.capabilities.kernel_program import Target
from moorage_protocol.errors import Error
from moorage_protocol.fingerprints import Fingerprints
from moorage_protocol.ids import new_id
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.peer_sockets import PeerSocket, open_socket
from moorage_protocol.transport.poller import Waiter
from moorage_protocol.transport.sockets import Socket
from moorage_protocol.wire import frames, permissions
from moorage_protocol.wire import messages as m
from moorage_protocol.wire.channel import Channel

if TYPE_CHECKING:
    from moorage_protocol.sealing import Sealer

_REPORT_EVERY_SECONDS = 0.5
"""Reports of fetched results are gathered, since each costs the coordinator a write."""


_this_process = [os.getpid()]
"""Asking the system would cost a tenth of a submission."""
os.register_at_fork(after_in_child=lambda: _this_process.__setitem__(0, os.getpid()))


def current_user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid-{os.getuid()}"


class ClientConnection:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.home = endpoint, endpoint.home
        self.files = PayloadFiles(self.home.payloads)
        if not (uses_folder := endpoint.uses_folder):
            self.files = RemoteFiles(endpoint, self._check_transfer)
        self.user = endpoint.key.name if endpoint.key else current_user()
        self._socket: PeerSocket | None = None
        self.protocol = ClientProtocol(self.user, uses_folder)
        """Only the connection's thread may change this; others go through `post`."""
        self.id = os.urandom(12)
        self.projects = Projects()
        self.environments = Environments(
            lambda: [worker.report.python for worker in self.ask(m.GetWorkers()).workers]
        )
        self.fingerprints = Fingerprints(lambda ref: codec.loads(self.files.load(ref, None)))
        self.callbacks = ThreadPoolExecutor(1, "moorage-callbacks")
        self.readers = ThreadPoolExecutor(1, "moorage-reader")
        """Unpickles results, for a wait that must know whether they can be."""
        self.failure: Error | None = None
        """Why the connection has ended."""
        self.guard = threading.RLock()
        """That of its jobs, as futures."""
        self._changed = threading.Condition()
        # Re-entrant, since collecting an abandoned `map` posts a cancellation from anywhere.
        self._posting = threading.RLock()
        self._posted: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._gathering: Gathering | None = None
        """The last that was posted, if that is a range which can still grow."""
        self._asked: set[Future[m.Answer]] = set()
        self._rung = self._is_awaiting = False
        self._pid = os.getpid()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name="moorage-client", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        return _this_process[0] != self._pid

    @property
    def was_turned_away(self) -> bool:
        return bool(self._socket and self._socket.was_turned_away)

    @property
    def is_answered(self) -> bool:
        """Whether a coordinator has been heard from lately."""
        return self.protocol.connection.is_answered(time.monotonic()) and not self.failure

    @functools.cached_property
    def _sealer(self) -> "Sealer":
        from moorage_protocol.sealing import Sealer  # Few clients need it, and it is slow to load.

        return Sealer(self.protocol.sealing_key)

    def seal(self, value: bytes, tenant: str, secret: str = "") -> bytes:
        from moorage_protocol.sealing import purpose

        return self._sealer.seal(value, purpose(tenant, secret))

    def _check_transfer(self) -> None:
        """A closed client may still fetch a result, but no longer waits for a coordinator."""
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def post(self, action: Callable[..., None], *args: Any, in_stream: bool = False) -> None:
        """Have the connection's thread call `action`.

        While that awaits acknowledgements, what is `in_stream` gathers until the next one wakes it.
        """
        if self.is_inherited:
            raise ClientClosed("a client does not survive a fork. Call moorage.connect() again.")
        with self._posting:
            if self.failure:
                raise type(self.failure)(*self.failure.args)
            self._gathering = None
            self._posted.append((action, args))
            if not self._rung and not (in_stream and self._is_awaiting):
                os.eventfd_write(self._bell, 1)
                self._rung = True

    def post_job(self, job: Repetition, watcher: Watcher) -> None:
        """Gives the watcher its id. The job joins those before it only if they still wait."""
        template, own = job.template, job.own
        if not (self.failure or self.is_inherited):
            with self._posting:
                last = self._gathering
                if last and last.template is template and last.add(own, watcher):
                    return
        (last := Gathering(template)).add(own, watcher)
        with self._posting:
            self.post(self._send_gathered, last, in_stream=True)
            # The garbage collector may have posted something behind it.
            self._gathering = last if self._posted[-1][1] == (last,) else None

    def _send_gathered(self, jobs: Gathering) -> None:
        self.protocol.submit(jobs.message(), jobs.template.needs, *jobs.watchers)

    def open_channel(self, opening: m.Opening) -> Channel:
        def wake() -> None:
            with contextlib.suppress(Error):
                self.post(lambda: None)

        channel = Channel(new_id(), wake, opening)
        self.post(self.protocol.channels.__setitem__, channel.id, channel)
        return channel

    def tell(self, message: m.Message) -> None:
        if why := permissions.objection(self.protocol.key, message):
            raise Forbidden(why)
        self.post(self.protocol.connection.send, message)

    def ask(self, question: m.Request, timeout: float | None = None) -> m.Answer:
        """Waits through a restart of the coordinator."""
        future: Future[m.Answer] = Future()
        self.post(self._ask, question, future)
        if (answer := future.result(timeout)).problem:
            raise error_of(answer.problem)
        return answer

    def _ask(self, question: m.Request, future: Future[m.Answer]) -> None:
        def answered(answer: m.Answer) -> None:
            self._asked.remove(future)
            future.set_result(answer)

        self._asked.add(future)
        self.protocol.ask(question, answered)

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """False after `timeout`. Also returns when the connection has ended."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: condition() or self.failure, timeout))

    def targets(self) -> tuple[Target, ...]:
        """The kinds of GPU in the fleet. Only the first call waits for the coordinator."""
        if self.protocol.targets is None:
            self.post(self.protocol.watch_targets)
        self.wait_until(lambda: self.protocol.targets is not None)
        return self.protocol.targets or ()

    def watchers(self) -> list[Watcher]:
        with self._changed:
            return [watcher for group in self.protocol.watchers.values() for watcher in group]

    def wait_until_settled(self, timeout: float | None = None) -> bool:
        """Until the coordinator has all that was posted so far on its disk."""
        reached: list[bool] = []
        with contextlib.suppress(Error):
            self.post(reached.append, True)
        return self.wait_until(lambda: reached and self.protocol.is_settled, timeout)

    def wait_for_callbacks(self) -> None:
        if not threading.current_thread().name.startswith("moorage-callbacks"):
            with contextlib.suppress(RuntimeError):  # They have been shut down.
                self.callbacks.submit(int).result()

    def report_fetched(self) -> None:
        """Before closing. If this fails, those results are only kept for longer."""
        protocol = self.protocol
        if self.is_answered and (protocol.fetched or not protocol.connection.is_settled):
            with contextlib.suppress(Error):
                self.post(protocol.report_fetched)
            self.wait_until(lambda: not protocol.fetched and protocol.connection.is_settled, 1)

    def close(self, why: Error | None = None) -> None:
        with self._posting:
            if not self.failure:
                self.failure = why or ClientClosed(
                    "the client is closed. Accepted jobs go on: find them with client.job(id)."
                )
                os.eventfd_write(self._bell, 1)
        self._thread.join()
        self.projects.close()

    def _run(self) -> None:
        context: zmq.Context[Socket] = zmq.Context()
        try:
            self._socket = open_socket(context, self.endpoint, frames.CLIENT + new_id().encode())
            with contextlib.closing(self._socket), (waiter := Waiter()).poll:
                self._serve(self._socket, waiter)
        except Exception as error:
            with self._posting:
                self.failure = error if isinstance(error, Error) else Error(f"client: {error!r}")
        finally:
            context.destroy()
            self._abandon()

    def _serve(self, socket: PeerSocket, waiter: Waiter) -> None:
        protocol, poll, report_at = self.protocol, waiter.poll, 0.0
        is_a_jobs = self.endpoint.is_a_jobs
        poll.register(self._bell, select.EPOLLIN)
        poll.register(socket.descriptor, select.EPOLLIN)
        while not self.failure:
            if self._rung or self._posted:
                waiter.expect()
                with self._changed:
                    self._take_posted()
            now = time.monotonic()
            if (protocol.fetched or is_a_jobs) and now >= report_at:
                report_at = now + _REPORT_EVERY_SECONDS
                with self._changed:
                    protocol.report_fetched()
                    if is_a_jobs:
                        protocol.report_awaited()
            if protocol.channels:
                protocol.relay(now)
            for frame in protocol.connection.flush(now):
                socket.send(frame)
            if (received := socket.receive()) is not None:
                with self._changed:
                    protocol.receive(received)
                    self._changed.notify_all()
                continue
            with self._posting:
                self._is_awaiting = protocol.connection.in_flight > 1
                is_idle = self._is_awaiting or not self._posted
            if is_idle:
                waiter.wait(protocol.connection.due - time.monotonic())

    def _take_posted(self) -> None:
        with self._posting:
            if self._rung:
                self._rung = False
                os.eventfd_read(self._bell)
            posted, self._posted, self._gathering = self._posted, deque(), None
        for action, args in posted:
            action(*args)
        self._changed.notify_all()

    def _abandon(self) -> None:
        """Nobody is left waiting for what will not come."""
        assert self.failure
        with self._changed:
            self._take_posted()
            for watchers in self.protocol.watchers.values():
                for watcher in watchers:
                    watcher._note_abandoned(self.failure)
            for future in self._asked:
                future.set_exception(self.failure)
            self.protocol.watchers.clear()
            self._changed.notify_all()
        for channel in self.protocol.channels.values():
            channel.close(str(self.failure))
        os.close(self._bell)
        self.callbacks.shutdown(wait=False)
        self.readers.shutdown(wait=False)
