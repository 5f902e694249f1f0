import contextlib
import functools
import sqlite3
import threading

import pytest

import moorage
from moorage.audit import verify, write_archive
from moorage.store.copies import archive_file
from moorage.store.copies.taking import take
from moorage.store.errors import LogError
from moorage.store.postgres.pipeline import Pipeline
from moorage.store.reading.source import open_source
from moorage_protocol.model import events as e
from tests.support.postgres import PASSWORD, Postgres
from tests.support.processes import assert_verifies, cli, cli_json, logged, until


def salts(dir):
    with open_source(dir) as source:
        return source.db.execute("SELECT * FROM salts").fetchall()


@contextlib.contextmanager
def churning(client):
    """Jobs whose large inputs are deleted as soon as they finish."""
    over = threading.Event()

    def churn():
        while not over.is_set():
            for job in [client.submit(len, bytes(70_000)) for _ in range(8)]:
                job.result()

    (thread := threading.Thread(target=churn)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@pytest.mark.parametrize(
    "kinds",
    ["sqlite to sqlite"]
    + [
        pytest.param(kinds, marks=pytest.mark.postgres)
        for kinds in ("sqlite to postgres", "postgres to sqlite", "postgres to postgres")
    ],
)
def test_a_backup_of_a_busy_cluster_carries_on_elsewhere(tmp_path, request, kinds):
    old, new, file = tmp_path / "old", tmp_path / "new", tmp_path / "backup"
    source, target = (
        request.getfixturevalue("postgres").new_database() if kind == "postgres" else None
        for kind in kinds.split(" to ")
    )
    moorage.local(old, workers=0, store=source).shutdown()
    with (
        request.getfixturevalue("postgres").connect(source)
        if source
        else contextlib.closing(sqlite3.connect(old / "log.sqlite", isolation_level=None))
    ) as db:
        db.execute(f"INSERT INTO salts VALUES ('lab', {'%s' if source else '?'})", (b"salt",))
    with moorage.local(old, workers=1, cpu=True, store=source) as client:
        large, printed = client.submit(bytes, 3_000_000), client.run(["echo", "kept"])
        later = client.options(needs="label=later", wait=True)
        queued = later.submit(lambda *parts: sum(map(len, parts)), large, client.put(b"x" * 99_999))
        with client.session(list, "ab") as session:
            session.call("append", "c").result()
            printed.result()
            with churning(client):
                taken = cli_json("backup", "--out", file, dir=old)
        queued.cancel()
    assert (taken["missing_files"], taken["keys"]) == (0, ["signing.key", "transport.key"])
    assert (verify(file).events, file.stat().st_mode & 0o777) == (taken["events"], 0o600)

    flags = ("--store", target, "--shared", tmp_path / "shared") if target else ()
    assert cli_json("restore", file, *flags, dir=new) == taken
    assert salts(new) == salts(old) != []
    again = cli("restore", file, *flags, dir=tmp_path / "third" if target else new)
    assert (again.returncode, "holds a log already" in again.stderr) == (1, True)
    shared = tmp_path / "shared" if target else None
    with moorage.local(new, 1, cpu=True, labels="later", store=target, shared=shared) as client:
        assert client.job(queued.id).result(60) == 3_099_999
        assert (len(client.job(large.id).result()), client.job(printed.id).logs()) == (
            3_000_000,
            "kept\n",
        )
        with client.attach(session.id) as session:
            assert session.call("copy").result(60) == list("abc")
        ids = [event.work.id for event in logged(new, e.JobSubmitted)]
        assert [client.job(id).exception(60) for id in ids] == [None] * len(ids)
    assert len(verify(new).keys) == 1
    assert_verifies(new)


def test_a_backup_with_a_damaged_payload_is_written_and_fails(tmp_path):
    with moorage.local(tmp_path / "state", workers=0) as client:
        assert client.options(wait=True, code=False).submit(len, bytes(3_000_000)).accepted()
        (path,) = (tmp_path / "state/payloads").glob("?" * 64)
        path.chmod(0o600)
        path.write_bytes(path.read_bytes()[:-1] + b"\1")
        done = cli("backup", "--out", tmp_path / "backup", dir=tmp_path / "state")
        client.cancel(client.jobs())
    assert (done.returncode, f"damaged already, such as {path.name}" in done.stderr) == (1, True)
    assert verify(tmp_path / "backup").cause == "payload"


def test_only_a_sound_backup_is_restored_and_only_into_an_empty_place(tmp_path):
    old, file, archive = tmp_path / "old", tmp_path / "backup", tmp_path / "archive"

    def refusal(*args, dir=tmp_path / "new"):
        done = cli(*args, dir=dir)
        assert done.returncode in (1, 2)
        return done.stderr

    assert "there is no log" in refusal("backup", "--out", file)
    moorage.local(old, workers=0).shutdown()
    cli_json("backup", "--out", file, dir=old)
    assert "exists" in refusal("backup", "--out", file, dir=old)
    assert "part of the log" in refusal("backup", "--force", "--out", old / "log.sqlite", dir=old)
    cli("audit", "export", "--format", "archive", "--out", archive, dir=old)
    assert "is not a backup" in refusal("restore", archive)
    moorage.local(tmp_path / "used", workers=0).shutdown()
    (tmp_path / "used/log.sqlite").unlink()
    assert "is not the backup's" in refusal("restore", file, dir=tmp_path / "used")
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute("UPDATE batches SET body = body || 'x'")
    assert "does not verify" in refusal("restore", file)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("copy", [take, functools.partial(write_archive, payloads=True)])
def test_a_copy_that_an_erasure_took_files_from_is_refused(tmp_path, monkeypatch, copy):
    dir, file_parts = tmp_path / "old", archive_file._file_parts
    with moorage.local(dir, workers=1, cpu=True) as client, open_source(dir) as source:
        (job := client.submit(bytes, 100_000)).result()

        def erase_first(source):
            client.erase(job.id, wait=False)
            until(lambda: not any((dir / "payloads").iterdir()))
            return file_parts(source)

        monkeypatch.setattr(archive_file, "_file_parts", erase_first)
        with pytest.raises(LogError, match=r"erasure deleted payload files.*Try again"):
            copy(source, tmp_path / "backup")


@pytest.mark.postgres
def test_a_reader_prefers_the_primary_and_a_backup_insists_on_it(tmp_path, postgres):
    def is_replica(*servers):
        hosts = ",".join(f"{each.host}:{each.port}" for each in servers)
        url = f"postgresql://moorage:{PASSWORD}@{hosts}/postgres"
        with contextlib.closing(Pipeline(url, 60, writable=False)) as pipeline:
            return bool(pipeline.ask("SELECT 1 WHERE pg_is_in_recovery()"))

    with contextlib.closing(Postgres(fsync="off")) as replica:
        moorage.local(tmp_path / "old", workers=0, store=replica.new_database()).shutdown()
        (replica.folder / "data/standby.signal").touch()
        replica.restart()
        assert (is_replica(replica, postgres), is_replica(replica, replica)) == (False, True)
        done = cli("backup", "--out", tmp_path / "backup", dir=tmp_path / "old")
    assert (done.returncode, "is a replica" in done.stderr) == (1, True)
