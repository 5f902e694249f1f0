"""The coordinator as a process: its lock, socket and clock around a `Coordinator`."""

import contextlib
import functools
import gc
import logging
import os
import time
from collections.abc import Callable

import trio

from moorage.coordinator.bucket.service import BucketService, open_bucket
from moorage.coordinator.cycle import Coordinator
from moorage.coordinator.network.folder_transfers import FolderTransfers
from moorage.coordinator.network.listeners import Listeners
from moorage.coordinator.network.transfer_server import OpenTransfers
from moorage.coordinator.secret_files import read_or_make_secret
from moorage.coordinator.standby import Standby
from moorage.coordinator.upkeep.disk_space import DiskSpace
from moorage.coordinator.upkeep.retention import oldest_object
from moorage.coordinator.upkeep.sealing import Sealing
from moorage.coordinator.upkeep.signing import Signing, catch_up
from moorage.coordinator.upkeep.sweep import Sweep
from moorage.store import snapshots
from moorage.store.backend import StoreConnection
from moorage.store.errors import (
    BucketError,
    DamagedIndex,
    LogError,
    MissingSegment,
    SqliteError,
    SqliteUnusable,
)
from moorage.store.history.segment_file import check_present
from moorage.store.history.segments import History
from moorage.store.ledger import Ledger
from moorage.store.postgres.pipeline import StoreLost
from moorage.store.postgres.shared_dir import check_kind
from moorage.store.signing.signer import HeadSigner, key_path
from moorage.store.signing.signing_key import SigningKey
from moorage.store.snapshots import Position
from moorage.store.sqlite.database import open_for_writing
from moorage_protocol.errors import Error
from moorage_protocol.host.daemon_config import CoordinatorConfig, allow_many_files
from moorage_protocol.host.liveness import Condition, Heartbeat
from moorage_protocol.host.state_dir import Home, lock_owner, refuse_second_coordinator, take_lock
from moorage_protocol.model.events import Offer
from moorage_protocol.payloads.payload_store import PayloadFiles, sync_folder
from moorage_protocol.transport.trio_poller import until_told_to_stop

log = logging.getLogger("moorage")

_TICK_SECONDS = 0.1


def _times() -> tuple[float, int]:
    """Unlike the monotonic clock, the first runs while the host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME), time.time_ns() // 10**6


class _Server:
    def __init__(
        self, home: Home, config: CoordinatorConfig, space: DiskSpace, rebuild: bool
    ) -> None:
        self._home = home
        self._config = config
        self._space = space
        self._rebuild, self._is_loaded = rebuild, False
        self._heartbeat = Heartbeat(home, "coordinator")

    def _beat(self, condition: Condition = "waiting") -> None:
        self._heartbeat.beat(time.monotonic(), condition)

    def _is_dead(self, offer: Offer) -> bool:
        if offer.key:  # It came over TCP, so only its lease can tell.
            return False
        return lock_owner(self._home.worker_lock(offer.name)) != offer.incarnation

    def announce_stop(self) -> None:
        self._heartbeat.stop(time.monotonic())

    async def run(self) -> None:
        standby = Standby(self._home, self._config, self._beat) if self._config.store else None
        if standby:
            await standby.attach()
        # With a store and a bucket, the key may have yet to come from there.
        if not (standby and self._home.bucket.exists()) or self._config.signing_key:
            SigningKey(key_path(self._home, self._config))  # A standby must not find out late.
        said = ""
        while True:
            try:
                await (self._run_on_store(standby) if standby else self._run_on_file())
            except BucketError as error:
                if not error.may_pass:
                    raise
                if str(error) != said:
                    said = str(error)
                    log.error("%s. The coordinator cannot start without it, and waits.", error)
                self._beat()
                await trio.sleep(1)
            except DamagedIndex as error:
                log.error("%s. Making it again from the log.", error)
                self._rebuild = True
            except MissingSegment as error:
                if not self._is_loaded:
                    raise
                log.error("%s Starting again from the last commit.", error)
                self._beat()
                await trio.sleep(1)

    async def _run_on_file(self) -> None:
        try:
            with contextlib.closing(open_for_writing(self._home.log)) as db:
                await self._load_and_serve(
                    db, None, self._beat, lambda: sync_folder(self._home.path)
                )
        except SqliteUnusable as error:
            # Nothing of the failed batch was sent, and peers resend it in the next epoch.
            log.error("cannot write to %s: %s. Trying again.", self._home.log, error)
            self._space.shortage()
            for _ in range(2):
                self._beat()
                await trio.sleep(0.5)
        except SqliteError as error:
            raise LogError(f"{self._home.log} is damaged: {error}") from None

    async def _run_on_store(self, standby: Standby) -> None:
        db, followed = await standby.take_over()
        began: float | None = time.monotonic()

        def pause() -> None:
            self._beat()
            db.commit_if_due()

        def started() -> None:
            nonlocal began
            began = None
            standby.started(db)

        try:
            await self._load_and_serve(db, followed, pause, started)
        except StoreLost as error:
            # Whether the last commit was made is unknown, so the state is read anew.
            log.error("%s. No longer serving.", error)
            if began is not None:
                standby.start_failed(time.monotonic() - began)
        except (trio.Cancelled, Error):
            with contextlib.suppress(StoreLost):
                db.rollback()
                db.lease.release()
            raise
        finally:
            db.close()
        await trio.sleep(_TICK_SECONDS)

    async def _load_and_serve(
        self,
        db: StoreConnection,
        followed: Position | None,
        pause: Callable[[], None],
        started: Callable[[], None],
    ) -> None:
        self._is_loaded, home = False, self._home
        with contextlib.ExitStack() as stack:
            if bucket := await open_bucket(db, home, self._config, pause):
                stack.callback(bucket.close)
            files = bucket.files if bucket else PayloadFiles(home.payloads)
            history: History = bucket.history if bucket else home.history
            if self._rebuild:
                check_present(db, history, "events")
                snapshots.discard(db)
                self._rebuild = False
            ledger = Ledger(db, files, followed, pause, history)
            catch_up(ledger, pause)
            self._is_loaded = True
            await self._serve(ledger, bucket, started)

    async def _serve(
        self, ledger: Ledger, bucket: BucketService | None, started: Callable[[], None]
    ) -> None:
        head_signer = HeadSigner(self._home, self._config)
        transfers: OpenTransfers = functools.partial(
            FolderTransfers, PayloadFiles(self._home.payloads), self._config
        )
        if bucket:
            transfers = functools.partial(bucket.transfers, ledger)
        with contextlib.closing(Listeners(self._home, self._config, transfers)) as listeners:
            secret = read_or_make_secret(self._home.secrets_key, "set the secrets again")
            coordinator = Coordinator(
                ledger, self._config, self._is_dead, *_times(), head_signer.key, secret
            )
            if bucket:
                bucket.begin_serving(ledger, head_signer)
            started()
            signing = Signing(ledger, tree := coordinator.proofs.tree, head_signer)
            signing.step(time.monotonic())
            epoch = ledger.cluster.state.epoch
            log.info("coordinator ready in %s (epoch %d)", self._home.path, epoch)
            try:
                with contextlib.closing(Sealing(ledger, tree, self._home, self._config)) as sealing:
                    await self._run_cycles(coordinator, listeners, signing, sealing, bucket)
            except trio.Cancelled:
                with contextlib.suppress(SqliteError, StoreLost):  # The next start does both.
                    signing.sign(time.monotonic())
                    ledger.save_snapshot()
                if bucket:
                    bucket.send_last()
                raise

    async def _run_cycles(
        self,
        coordinator: Coordinator,
        listeners: Listeners,
        signing: Signing,
        sealing: Sealing,
        bucket: BucketService | None,
    ) -> None:
        ledger = coordinator.ledger
        suspect_until, tick_at, sweep = 0.0, 0.0, Sweep(ledger, self._home)
        while True:
            await listeners.poller.wait(
                0 if coordinator.is_busy or sealing.is_busy else _TICK_SECONDS
            )
            now = time.monotonic()
            if is_due := now >= tick_at:
                ledger.shortage = self._space.shortage()
            coordinator.begin(*_times())
            if listeners.let_in(coordinator):
                # A dying process closes its socket and its lock in either order.
                suspect_until, tick_at = now + 1, 0.0
            if now >= tick_at:
                tick_at = now + _TICK_SECONDS / 2
                if now < suspect_until:
                    coordinator.workers.bury_dead()
                coordinator.tick()
            if is_due or sealing.is_busy:
                sealing.step(now)
            if bucket:
                bucket.step(coordinator, now)
            logged = ledger.head.seq
            listeners.send(coordinator.commit())
            self._heartbeat.beat(now, "ready")
            if ledger.head.seq > logged:
                listeners.poller.expect()
            signing.step(now)
            if bucket:
                bucket.after_commit(now)
            if is_due:
                sweep.step(now, oldest_object(ledger.cluster.state, coordinator.clock.earliest_ms))


def serve(
    home: Home, config: CoordinatorConfig, parent: int | None = None, rebuild: bool = False
) -> None:
    """Coordinate until a signal comes, or the process `parent` ends."""
    home.prepare()
    home.token()  # Before the lock lets clients come, or one that is root could make it its own.
    if config.objects:
        home.bucket.touch(0o600)
    while not take_lock(home.coordinator_lock, str(os.getpid())):
        refuse_second_coordinator(home)
    check_kind(home, config.store, config.shared)
    allow_many_files()
    gc.freeze()
    gc.set_threshold(20_000)

    async def main(server: _Server) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.run)
            await until_told_to_stop(parent)
            server.announce_stop()
            nursery.cancel_scope.cancel()

    with contextlib.closing(DiskSpace(home, has_log=not config.store)) as space:
        trio.run(main, _Server(home, config, space, rebuild))
