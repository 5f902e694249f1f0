"""The ways in which a query goes through a log. None of them writes to it."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from moorage.core.state.apply import apply
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Inconsistent
from moorage.store import event_log
from moorage.store.bucket.folders import CHECKPOINTS, names_in
from moorage.store.errors import Damage, LogError
from moorage.store.postgres import lease
from moorage.store.postgres.reader import PostgresReader
from moorage.store.reading.source import LogSource
from moorage.store.signing import signed_heads
from moorage_protocol.errors import InvalidValue
from moorage_protocol.host.state_dir import Home, lock_owner
from moorage_protocol.model.events import Batch
from moorage_protocol.model.id_ranges import STEM, has_room
from moorage_protocol.model.ranges import Entry, StoredBatch
from moorage_protocol.wire.frames import Undecodable

_UNREADABLE = "the batch that starts here is damaged, or from a newer release"
_decode = msgspec.msgpack.Decoder(StoredBatch).decode


@contextlib.contextmanager
def readable(source: LogSource) -> Iterator[None]:
    """Turns SQLite's errors into ones that name the file."""
    try:
        yield
    except sqlite3.Error as error:
        raise LogError(f"{source.name} cannot be read in full: {error}") from None


@contextlib.contextmanager
def one_view(source: LogSource) -> Iterator[None]:
    """The log and its index agree in here. It keeps the writer's journal growing, so be brief."""
    db = source.db
    with readable(source), contextlib.ExitStack() as stack:
        if not db.in_transaction:
            source.hold_view()
            stack.callback(db.rollback)
        yield


def check_apart(source: LogSource, out: Path) -> None:
    """Refuse to write over the log, or among what is kept with it."""
    _check_not_among(out, source.path)
    if source.home:
        check_outside(source.home, out)


def check_outside(home: Home, out: Path) -> None:
    _check_not_among(out, home.log, home.signing_key, home.checkpoints, home.payloads, home.history)


def _check_not_among(out: Path, log: Path, *others: Path) -> None:
    own = (Path(f"{log.resolve()}{end}") for end in ("", "-wal", "-shm"))
    if any(out.resolve().is_relative_to(path.resolve()) for path in (*own, *others)):
        raise InvalidValue(f"{out} is part of the log that is being read. Choose another name.")


def is_live(source: LogSource) -> bool:
    """Whether a coordinator is writing this log."""
    if isinstance(source.db, PostgresReader):
        return lease.holder(source.db.pipeline) is not None
    try:
        return source.home is not None and lock_owner(source.home.coordinator_lock) is not None
    except PermissionError:  # An auditor may be allowed to read the log and nothing else.
        return False


def batches(
    source: LogSource, head: event_log.Head | None = None
) -> Iterator[tuple[Batch, event_log.Head]]:
    """As `stored_batches`, but with each job's own events in place of ranges."""
    return ((event_log.expanded(batch), after) for batch, after in stored_batches(source, head))


def stored_batches(
    source: LogSource, head: event_log.Head | None = None
) -> Iterator[tuple[StoredBatch, event_log.Head]]:
    """Those after `head`, as far as the log went when this began, so a slow reader ends too."""
    head = head or event_log.Head()
    with readable(source):
        end, _ = event_log.recorded_end(source.db)
        last = event_log.start_of_last(source.db)
        for batch, head in event_log.read_stored(source.db, head, source.history):  # noqa: B020
            yield batch, head
            if batch.first >= last:
                break
        if head.seq < end:
            event_log.check_end(source.db, head)


def mentioning(
    source: LogSource, words: Sequence[str], after: int = 0, through: int = 1 << 62
) -> Iterator[Batch]:
    """As `stored_mentioning`, but with each job's own events in place of ranges."""
    return map(event_log.expanded, stored_mentioning(source, words, after, through))


def stored_mentioning(
    source: LogSource,
    words: Sequence[str],
    after: int = 0,
    through: int = 1 << 62,
    skips_damage: bool = False,
) -> Iterator[StoredBatch]:
    """The batches whose bytes hold one of `words`. Searching is far cheaper than decoding."""
    # Of the ids in a range, only the first is stored.
    wanted = [(word[:STEM] if has_room(word, 1) else word).encode() for word in words]
    with readable(source):
        for first, digest, body in event_log.rows(source.db, source.history, after, through):
            for word in wanted:
                if word in body:
                    if batch := _checked(digest, body):
                        yield batch
                    elif not skips_damage:
                        raise Damage(first, _UNREADABLE)
                    break


def _checked(digest: str, body: bytes) -> StoredBatch | None:
    with contextlib.suppress(*Undecodable):
        if hashlib.sha256(body).hexdigest() == digest:
            return _decode(body)
    return None


def apply_logged(cluster: Cluster, event: Entry) -> None:
    try:
        apply(cluster, event)
    except Inconsistent as error:
        raise Damage(cluster.state.seq, str(error)) from None


def stored_texts(source: LogSource) -> list[tuple[str, str]]:
    """The names and texts of the checkpoints that are kept with a log, the oldest first.

    Read them before the log: each is written after its commit, so the log is then as long.
    """
    if source.is_archive:
        return source.db.execute("SELECT name, text FROM checkpoints ORDER BY name").fetchall()
    texts = []
    for path in signed_heads.paths_in(source.home.checkpoints) if source.home else ():
        try:
            texts.append((path.name, signed_heads.read_text(path)))
        except LogError as error:
            if not isinstance(error.__cause__, FileNotFoundError):  # It has just been dropped.
                raise
    if bucket := source.bucket:  # It has those of the other coordinators too.
        for name in {*names_in(bucket, CHECKPOINTS)} - {name for name, _ in texts}:
            if name.endswith(signed_heads.SUFFIX) and (data := bucket.read(CHECKPOINTS + name)):
                texts.append((name, data.decode(errors="replace")))
    return sorted(texts)
