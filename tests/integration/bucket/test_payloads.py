"""Large payloads live in the bucket, and go there and back without the coordinator."""

import hashlib
import os
import random
import sys

import numpy as np
import psutil
import pytest

import moorage
from moorage.audit import verify
from moorage.store.reading.source import open_source
from moorage_protocol.host.state_dir import Home
from moorage_protocol.limits import MIB
from moorage_protocol.payloads.payload_store import SALT
from tests.integration.bucket.conftest import Place
from tests.support.processes import assert_verifies, cli, until
from tests.support.s3 import NO_LOOK_UPS

pytestmark = pytest.mark.bucket
LINES = "import sys\nfor n in range(300_000): print('line', n)"
PRINTED = "".join(f"line {n}\n" for n in range(300_000))


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def without_credentials():
    return {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | NO_LOOK_UPS


def output_is_in_bucket(dir):
    with open_source(dir) as source:
        query = "SELECT unsent, length(objects.data) FROM objects JOIN output_parts USING (digest)"
        rows = source.db.execute(query).fetchall()
    return len(rows) > 1 and set(rows) == {(0, SALT)}


def on_disk(dir, data):
    files = (path for path in dir.rglob("*") if path.is_file())
    return [path for path in files if data in path.read_bytes()]


def test_peers_without_credentials_move_payloads_past_the_coordinator(
    start_hosts, place, monkeypatch
):
    hosts = start_hosts()
    hosts.remote_worker("far", env=without_credentials())
    ann, data = hosts.client("ann", tenant="lab"), np.frombuffer(noise(40 * MIB + 3), np.uint8)
    assert ann.submit(len, bytes(MIB)).result() == MIB
    coordinator = psutil.Process(hosts.active.pid)
    before = coordinator.io_counters()
    with monkeypatch.context() as patch:
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        assert np.array_equal(ann.submit(np.flip, data).result(), data[::-1])
    assert coordinator.io_counters().write_chars - before.write_chars < 4 * MIB
    assert place.holds(data[-1000:].tobytes())
    assert place.holds(data[:1000][::-1].tobytes())
    assert not [*Home(hosts.dir).payloads.iterdir()]
    assert not on_disk(hosts.dir, data[1000:1100].tobytes())
    assert not place.unfinished()
    assert_verifies(hosts.dir)


class Counter:
    def __init__(self):
        self.weights, self.steps = np.zeros(300_000), 0

    def step(self):
        self.weights += 1
        self.steps += 1
        return self.steps, float(self.weights.sum())


def fail_with(data):
    raise ValueError("too much", data)


def test_every_kind_of_payload_works_on_one_host_too(place, tmp_path):
    dir, big = tmp_path / "state", noise(MIB)
    with moorage.local(dir, workers=1, cpu=True, objects=place.url) as client:
        assert client.submit(len, client.submit(bytes, client.put(big))).result() == MIB
        sealed = client.options(env={"LONG": "x" * 100_000}).submit(
            lambda data: len(os.environ["LONG"]) + len(data), big
        )
        assert sealed.result() == 100_000 + MIB
        with pytest.raises(ValueError, match="too much"):
            (failed := client.submit(fail_with, big)).result()
        assert "too much" in str(failed.explain())

        script = "import os\nos.mkdir('out')\nfor n in range(900): open(f'out/{n}', 'w').write('x')"
        (tmp_path / "work").mkdir()
        writer = client.options(outputs=["out"], cwd=tmp_path / "work")
        (wrote := writer.run([sys.executable, "-c", script])).result()
        assert len(wrote.download(tmp_path / "back")) == 900
        assert wrote.receipt().to_json().count(hashlib.sha256(b"x").hexdigest().encode()) == 900

        session = client.session(Counter)
        assert session.call("step").result() == (1, 300_000.0)
        (printing := client.run([sys.executable, "-c", LINES])).result()
    with moorage.local(dir, workers=1, cpu=True) as client:  # The log remembers its bucket.
        assert client.job(printing.id).logs() == PRINTED
        assert hashlib.sha256(PRINTED.encode()).hexdigest() in str(
            client.job(printing.id).receipt()
        )
        until(lambda: output_is_in_bucket(dir))
    assert not [*Home(dir).payloads.iterdir()]
    assert_verifies(dir)


def test_a_session_moves_with_its_checkpoint_in_the_bucket(start_hosts):
    hosts = start_hosts()
    first = hosts.remote_worker("first")
    session = hosts.client("ann").session(Counter)
    assert [session.call("step").result()[0] for _ in range(3)] == [1, 2, 3]
    hosts.remote_worker("second")
    hosts.owner.drain("first", wait=True)
    hosts.kill(first)
    assert session.call("step").result() == (4, 1_200_000.0)


def test_a_changed_or_lost_object_is_noticed_by_its_reader_and_the_audit(start_hosts, place):
    hosts = start_hosts()
    hosts.remote_worker("far")
    ann = hosts.client("ann")
    job = ann.submit(noise, MIB)
    assert job.result() == noise(MIB)
    (key,) = [k for k in place.names() if noise(MIB) in place.s3.read(place.bucket, k)]
    sound = place.s3.read(place.bucket, key)
    place.put(key, sound[:-1000] + bytes(1000))
    with pytest.raises(moorage.PayloadError, match="its digest has changed"):
        hosts.client("ann").job(job.id).result()
    assert verify(hosts.dir).cause == "payload"
    place.s3.client.delete_object(Bucket=place.bucket, Key=key)
    assert verify(hosts.dir).cause == "gone"
    place.put(key, sound)
    assert_verifies(hosts.dir)


@pytest.mark.parametrize("is_versioned", [False, True])
def test_an_erasure_leaves_nothing_in_the_bucket(place, tmp_path, is_versioned):
    s3, dir = place.s3, tmp_path / "state"
    if is_versioned:
        place = Place(s3, s3.new_bucket())
        versioning = {"Status": "Enabled"}
        s3.client.put_bucket_versioning(Bucket=place.bucket, VersioningConfiguration=versioning)
    with moorage.local(dir, workers=1, cpu=True, objects=place.url) as client:
        kept = client.submit(bytes, noise(MIB, 1))
        secrets = [noise(8, seed).hex().encode() for seed in range(10, 14)]
        with moorage.connect(dir, tenant="lab") as lab:
            lab.put(secrets[0] + noise(MIB, 2))
            lab.put(secrets[1])
            lab.submit(bytes, secrets[2] + noise(MIB, 3)).result()
            lab.run([sys.executable, "-c", f"print({secrets[3]} * 99_999)"]).result()
        until(lambda: all(map(place.holds, secrets)))
        client.erase(tenant="lab")
        assert not any(place.holds(secret) or on_disk(dir, secret) for secret in secrets)
        listed = s3.client.list_object_versions(
            Bucket=place.bucket, Prefix=f"{place.prefix}/payloads/"
        )
        assert [each["Key"] for each in listed["Versions"]] == place.names()
        assert kept.result() == noise(MIB, 1)
    assert_verifies(dir)


def test_the_retention_deletes_from_the_bucket(start_hosts, place):
    hosts = start_hosts("--retention", "1s")
    hosts.remote_worker("far")
    job = hosts.client("ann").submit(bytes, noise(MIB))
    until(job.done)
    assert place.holds(noise(MIB))
    assert job.result() == noise(MIB)
    until(lambda: not place.holds(noise(MIB)))
    assert_verifies(hosts.dir)


def test_a_quota_counts_what_is_in_the_bucket(start_hosts):
    hosts = start_hosts()
    hosts.owner.set_tenant("lab", storage="3MiB")
    ann = hosts.client("ann", tenant="lab")
    ann.put(noise(2 * MIB))
    hosts.kill(hosts.active)
    hosts.restart()
    until(lambda: any((each.stored or 0) > 2 * MIB for each in hosts.owner.tenants()))
    with pytest.raises(moorage.PayloadError, match="would pass its quota"):
        ann.put(noise(2 * MIB))


def test_a_backup_is_whole_without_the_bucket(start_hosts, place, tmp_path):
    hosts = start_hosts()
    hosts.remote_worker("far")
    job = hosts.owner.submit(noise, 20 * MIB)
    (printing := hosts.owner.run([sys.executable, "-c", LINES])).result()
    until(job.done)
    assert cli("backup", "--out", tmp_path / "backup", dir=hosts.dir).returncode == 0
    restored = tmp_path / "restored"
    done = cli("restore", tmp_path / "backup", dir=restored, env={"AWS_SECRET_ACCESS_KEY": "no"})
    assert done.returncode == 0, done.stderr
    with pytest.raises(moorage.Error, match="belongs to another cluster"):
        moorage.local(restored, workers=0, objects=place.url)
    for objects in (None, Place(place.s3).url):
        with moorage.local(restored, workers=0, objects=objects) as client:
            assert client.job(job.id).result() == noise(20 * MIB)
            assert client.job(printing.id).logs() == PRINTED
        assert_verifies(restored)
