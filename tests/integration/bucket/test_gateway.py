"""What stands before the store may be slow, or say "not found" of things that are there."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage.store.bucket.s3 import Bucket
from moorage.store.errors import BucketError
from moorage_protocol.limits import MIB
from moorage_protocol.transport import bucket_transfer
from tests.integration.bucket.test_payloads import noise
from tests.support.processes import until

pytestmark = pytest.mark.bucket
NOT_FOUND = b"HTTP/1.1 404 Not Found\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


class Gateway:
    """Passes the store's port on, at `rate` bytes a second if that is set."""

    def __init__(self, endpoint):
        self._store = "127.0.0.1", int(endpoint.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.rate, self.is_lost, self.parts, self.refused = 0, False, 0, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with near, socket.create_connection(self._store) as far, contextlib.suppress(OSError):
            threading.Thread(target=self._return, args=(far, near), daemon=True).start()
            while data := near.recv(65536):
                self.parts += data.startswith(b"PUT") and b"partNumber" in data
                if self.is_lost:
                    self.refused += b"X-Amz-Signature" in data
                    near.sendall(NOT_FOUND)
                    break
                far.sendall(data)
                time.sleep(len(data) / self.rate if self.rate else 0)
            near.shutdown(socket.SHUT_RDWR)
            far.shutdown(socket.SHUT_RDWR)

    def _return(self, far, near):
        with contextlib.suppress(OSError):
            while data := far.recv(MIB):
                near.sendall(data)
            near.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture
def gateway(place):
    with contextlib.closing(Gateway(place.s3.endpoint)) as made:
        place.url = place.url.replace(place.s3.endpoint, made.endpoint)
        yield made


def test_a_part_may_take_longer_than_any_silence(gateway, start_hosts, monkeypatch):
    monkeypatch.setattr(bucket_transfer, "_SILENCE_SECONDS", 10.0)
    ann = start_hosts("--lease", "1s").client("ann")
    gateway.rate = 0.8 * MIB
    assert ann.put(noise(15 * MIB)).target().size > 15 * MIB
    assert gateway.parts == 1


def test_a_not_found_without_a_reason_is_an_outage(gateway, start_hosts, place, monkeypatch):
    monkeypatch.setattr(bucket_transfer, "_LONGEST_PAUSE_SECONDS", 0.1)
    hosts = start_hosts()
    hosts.remote_worker("far")
    until((job := hosts.client("ann").submit(noise, MIB)).done)
    bucket, gateway.is_lost = Bucket(place.url), True
    for call in (bucket.size_of, bucket.read, bucket.delete):
        with pytest.raises(BucketError, match="answers 404") as raised:
            call("cluster.id")
        assert raised.value.may_pass
    with ThreadPoolExecutor() as pool:
        result = pool.submit(job.result)
        try:
            until(lambda: result.done() or gateway.refused > 10)
        finally:
            gateway.is_lost = False
        assert result.result() == noise(MIB)


def test_a_store_that_starts_empty_is_waited_for(start_hosts, place):
    hosts = start_hosts()
    hosts.remote_worker("far")
    until((job := hosts.client("ann").submit(noise, MIB)).done)
    s3, keys = place.s3, [*place.names(), f"{place.prefix}/cluster.id"]
    objects = {key: s3.read(place.bucket, key) for key in keys}
    hosts.kill(hosts.active)
    for key in keys:
        s3.client.delete_object(Bucket=place.bucket, Key=key)
    hosts.restart()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(job.result)
        try:
            until(lambda: "has lost cluster.id" in hosts.owner.status().bucket_problem)
            assert not result.done()
        finally:
            for key, data in objects.items():
                place.put(key, data)
        assert result.result() == noise(MIB)
