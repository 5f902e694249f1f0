"""All that one epoch of the coordinator does with its bucket, behind one object."""

import contextlib
import functools
import time
from collections.abc import Callable

from moorage.coordinator.bucket.calls import BucketCalls
from moorage.coordinator.bucket.counting import Counting
from moorage.coordinator.bucket.joining import join
from moorage.coordinator.bucket.reading import ServedFiles, ServedHistory
from moorage.coordinator.bucket.sweep import BucketSweep
from moorage.coordinator.bucket.transfers import BucketTransfers
from moorage.coordinator.bucket.upkeep import Upkeep, send_checkpoints
from moorage.coordinator.bucket.waiting import Waiting
from moorage.coordinator.bucket.watching import Watch
from moorage.coordinator.cycle import Coordinator
from moorage.coordinator.upkeep.retention import oldest_object
from moorage.store.backend import StoreConnection
from moorage.store.bucket.catalog import choice_of
from moorage.store.bucket.s3 import Bucket
from moorage.store.errors import BucketError
from moorage.store.ledger import Ledger
from moorage.store.payload_lock import is_pinned, is_pinned_in_store
from moorage.store.postgres.writer import PostgresWriter
from moorage.store.signing.signer import HeadSigner
from moorage.store.tables.job_output import OutputStore
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import Home
from moorage_protocol.wire.transfer_messages import Reply

_RESUMING_SECONDS, _LAST_SECONDS = 5.0, 2.0
_TIDY_SECONDS, _ASK_SECONDS, _SWEEP_SECONDS = 60.0, 1.0, 0.1


class BucketService:
    def __init__(
        self, db: StoreConnection, home: Home, bucket: Bucket, pause: Callable[[], None]
    ) -> None:
        self._home, self._bucket, self._pause, self._calls = home, bucket, pause, BucketCalls()
        self._heard: dict[str, float] = {}
        choice = choice_of(db)
        assert choice
        self._counting = Counting(db, bucket, self._calls, choice)
        self.files = ServedFiles(
            home.payloads, db, bucket, self._calls, self._heard, self._counting
        )
        self.history = ServedHistory(home.history, bucket, self._calls)
        self.history.wait = Waiting(pause).blocking
        pinned = functools.partial(is_pinned, home.payloads)
        if isinstance(db, PostgresWriter):
            pinned = functools.partial(is_pinned_in_store, db)
        self._upkeep = Upkeep(self.files, home, self._calls, pinned)
        self._watch = Watch(bucket, self._calls, choice)
        self._tidy_at = self._ask_at = self._sweep_at = 0.0

    def transfers(
        self, ledger: Ledger, wake: Callable[[], None], answer: Callable[[bytes, Reply], None]
    ) -> BucketTransfers:
        """`wake` ends the coordinator's wait for messages, from any thread."""
        self._calls.wake = wake
        return BucketTransfers(ledger, self.files, self._calls, self._watch, self._heard, answer)

    def begin_serving(self, ledger: Ledger, signer: HeadSigner) -> None:
        """Once the coordinator has logged its settings."""
        self.history.wait, self._signer = None, signer
        self._lease_seconds = ledger.cluster.state.lease_ms / 1000
        ledger.bucket = str(self._bucket.url), ""
        self._hash_resumed_output(ledger.output)
        self._sweep = BucketSweep(ledger, self.files, self._calls, self._heard, time.monotonic())

    def _hash_resumed_output(self, output: OutputStore) -> None:
        """An attempt that has ended meanwhile reports at once, and its digests cannot wait then."""
        began = time.monotonic()
        while output.is_resuming and time.monotonic() < began + _RESUMING_SECONDS:
            output.hash_some()
            self._pause()
            time.sleep(0.001 * bool(self._calls.running))
            self._calls.settle()
            if self._calls.sound_since > began:
                break

    def step(self, coordinator: Coordinator, now: float) -> None:
        """Within a cycle."""
        if self._calls.settle() or now >= self._ask_at:
            self._ask_at = now + _ASK_SECONDS
            coordinator.answer_again()
        self._watch.step(now)
        coordinator.ledger.bucket = str(self._bucket.url), self._watch.problem
        if now >= self._sweep_at and self._counting.is_latest:
            self._sweep_at, state = now + _SWEEP_SECONDS, coordinator.ledger.cluster.state
            self._sweep.step(now, oldest_object(state, coordinator.clock.earliest_ms))

    def after_commit(self, now: float) -> None:
        self._upkeep.after_commit(now, self._signer.signed)
        self._counting.after_commit(now, self._lease_seconds)
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_SECONDS
            self.history.drop_unused()

    def send_last(self) -> None:
        """At a clean stop."""

        def send() -> None:
            send_checkpoints(self._bucket, self._home)
            self._counting.write()

        with contextlib.suppress(BucketError, OSError):  # The next start here does both.
            Waiting(lambda: None).blocking(send, _LAST_SECONDS)

    def close(self) -> None:
        self._calls.close()


async def open_bucket(
    db: StoreConnection, home: Home, config: CoordinatorConfig, pause: Callable[[], None]
) -> BucketService | None:
    bucket = await join(db, home, config, Waiting(pause))
    return BucketService(db, home, bucket, pause) if bucket else None
