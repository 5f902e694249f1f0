"""A bucket that is slow or down delays the work that needs it, and nothing else."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage_protocol.limits import MIB
from tests.integration.bucket.test_payloads import LINES, PRINTED, noise, output_is_in_bucket
from tests.support.processes import assert_verifies, cli, held_until, until

pytestmark = pytest.mark.bucket


def test_small_jobs_go_on_while_the_bucket_hangs(start_hosts, place, caplog):
    hosts = start_hosts()
    hosts.remote_worker("far")
    ann = hosts.client("ann")
    (old := ann.run([sys.executable, "-c", LINES])).result()
    until(lambda: output_is_in_bucket(hosts.dir))
    assert ann.submit(abs, 0).result() == 0  # Its code is there from now on.
    private = ann.submit(bytes, noise(MIB, 1))
    private.result()
    with ThreadPoolExecutor() as pool, place.s3.frozen():
        hosts.kill(hosts.active)
        hosts.restart()
        sending = pool.submit(lambda: ann.submit(len, noise(MIB)).result())
        reading = pool.submit(old.logs)
        erasing = pool.submit(hosts.owner.erase, [private.id])
        assert list(ann.map(abs, range(-50, 0))) == list(range(50, 0, -1))
        assert ann.options(code=False).run([sys.executable, "-c", LINES]).result() == 0
        assert ann.job(ann.jobs(limit=1)[0].id).logs() == PRINTED
        assert not any(each.done() for each in (sending, reading, erasing))
        until(lambda: "does not answer" in cli("status", dir=hosts.dir).stdout)
        until(lambda: "a transfer waits" in caplog.text)
        place.s3.thaw()
        until(lambda: not ann.status().bucket_problem)
        assert (sending.result(), reading.result(), erasing.result().jobs) == (MIB, PRINTED, 1)
    assert not place.holds(noise(MIB, 1))
    assert_verifies(hosts.dir)


def test_a_result_waits_for_a_bucket_that_was_killed(start_hosts, place, tmp_path):
    hosts = start_hosts("--lease", "2s")
    hosts.remote_worker("far")
    ann = hosts.client("ann").options(retries=0)

    def late_result(path):
        until(path.exists)
        return noise(20 * MIB)

    job = ann.submit(late_result, gate := tmp_path / "gate")
    until(job.running)
    assert ann.submit(abs, 0).accepted()
    until(lambda: any((hosts.root / "far/fetched").glob("*/" + "?" * 64)))
    place.s3.kill()
    try:
        gate.touch()
        until(
            lambda: any(
                p.stat().st_size > MIB for p in hosts.root.glob("far/fetched/*/" + "?" * 64)
            )
        )
        hosts.kill(hosts.active)
        hosts.restart()
        assert job.info().state == "running"
    finally:
        place.s3.start()
    assert job.result() == noise(20 * MIB)
    assert job.info().attempts == 1
    assert_verifies(hosts.dir)


def test_output_keeps_its_digest_through_a_restart(start_hosts, place, tmp_path):
    hosts = start_hosts()
    hosts.remote_worker("far")
    wait = held_until(gate := tmp_path / "gate")
    script = f"{LINES}\nsys.stdout.flush()\nimport os\nos.execvp('sh', {wait!r})"
    job = hosts.owner.run([sys.executable, "-c", script])
    until(lambda: job.logs().endswith("up\n") and output_is_in_bucket(hosts.dir))
    hosts.kill(hosts.active)
    gate.touch()
    hosts.restart()
    job.result()
    assert hashlib.sha256(f"{PRINTED}up\n".encode()).hexdigest() in str(job.receipt())
