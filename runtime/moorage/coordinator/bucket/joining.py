"""Tying a log and a state directory to their bucket, before the coordinator serves."""

import contextlib
import functools
import os
from collections.abc import Iterator

from moorage.coordinator.bucket import counting, moving
from moorage.coordinator.bucket.waiting import Waiting
from moorage.coordinator.bucket.watching import lost_mark
from moorage.coordinator.secret_files import read_or_make_secret
from moorage.store.backend import StoreConnection
from moorage.store.bucket import folders
from moorage.store.bucket.catalog import MARK, PAYLOADS, Catalog, Choice, choice_of, choose
from moorage.store.bucket.s3 import Bucket
from moorage.store.errors import BucketError
from moorage.store.history.segments import listed
from moorage.store.postgres import shared_dir
from moorage.store.signing.signing_key import SigningKey
from moorage_protocol.errors import DirectoryError
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import Home
from moorage_protocol.ids import new_id
from moorage_protocol.payloads.payload_store import write_whole

_BRIEF_SECONDS = 1.0


def _check_mark(bucket: Bucket, choice: Choice) -> None:
    """Two logs under one prefix would delete each other's payloads as left over."""
    mark = (bucket.read(MARK) or b"").decode(errors="replace").strip()
    if mark == choice.id:
        return
    if choice.in_use and not mark and bucket.url == Bucket(choice.url).url:
        raise BucketError(lost_mark(bucket, choice))
    if choice.in_use:
        raise DirectoryError(
            f"{bucket.url} does not hold this cluster's payloads, which were last in "
            f"{Bucket(choice.url).url}. Name that, or a whole copy of it."
        )
    if mark or bucket.page(PAYLOADS)[0] or counting.count_in(bucket):
        raise DirectoryError(
            f"{bucket.url} belongs to another cluster, or to this one before it was restored. "
            "Choose an empty prefix."
        )
    bucket.write(MARK, f"{choice.id}\n".encode())


def _send_keys(bucket: Bucket, home: Home, config: CoordinatorConfig) -> None:
    """Those that are kept in the state directory. Any that are missing are made first."""
    if not config.signing_key:
        SigningKey(home.signing_key)
    read_or_make_secret(home.transport_key, "give everyone a new key")
    read_or_make_secret(home.secrets_key, "set the secrets again")
    for name in shared_dir.KEYS:
        if (home.path / name).exists() and bucket.size_of(folders.KEYS + name) is None:
            bucket.write_file(folders.KEYS + name, home.path / name)


def _fetch_shared(bucket: Bucket, home: Home, choice: Choice) -> None:
    """What a coordinator of a store needs, to take over even while the bucket is down."""
    for name in shared_dir.KEYS:
        path, key = home.path / name, bucket.read(folders.KEYS + name)
        if key and not (path.exists() and path.read_bytes() == key):
            write_whole(path, key, os.replace)
    for name in folders.names_in(bucket, folders.HISTORY):
        if ".jobs." in name and not (home.history / name).exists():
            folders.download(bucket, folders.HISTORY + name, home.history / name)
    write_whole(home.bucket, choice.id.encode(), os.replace)


def copy_for_standby(bucket: Bucket, home: Home, choice: Choice) -> None:
    _check_mark(bucket, choice)
    _fetch_shared(bucket, home, choice)


def _is_ready(home: Home, config: CoordinatorConfig, choice: Choice) -> bool:
    """Whether this state directory has all that it needs from the bucket."""
    keys = (home.transport_key, home.secrets_key, *[home.signing_key] * (not config.signing_key))
    with contextlib.suppress(OSError):
        return home.bucket.read_text() == choice.id and all(key.exists() for key in keys)
    return False


def _prepare(bucket: Bucket, home: Home, config: CoordinatorConfig, choice: Choice) -> None:
    _check_mark(bucket, choice)
    counting.check_not_older(bucket, choice.latest, found := counting.count_in(bucket))
    if config.objects not in ("", choice.url) and found < choice.written:
        raise DirectoryError(
            f"{bucket.url} is an older copy of {Bucket(choice.url).url}, where this cluster's "
            "payloads were last. Name that, or copy all of it again."
        )
    if config.store:
        _fetch_shared(bucket, home, choice)
        _send_keys(bucket, home, config)
    else:
        write_whole(home.bucket, choice.id.encode(), os.replace)


@contextlib.contextmanager
def _taken_as_mistake() -> Iterator[None]:
    """A URL that has never worked is not waited for."""
    try:
        yield
    except BucketError as error:
        raise DirectoryError(
            f"{str(error).rstrip('.')}. Check the setting objects, and the credentials."
        ) from None


def _commit(db: StoreConnection) -> None:
    db.execute("COMMIT")
    db.execute("BEGIN IMMEDIATE")


async def _take_into_use(
    db: StoreConnection, home: Home, config: CoordinatorConfig, before: Choice | None, wait: Waiting
) -> None:
    bucket, choice = Bucket(config.objects), Choice(new_id(), config.objects, False)
    if before:
        choice = choice._replace(id=before.id)
        if before.url != choice.url:
            Catalog(db).clear()
    choose(db, choice)
    _commit(db)
    is_resumed = before == choice and Catalog(db).page("")
    with contextlib.nullcontext() if is_resumed else _taken_as_mistake():
        await wait(functools.partial(_check_mark, bucket, choice))
    await moving.move(db, home, bucket, wait)
    if config.store:
        await wait(functools.partial(_send_keys, bucket, home, config))
        db.execute("UPDATE store SET shared = NULL")
    choose(db, choice._replace(in_use=True))
    _commit(db)


async def _join(
    db: StoreConnection, home: Home, config: CoordinatorConfig, wait: Waiting
) -> Bucket | None:
    if not ((choice := choice_of(db)) and choice.in_use):
        if not config.objects:
            if choice:  # A move was given up, and what it listed would go stale.
                Catalog(db).clear()
            home.bucket.unlink(missing_ok=True)
            return None
        await _take_into_use(db, home, config, choice, wait)
        choice = choice_of(db)
        assert choice
    home.bucket.touch(0o600)
    if home.payloads.is_dir():
        await wait(functools.partial(moving.delete_moved, home))
    shared_dir.detach(home)
    bucket = Bucket(url := config.objects or choice.url)
    prepare = functools.partial(_prepare, bucket, home, config, choice)
    if url == choice.url and _is_ready(home, config, choice):
        try:
            await wait(prepare, _BRIEF_SECONDS)
        except BucketError as error:
            if not error.may_pass:
                raise
    elif url == choice.url:
        await wait(prepare)
    else:
        with _taken_as_mistake():
            await wait(prepare)
            # From here on, what is at the old URL is an older copy.
            known = choice.latest
            choose(db, choice := choice._replace(latest=counting.next_count(known)))
            _commit(db)
            await wait(functools.partial(counting.write_count, bucket, known, choice.latest))
        choose(db, choice._replace(url=url, written=choice.latest))
    for segment in listed(db, "jobs"):
        if not (path := home.history / segment.name).exists():
            await wait(
                functools.partial(folders.download, bucket, folders.HISTORY + segment.name, path)
            )
    Catalog(db).make_deleted_oldest()
    return bucket


async def join(
    db: StoreConnection, home: Home, config: CoordinatorConfig, wait: Waiting
) -> Bucket | None:
    """The cluster's bucket, if it has one or is to have one. Only the log's writer may ask."""
    db.execute("BEGIN IMMEDIATE")
    try:
        bucket = await _join(db, home, config, wait)
    except OSError as error:
        raise DirectoryError(f"cannot move or copy files for the bucket: {error}") from None
    db.execute("COMMIT")
    return bucket
