"""Following a log in PostgreSQL until its lease is free, and then taking that."""

import contextlib
import hashlib
import logging
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

import trio

from moorage.coordinator.bucket.standby_copies import StandbyCopies
from moorage.store.follower import Follower
from moorage.store.postgres import lease, schema, shared_dir
from moorage.store.postgres.pipeline import Pipeline, StoreLost, TurnedAway
from moorage.store.postgres.reader import PostgresReader
from moorage.store.postgres.writer import PostgresWriter
from moorage.store.snapshots import Position
from moorage_protocol.errors import Error
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.liveness import Condition
from moorage_protocol.host.state_dir import Home
from moorage_protocol.model.events import FORMAT
from moorage_protocol.transport.addresses import host_and_port, is_wildcard

log = logging.getLogger("moorage")

_POLL_SECONDS = 0.2
_PRECEDENCE_SECONDS = 1.0
"""After the database was away, the coordinator that served has this long to come back first."""
_LOADING_SECONDS = 60.0
"""How long the database may take over a snapshot, or over counting the index."""
_LONGEST_START_SECONDS = 600.0


def _owner(home: Home) -> str:
    """Names the directory's lock, whose holder knows that no earlier one is alive."""
    lock, boot = home.coordinator_lock.stat(), Path("/proc/sys/kernel/random/boot_id")
    kernel = boot.read_text() if boot.exists() else os.urandom(16)
    return hashlib.sha256(repr((kernel, lock.st_dev, lock.st_ino)).encode()).hexdigest()[:32]


def _check_address(listen: str) -> None:
    """Or the mistake would show only at a failover. The port may be the active one's till then."""
    if not listen or is_wildcard(listen):
        return
    host, _ = host_and_port(listen)
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError as error:
        raise Error(
            f"cannot listen on {listen}: {error.strerror}. Give an address of this host."
        ) from None


class Standby:
    def __init__(
        self, home: Home, config: CoordinatorConfig, beat: Callable[[Condition], None]
    ) -> None:
        self._home, self._config, self._beat = home, config, beat
        self._owner, self._name = _owner(home), f"{socket.gethostname()}:{home.path}"
        self._follower = Follower()
        self._copies = StandbyCopies(home, config)
        self._said = ""
        self._allowance = 0.0
        """Added to the first term, after a start that took too long for it."""

    async def attach(self) -> None:
        """Waits for the database. Raises if it or the directories are not what was meant."""
        _check_address(self._config.listen)
        while True:
            try:
                with contextlib.closing(await self._connect()) as pipeline:
                    return shared_dir.attach(
                        pipeline, self._home, self._config.shared, self._config.objects
                    )
            except TurnedAway:
                raise
            except StoreLost as error:
                await self._bear(error)

    async def take_over(self) -> tuple[PostgresWriter, Position | None]:
        """Waits for the lease, through any trouble with the database that may pass."""
        delay = 0.0
        while True:
            try:
                with contextlib.ExitStack() as stack:
                    pipeline = stack.enter_context(contextlib.closing(await self._connect()))
                    taken = await self._follow(pipeline, time.monotonic() + delay)
                    stack.pop_all()
                    return taken
            except StoreLost as error:
                delay = _PRECEDENCE_SECONDS
                await self._bear(error)

    async def _bear(self, error: StoreLost) -> None:
        self._say(logging.ERROR, f"{error}. Trying again.")
        await trio.sleep(_POLL_SECONDS)

    def start_failed(self, seconds: float) -> None:
        """Or a state that takes longer than a term to load and save would never be served."""
        if seconds > self._config.failover_after / 2:
            self._allowance = min(max(2 * seconds, self._allowance), _LONGEST_START_SECONDS)

    def started(self, db: PostgresWriter) -> None:
        if self._allowance:
            self._allowance = 0.0
            db.lease.set_term(self._config.failover_after)

    async def _connect(self) -> Pipeline:
        async def keep_beating() -> None:
            while True:
                self._beat("waiting")
                await trio.sleep(_POLL_SECONDS)

        config = self._config
        found: Pipeline | Exception
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_beating)
            try:
                found = await trio.to_thread.run_sync(
                    Pipeline, config.store, max(config.failover_after, 2), abandon_on_cancel=True
                )
            except Exception as error:  # Raised in here, it would come out in a group.
                found = error
            nursery.cancel_scope.cancel()
        if isinstance(found, Exception):
            raise found
        found.on_wait = lambda: self._beat("waiting")
        return found

    async def _follow(
        self, pipeline: Pipeline, not_before: float
    ) -> tuple[PostgresWriter, Position | None]:
        shared_dir.check_tie(pipeline, self._home)
        reader, follower, patience = PostgresReader(pipeline), self._follower, pipeline.patience
        term = self._config.failover_after + self._allowance
        while True:
            holder = lease.holder(pipeline)
            pipeline.patience = patience if follower.position else _LOADING_SECONDS
            is_current = follower.catch_up(reader, _POLL_SECONDS)
            pipeline.patience = patience
            if holder and holder[0] != self._owner:
                self._say(logging.INFO, f"standing by for the coordinator at {holder[1]}")
                self._copies.refresh(reader)
            elif is_current and (
                time.monotonic() >= not_before or lease.was_last(pipeline, self._owner)
            ):
                mine = lease.Lease(pipeline, self._owner, self._name)
                if mine.take(term):
                    break
            self._beat("standby")
            await trio.sleep(min(_POLL_SECONDS, term / 10) if is_current else 0)
        if schema.ensure(pipeline).format < FORMAT:
            schema.define(pipeline)
        self._follower, self._said = Follower(), ""  # The ledger runs ahead of the store.
        return PostgresWriter(mine), follower.position

    def _say(self, level: int, words: str) -> None:
        if words != self._said:
            self._said = words
            log.log(level, "%s", words)
