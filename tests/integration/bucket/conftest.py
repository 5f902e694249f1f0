import contextlib
import itertools

import pytest

from tests.support.hosts import Hosts
from tests.support.s3 import CREDENTIALS, S3

_prefixes = (f"lab/cluster {n}" for n in itertools.count())


class Place:
    """An empty prefix. The server takes long to make a bucket's first file, so tests share one."""

    def __init__(self, s3, bucket="probe"):
        self.s3, self.bucket, self.prefix = s3, bucket, next(_prefixes)
        self.url = s3.url(bucket, self.prefix)

    def names(self, folder="payloads"):
        return self.s3.names(self.bucket, f"{self.prefix}/{folder}/")

    def key_of(self, ref):
        (key,) = [key for key in self.names() if ref.digest in key]
        return key

    def holds(self, data):
        with contextlib.suppress(self.s3.client.exceptions.NoSuchKey):
            return any(data in self.s3.read(self.bucket, key) for key in self.names())
        return self.holds(data)

    def put(self, key, data):
        self.s3.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def unfinished(self):
        return [
            u for u in self.s3.unfinished(self.bucket) if u["Key"].startswith(f"{self.prefix}/")
        ]


@pytest.fixture(scope="session")
def s3():
    with contextlib.closing(S3()) as made:
        yield made


@pytest.fixture
def place(s3, monkeypatch):
    for name, value in CREDENTIALS.items():
        monkeypatch.setenv(name, value)
    return Place(s3)


@pytest.fixture
def start_hosts(place, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*args):
            hosts = Hosts(tmp_path, "--objects", place.url, *args)
            stack.callback(hosts.close)
            return hosts

        yield start
