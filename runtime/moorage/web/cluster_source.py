"""Where the web process gets its answers: from a coordinator, or by reading a log."""

import contextlib
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import trio

from moorage.audit.offline import OfflineLog
from moorage.audit.offline_proofs import OfflineProofs
from moorage.audit.reports.usage import UsageQuery, usage
from moorage.client.connection.io_thread import ClientConnection
from moorage.errors import Unreachable, error_of
from moorage.store.errors import Damage
from moorage.store.reading.source import open_source
from moorage_protocol.host.state_dir import Home, lock_owner
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.wire import messages as m

log = logging.getLogger("moorage")
T = TypeVar("T")
PATIENCE_SECONDS = 5.0
"""How many seconds a question waits for a coordinator that is down or stuck."""


class ClusterSource(Protocol):
    @property
    def live(self) -> bool:
        """False while the answers come from a log. It turns true when a coordinator starts."""

    @property
    def path(self) -> Path | str:
        """The state directory, the log's file, its URL without a password, or TCP addresses."""

    async def ask(self, question: m.Request) -> m.Answer:
        """Raises an answer's problem as a client does, such as `UnknownJob`; or `Unreachable`."""


async def awaited(future: Future[T]) -> T:
    """The result of work on another thread, without taking a thread to wait for it."""
    done, token = trio.Event(), trio.lowlevel.current_trio_token()

    def wake(_: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    future.add_done_callback(wake)
    await done.wait()
    return future.result()


async def _ask(connection: ClientConnection, question: m.Request) -> m.Answer:
    future = Future[m.Answer]()
    connection.post(connection._ask, question, future)
    with trio.move_on_after(PATIENCE_SECONDS):
        if (answer := await awaited(future)).problem:
            raise error_of(answer.problem)
        return answer
    raise Unreachable(
        f"the coordinator {connection.endpoint} did not answer within {PATIENCE_SECONDS:.0f} s"
    )


class Recording:
    """A log, read without a coordinator."""

    live = False

    def __init__(self, path: Path | str) -> None:
        self.path = path
        self._thread = ThreadPoolExecutor(1, "moorage-log")  # SQLite keeps to one thread.
        self._log: OfflineLog | None = None
        self._opened = contextlib.ExitStack()
        self._damage: Damage | None = None
        """What stopped its replay. Each page would take as long to meet that again."""

    def open(self) -> None:
        """Blocks, and raises if it is no log. A damaged one is left to the verification."""
        try:
            self._thread.submit(lambda: self._opened_log().refresh()).result()
        except Damage as damage:
            log.warning("warning: the log is damaged, so only its verification shows: %s", damage)
            self._damage = damage

    def _read_apart(self, question: m.GetUsage | m.ProofRequest) -> m.Answer:
        """These take long, and other pages are not to wait for them."""
        with open_source(self.path) as source:
            if not isinstance(question, m.GetUsage):
                return OfflineProofs(source).ask(question)
            rows = usage(source, msgspec.msgpack.decode(question.query, type=UsageQuery))
            return m.Answer(0, usage=msgspec.msgpack.encode(rows))

    async def ask(self, question: m.Request) -> m.Answer:
        if self._damage:
            raise self._damage.with_traceback(None)
        if isinstance(question, m.GetUsage | m.ProofRequest):
            return await trio.to_thread.run_sync(self._read_apart, question, abandon_on_cancel=True)
        future = self._thread.submit(lambda: self._opened_log().ask(question))
        try:
            return await awaited(future)
        finally:
            future.cancel()

    def close(self) -> None:
        self._thread.submit(self._opened.close)

    def _opened_log(self) -> OfflineLog:
        self._log = self._log or OfflineLog(self._opened.enter_context(open_source(self.path)))
        return self._log


class Directory:
    """A state directory: its log until a coordinator runs there, and from then on only that."""

    def __init__(self, home: Home) -> None:
        self.path, self._home = home.path, home
        self._connection: ClientConnection | None = None
        self._recording = Recording(home.path)

    @property
    def live(self) -> bool:
        if self._connection is None and self._is_running:
            self._connection = ClientConnection(Endpoint(self._home))
            self._recording.close()
        return self._connection is not None

    @property
    def _is_running(self) -> bool:
        try:
            return lock_owner(self._home.coordinator_lock) is not None
        except PermissionError:  # An auditor may be let read the log, and no more.
            return False

    def open(self) -> None:
        """Waits a little in an empty directory, whose coordinator may be starting too."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.live:
            if self._home.has_log:
                return self._recording.open()
            if time.monotonic() > deadline:
                raise self._absent()
            time.sleep(0.05)
        return None

    def _absent(self) -> Unreachable:
        return Unreachable(
            f"no coordinator is running in {self.path}. Start one with `moorage up`."
        )

    async def reach(self) -> ClientConnection:
        """Waits out a restart, so that requests do not pile up for a coordinator that is gone."""
        with trio.move_on_after(PATIENCE_SECONDS if self.live else 0):
            while not self._is_running:  # noqa: ASYNC110  (A lock gives no notice.)
                await trio.sleep(0.05)
        if not (self._is_running and self.live):
            raise self._absent()
        assert self._connection
        if self._connection.failure:  # As when the directory has a new log.
            self._connection = ClientConnection(Endpoint(self._home))
        return self._connection

    async def ask(self, question: m.Request) -> m.Answer:
        if not self.live:
            return await self._recording.ask(question)
        return await _ask(await self.reach(), question)

    def close(self) -> None:
        self._recording.close()
        if self._connection:
            self._connection.wait_until_settled(1)  # The last cancellations.
            self._connection.close()


class Remote:
    """A cluster that is reached with a key. It need not be up yet."""

    live = True

    def __init__(self, endpoint: Endpoint, key_path: str) -> None:
        self.path, self._endpoint = ",".join(endpoint.addresses), endpoint
        self.variables = {"MOORAGE_KEY": key_path, "MOORAGE_DIR": str(endpoint.home.path)}
        """For a command that is to reach the same."""
        self._connection = ClientConnection(endpoint)

    @property
    def scope(self) -> str:
        """The tenant that its key is confined to, as far as the coordinator has said."""
        key = self._connection.protocol.key
        return key.scope if key else ""

    def open(self) -> None:
        """Raises if the key is refused."""
        connection = self._connection
        connection.wait_until(lambda: connection.is_answered, PATIENCE_SECONDS)
        if connection.failure:
            raise connection.failure

    async def reach(self) -> ClientConnection:
        """Waits out a short outage, so that requests do not pile up during a long one."""
        if self._connection.failure:
            self._connection = ClientConnection(self._endpoint)
        connection = self._connection
        with trio.move_on_after(PATIENCE_SECONDS):
            while not (connection.is_answered or connection.failure):  # noqa: ASYNC110
                await trio.sleep(0.05)
        if not connection.is_answered:
            raise Unreachable(str(connection.failure or f"no coordinator answers {self._endpoint}"))
        return connection

    async def ask(self, question: m.Request) -> m.Answer:
        return await _ask(await self.reach(), question)

    def close(self) -> None:
        self._connection.wait_until_settled(1)
        self._connection.close()
