"""A real S3 server, SeaweedFS, in a temporary folder, for tests to kill and start again."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import until

SECRET = "a bucket secret that stays secret".replace(" ", "-")
"""Not spelled out, since this file is among the code that jobs take along."""
NO_LOOK_UPS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "moorage", "AWS_SECRET_ACCESS_KEY": SECRET, **NO_LOOK_UPS}
_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


def _program():
    found = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin{os.pathsep}{os.environ['PATH']}")
    assert found, "these tests need SeaweedFS, which `make test-bucket` installs"
    return found


def _free_ports(count):
    """Below those that the kernel hands out, so that none is taken while the server is down."""
    ports, start = [], 20_000 + os.getpid() % 500 * 20
    for port in range(start, 32_000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            break
    return ports


class S3:
    """Its S3 port is on `host`. `prefix` goes before its command, as `ip netns exec s3` does.

    `client` must be able to reach that port, and keeps working through restarts.
    """

    def __init__(self, host="127.0.0.1", prefix=()):
        import boto3
        from botocore.config import Config

        self.host, self._prefix = host, list(prefix)
        self.folder = Path(tempfile.mkdtemp(prefix="moorage-s3-"))
        self._ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self.endpoint = f"http://{host}:{self._ports['s3.port']}"
        self._names = (f"bucket{n}" for n in itertools.count())
        key = {"accessKey": "moorage", "secretKey": SECRET}
        user = {"name": "moorage", "credentials": [key], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self.client = boto3.session.Session("moorage", SECRET, region_name="us-east-1").client(
            "s3",
            endpoint_url=self.endpoint,
            config=Config(retries={"total_max_attempts": 1}, connect_timeout=2, read_timeout=60),
        )
        self.start()

    def start(self):
        flags = {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": self.host,
            "s3.config": self.folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
            "master.telemetry": "false",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "100ms",
            "master.raftHashicorp": "true",
            "master.volumeSizeLimitMB": 8192,
            "volume.max": 1000,
            "volume.minFreeSpace": 0,
            **self._ports,
        }
        argv = [
            *self._prefix,
            _program(),
            "server",
            "-s3",
            *(f"-{k}={v}" for k, v in flags.items()),
        ]
        plain = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        one_volume = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                argv, cwd=self.folder, stdout=log, stderr=log, env=plain | NO_LOOK_UPS | one_volume
            )
        until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
        with contextlib.suppress(Exception):
            with contextlib.suppress(self.client.exceptions.ClientError):
                self.client.create_bucket(Bucket="probe")
            return self.client.put_object(Bucket="probe", Key="probe", Body=bytes(100_000))

    def new_bucket(self):
        """Its name. `url` gives the setting for it."""
        self.client.create_bucket(Bucket=(name := next(self._names)))
        return name

    def url(self, bucket, prefix="cluster"):
        return f"s3://{bucket}/{prefix}?endpoint={self.endpoint}"

    def names(self, bucket, prefix="cluster/payloads/"):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def read(self, bucket, key):
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def unfinished(self, bucket):
        return self.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])

    @contextlib.contextmanager
    def frozen(self):
        """It takes connections, and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.thaw()

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait(60)

    def close(self):
        self.kill()
        shutil.rmtree(self.folder)
