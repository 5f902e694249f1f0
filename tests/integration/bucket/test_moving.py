"""Taking a bucket into use, and failing over with nothing but it and the database."""

import contextlib
import os
import shutil
import sqlite3
import sys
from types import SimpleNamespace

import pytest
import trio

import moorage
from moorage.audit import verify
from moorage.coordinator.bucket import open_uploads
from moorage.coordinator.bucket.calls import BucketCalls
from moorage.coordinator.bucket.counting import Counting, count_in
from moorage.coordinator.bucket.joining import join
from moorage.coordinator.bucket.reading import ServedHistory
from moorage.coordinator.bucket.sweep import BucketSweep
from moorage.coordinator.bucket.waiting import Waiting
from moorage.store.bucket.catalog import Catalog, Choice, choice_of, name_of, now_ms
from moorage.store.bucket.s3 import Bucket
from moorage.store.sqlite.database import SCHEMA
from moorage_protocol.errors import DirectoryError
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import Home
from moorage_protocol.limits import MIB
from tests.integration.bucket.conftest import Place
from tests.integration.bucket.test_payloads import LINES, PRINTED, noise, without_credentials
from tests.integration.receipts.test_history import age, work
from tests.support.hosts import free_address
from tests.support.processes import Daemons, assert_verifies, cli, until
from tests.support.s3 import SECRET

pytestmark = pytest.mark.bucket


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setenv("MOORAGE_SEGMENT_EVENTS", "400")


@pytest.fixture
def host(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda name, *how: stack.enter_context(
            contextlib.closing(Daemons(tmp_path / name, *how))
        )


def stop(process):
    process.terminate()
    assert process.wait(60) == 0


def test_a_cluster_moves_with_all_that_it_has(host, place):
    cluster = host("state")
    coordinator, worker = cluster.coordinator("--retention", "0.2s"), cluster.worker()
    client = cluster.connect()
    result, shared = client.submit(noise, 20 * MIB), client.put(noise(MIB, 1))
    printing = client.run([sys.executable, "-c", LINES])
    waiting = client.options(hold=True, env={"A": "b"}).submit(len, noise(MIB, 2))
    cluster.connect(tenant="lab").put(noise(MIB, 3))
    age(cluster, client, work(client, 400))
    stop(coordinator)

    cluster.coordinator("--objects", place.url, "--retention", "1h")
    assert worker.wait(60) != 0  # It would write to the folder.
    with pytest.raises(moorage.ConnectionRefused, match="moved to a bucket"):
        client.status()
    cluster.clients.clear()
    cluster.worker()
    client = cluster.connect()
    assert not [*Home(cluster.dir).payloads.iterdir()]
    assert client.job(result.id).result() == noise(20 * MIB)
    assert client.job(printing.id).logs() == PRINTED
    assert client.submit(len, shared).result() == MIB
    client.job(waiting.id).update(hold=False)
    assert client.job(waiting.id).result() == MIB
    assert place.holds(noise(MIB, 3))
    client.erase(tenant="lab")
    assert not place.holds(noise(MIB, 3))
    shutil.rmtree(Home(cluster.dir).history)
    assert_verifies(cluster.dir)


def test_a_mistake_in_the_setting_is_named_and_changes_nothing(place, tmp_path):
    dir = tmp_path / "state"
    with moorage.local(dir, workers=1, cpu=True) as client:
        until((job := client.submit(noise, MIB)).done)
    nobody = free_address().replace("tcp", "http")
    for url, env, words in [
        (place.s3.url("no-such-bucket"), {}, "answers NoSuchBucket"),
        (place.url, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "answers SignatureDoesNotMatch"),
        (place.url, {"AWS_ACCESS_KEY_ID": ""}, "there are no credentials"),
        (f"{place.url}&profile=absent", {}, "(absent) could not be found"),
        (f"s3://probe/x?endpoint={nobody}", {}, "cannot reach s3://probe/x"),
        (f"s3://moorage:{SECRET}@probe/x", {}, "must have no credentials"),
    ]:
        done = cli("coordinator", "--objects", url, dir=dir, env=env)
        assert done.returncode != 0
        assert words in done.stderr
        assert SECRET not in done.stderr
        assert "Traceback" not in done.stderr
    for objects in (None, place.url):
        with moorage.local(dir, workers=0, objects=objects) as client:
            assert client.job(job.id).result() == noise(MIB)
    done = cli("coordinator", "--objects", (other := Place(place.s3)).url, dir=dir)
    assert "does not hold this cluster's payloads" in done.stderr
    for key in place.s3.names(place.bucket, f"{place.prefix}/"):
        other.put(key.replace(place.prefix, other.prefix), place.s3.read(place.bucket, key))
    with moorage.local(dir, workers=0, objects=other.url) as client:
        assert client.job(job.id).result() == noise(MIB)
        client.put(noise(MIB, 1))
    assert "is an older copy" in cli("coordinator", "--objects", place.url, dir=dir).stderr
    for key in place.s3.names(place.bucket, f"{place.prefix}/"):
        place.s3.client.delete_object(Bucket=place.bucket, Key=key)
    assert_verifies(dir)


def test_a_move_that_was_interrupted_leaves_nothing_past_an_erasure(place, tmp_path, monkeypatch):
    with moorage.local(tmp_path, workers=0, tenant="lab") as client:
        client.put(noise(MIB))

    def interrupt(*_):
        place.s3.client.create_multipart_upload(Bucket=place.bucket, Key=f"{place.names()[0]}2")
        raise InterruptedError

    with (
        monkeypatch.context() as patch,
        contextlib.closing(sqlite3.connect(Home(tmp_path).log, isolation_level=None)) as db,
    ):
        patch.setattr(Catalog, "add", interrupt)
        config = CoordinatorConfig(objects=place.url)
        with pytest.raises(DirectoryError):
            trio.run(join, db, Home(tmp_path), config, Waiting(lambda: None))
    assert place.holds(noise(MIB))
    with moorage.local(tmp_path, workers=0, objects=place.url) as client:
        assert not place.unfinished()
        client.erase(tenant="lab")
        assert not place.holds(noise(MIB))


def copy_of_log(cluster, dir):
    dir.mkdir(0o700)
    with (
        contextlib.closing(sqlite3.connect(Home(cluster.dir).log)) as log,
        contextlib.closing(sqlite3.connect(Home(dir).log)) as copy,
    ):
        log.backup(copy)
    for key in cluster.dir.glob("*.key"):
        shutil.copy(key, dir)
    return dir


def test_an_older_copy_of_the_log_is_refused_and_deletes_nothing(host, place, tmp_path):
    cluster = host("state")
    coordinator = cluster.coordinator("--objects", place.url)
    (client := cluster.connect()).put(noise(MIB))
    stop(coordinator)
    early = copy_of_log(cluster, tmp_path / "early")
    coordinator = cluster.coordinator()
    client.put(noise(MIB, 1))
    stop(coordinator)
    assert "a later copy of this log" in cli("coordinator", dir=early).stderr

    coordinator, counts = cluster.coordinator("--lease", "1s"), place.names("count")
    until(lambda: place.names("count") != counts)
    twin = copy_of_log(cluster, tmp_path / "twin")
    client.put(noise(MIB, 2))
    assert "a later copy of this log" in cli("coordinator", "--lease", "5s", dir=twin).stderr
    assert coordinator.poll() is None
    assert all(place.holds(noise(MIB, seed)) for seed in range(3))

    stop(coordinator)
    for key in place.names("count"):
        place.s3.client.delete_object(Bucket=place.bucket, Key=key)
    with moorage.local(twin, workers=0) as client:
        assert client.status().bucket


def test_a_count_reaches_the_bucket_only_after_its_commit(place):
    bucket, choice = Bucket(place.url), Choice("id", place.url, True)
    with (
        contextlib.closing(sqlite3.connect(":memory:")) as db,
        contextlib.closing(BucketCalls()) as calls,
    ):
        db.executescript(SCHEMA)
        counting, committed = Counting(db, bucket, calls, choice), 0
        for now in range(0, 2000, 100):  # Each cycle has stalled for longer than a lease.
            counting.after_commit(now, 60)
            until(lambda: calls.settle() or not calls.running)
            assert count_in(bucket) <= committed
            committed = choice_of(db).latest
    assert count_in(bucket) > 0


def test_an_unknown_object_is_swept_only_once_it_is_past_the_retention(place):
    (bucket := Bucket(place.url)).write(name := name_of("0" * 64, "newer"), b"left")
    bucket.write("payloads/notes.txt", b"somebody else's")
    with (
        contextlib.closing(sqlite3.connect(":memory:")) as db,
        contextlib.closing(BucketCalls()) as calls,
    ):
        db.executescript(SCHEMA)
        cluster = SimpleNamespace(state=SimpleNamespace(lease_ms=1000))
        ledger = SimpleNamespace(cluster=cluster, payload_refs=None)
        sweep = BucketSweep(
            ledger, SimpleNamespace(bucket=bucket, catalog=Catalog(db)), calls, {}, 0
        )
        for now, oldest_ms, swept in ((100, now_ms() - 60_000, []), (200, now_ms() + 1000, [name])):
            sweep.step(now, oldest_ms)
            until(lambda: not calls.settle() and not calls.running)
            assert [entry.name for entry in Catalog(db).deleted(2)] == swept


def test_an_erasure_spares_unknown_objects_while_its_log_may_be_a_copy(place, monkeypatch):
    monkeypatch.setattr(open_uploads, "_SILENCE_SECONDS", 0)
    (bucket := Bucket(place.url)).write(name := name_of("0" * 64, "newer"), b"kept")
    with (
        contextlib.closing(sqlite3.connect(":memory:")) as db,
        contextlib.closing(BucketCalls()) as calls,
    ):
        db.executescript(SCHEMA)
        uploads = open_uploads.OpenUploads(bucket, Catalog(db), calls, {})
        for is_only_copy in (False, False, False, True):
            assert not Catalog(db).deleted(1)
            assert not uploads.are_settled("erasure", is_only_copy)
            until(lambda: not calls.settle() and not calls.running)
        assert [entry.name for entry in Catalog(db).deleted(2)] == [name]


def test_a_segment_that_is_put_back_stays_until_the_bucket_has_it(place, tmp_path):
    (path := tmp_path / "1-400.events").write_bytes(b"the only copy")
    os.utime(path, (0, 0))
    with contextlib.closing(BucketCalls()) as calls:
        ServedHistory(tmp_path, Bucket(place.url), calls).drop_unused()
        until(calls.settle)
    assert not path.exists()
    assert place.s3.read(place.bucket, f"{place.prefix}/history/{path.name}") == b"the only copy"


@pytest.mark.parametrize("had_shared", [False, True], ids=["new", "moved"])
def test_a_standby_needs_only_the_database_and_the_bucket(
    host, place, postgres, tmp_path, had_shared
):
    store, address, shared = postgres.new_database(), free_address(), tmp_path / "shared"
    common = "--listen", address, "--retention", "0.2s", "--failover-after", "2s"
    a = host("a", store, had_shared and shared)
    active = a.coordinator(*common, *["--objects", place.url] * (not had_shared))
    owner = a.connect()
    for role in ("admin", "worker"):
        owner.keys.create(role, tmp_path / f"{role}.key", role=role)
    owner.secrets.set("TOKEN", "a secret value")
    far = host("far")
    far.start("worker", "--cpu", "--key", tmp_path / "worker.key", env=without_credentials())
    far.clients.append(client := moorage.connect(key=tmp_path / "admin.key", timeout=60))
    until(client.workers)
    result, jobs = client.submit(noise, MIB), work(client, 400)
    age(a, client, jobs)
    early = jobs[0].receipt()
    if had_shared:
        stop(active)
        active = a.coordinator(*common, "--objects", place.url)
        assert client.status().epoch == 2
        shutil.rmtree(shared)

    b = host("b", store)
    b.coordinator(*common, "--objects", place.url)
    until(lambda: Home(b.dir).bucket.exists() and Home(b.dir).bucket.read_text())
    until(lambda: place.names("checkpoints"))
    with place.s3.frozen():
        a.kill(active)
        shutil.rmtree(a.dir)
        check = client.options(secrets=["TOKEN"], code=False).run(
            ["sh", "-c", 'test "${#TOKEN}" = 14']
        )
        assert check.accepted()
    assert check.result() == 0
    assert result.result() == noise(MIB)
    assert client.job(jobs[0].id).receipt().job == early.job
    remote = cli(
        "audit",
        "verify",
        env={
            "MOORAGE_KEY": str(tmp_path / "admin.key"),
            "XDG_STATE_HOME": str(tmp_path / "auditor"),
        },
    )
    assert remote.returncode == 0, remote.stderr
    found = verify(store)
    assert (found.problem, found.unchecked, len(found.keys)) == (None, "", 1)
    assert found.checkpoints > 1
    assert cli("backup", "--out", tmp_path / "backup", dir=b.dir).returncode == 0
    assert_verifies(tmp_path / "backup")
