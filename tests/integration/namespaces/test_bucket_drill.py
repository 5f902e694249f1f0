"""The drill with a bucket and no shared directory. Each fault comes in the middle of an upload."""

import collections
import contextlib
import os
import time
from pathlib import Path

import pytest

from moorage_protocol.limits import MIB
from moorage_protocol.wire.transfer_messages import PART
from tests.integration.namespaces.network import Network
from tests.integration.namespaces.test_drill import Site, end_load_and_check, set_up
from tests.support.postgres import Postgres
from tests.support.processes import until
from tests.support.s3 import CREDENTIALS, NO_LOOK_UPS, S3

pytestmark = [pytest.mark.namespaces, pytest.mark.timeout(900)]
BUCKET, PARTS, WORKERS = "probe", 6, ("w1", "w2")
_OWN_DIRECTORY = 'mount --bind "$0/$1" "$0/../home"; mount -t tmpfs none "$0"; shift; exec "$@"'


class BucketSite(Site):
    """Each host sees only its own directory, and only the coordinators' have credentials."""

    def __init__(self, root, network, store, s3):
        super().__init__(root, network, store)
        self.s3, self._interrupted = s3, set()
        for name in ("home", *(f"hosts/{host}" for host in network.addresses)):
            (root / name).mkdir(parents=True)

    def _on(self, host):
        return [*super()._on(host), "sh", "-ec", _OWN_DIRECTORY, self.root / "hosts", host]

    def _environment(self, host):
        given = super()._environment("home")
        plain = {name: value for name, value in given.items() if not name.startswith("AWS_")}
        return plain | {"no_proxy": "*"} | (CREDENTIALS if host in ("a", "b") else NO_LOOK_UPS)

    def _place_of_payloads(self):
        return "--objects", self.s3.url(BUCKET)

    def _stored_parts(self, upload):
        with contextlib.suppress(self.s3.client.exceptions.ClientError):  # It has just ended.
            where = {"Bucket": BUCKET, "Key": upload["Key"], "UploadId": upload["UploadId"]}
            parts = self.s3.client.list_parts(**where).get("Parts", ())
            return sum(part["Size"] == PART for part in parts)
        return 0

    def _owns(self, host, upload):
        """A worker has a file of what it sends. What no worker has is the laptop's."""
        if host not in WORKERS:
            return not any(self._owns(worker, upload) for worker in WORKERS)
        files = self.root.glob(f"hosts/{host}/moorage/fetched/*/*")
        return any(path.name in upload["Key"] for path in files)

    def _on_its_way(self, host):
        """How many bytes its kernel has taken that the S3 server's has not acknowledged."""
        port = f":{int(self.s3.endpoint.rpartition(':')[2]):04X}"
        table = Path(f"/proc/{self.processes[host].pid}/net/tcp").read_text().splitlines()
        rows = (row for row in map(str.split, table) if row[2].endswith(port) and row[3] == "01")
        return sum(int(row[4].partition(":")[0], 16) for row in rows)

    def unfinished(self):
        return {upload["UploadId"]: upload for upload in self.s3.unfinished(BUCKET)}

    @contextlib.contextmanager
    def upload_in_flight(self, *senders):
        """Gives its sender and its id. The bucket has some of its parts, and is getting others.

        The link opens for moments at a time, and in between takes 4 s for a MiB.
        """

        def caught():
            assert self.processes["laptop"].poll() is None, "the load has stopped"
            self.network.limit("s3", "400mbit")
            time.sleep(0.1)
            self.network.limit("s3", "2mbit")
            for id, upload in self.unfinished().items():
                if id not in self._interrupted and 0 < self._stored_parts(upload) < PARTS:
                    for host in senders:
                        if self._owns(host, upload) and self._on_its_way(host) > MIB:
                            self._interrupted.add(id)
                            return host, id
            return None

        yield until(caught, 200)
        self.network.limit("s3")


@pytest.fixture
def site(tmp_path):
    if os.geteuid():
        pytest.skip("network namespaces need root")
    hosts = "db", "s3", "a", "b", *WORKERS, "laptop"
    with Network(*hosts) as network, network.entered("s3"), contextlib.ExitStack() as stack:
        database = Postgres(network.addresses["db"], 5432, network.on("db"))
        stack.callback(database.close)
        s3 = stack.enter_context(contextlib.closing(S3(network.addresses["s3"], network.on("s3"))))
        site = BucketSite(tmp_path, network, database.new_database(), s3)
        yield stack.enter_context(contextlib.closing(site))


def test_nothing_is_lost_or_doubled_with_a_bucket(site):
    set_up(site)
    site.start_load(PARTS * PART - 100_000)

    with site.upload_in_flight("laptop"):
        site.s3.kill()
    site.s3.start()

    with site.upload_in_flight(*WORKERS) as (lost, abandoned):
        site.kill(lost)
    assert abandoned in site.unfinished()

    with site.upload_in_flight(*set(WORKERS) - {lost}):
        active, standby = site.pair()
        site.kill(active)
    print(f"{site.served_since(time.monotonic()):5.1f} s  the active coordinator killed")
    assert site.listens(standby)

    events = end_load_and_check(site)
    assert len(events["coordinator_started"]) >= 2
    assert lost in {event["worker"] for event in events["worker_gone"]}

    # A job runs again only if its result went with its worker.
    starts = collections.Counter((site.root / "starts-huge").read_text().split())
    assert starts.keys() == {job["mark"] for job in site.finished if job["kind"] == "huge"}
    assert 1 <= starts.total() - len(starts) <= len(events["worker_gone"])

    # An upload is dropped after ten leases. The other coordinator has short ones, to save time.
    for host in (*WORKERS, standby):
        site.kill(host)
    site.coordinator(active, lease=0.3)
    until(lambda: not site.unfinished(), 150)

    key = max(site.s3.names(BUCKET, "cluster/checkpoints/"))
    (checkpoint := site.root / "checkpoint").write_bytes(site.s3.read(BUCKET, key))
    audit = site.run(standby, "audit", "verify", "--log", site.store, "--checkpoint", checkpoint)
    assert "payloads match their digests" in audit
