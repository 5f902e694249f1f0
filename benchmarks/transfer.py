"""A large payload between a client and a remote worker: `make bench-transfer`.

Both have keys, and reach the coordinator over loopback TCP. An argument is timed from `submit`
until the job's function has it, and a result from the function's return until the client has it.
So hashing, syncing and loading count too. The set-ups take turns, and medians are reported.

The coordinator's bytes are counted in a further round under strace, which is not timed. They are
all that it reads and writes, on sockets and files.
"""

import argparse
import compileall
import contextlib
import io
import json
import mmap
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("protocol", "runtime", "workers")
MOORAGE = (sys.executable, "-P", "-m", "moorage")
MIB = 1 << 20
OF_PLAIN, OVER_EARLIER, MOST_CARRIED = 0.7, 2.0, 0.01
CALLS = (
    "read,write,readv,writev,pread64,pwrite64,preadv,pwritev,preadv2,pwritev2,"
    "recvfrom,sendto,recvmsg,sendmsg,sendfile,splice,copy_file_range"
)
WARM = "BENCH_WARM_MEMORY"
Figures = dict[str, float]


def noise(size: int) -> np.ndarray:
    return np.random.default_rng().bit_generator.random_raw(size // 8)


def warm_memory(size: int, is_wanted: bool) -> None:
    if is_wanted:
        size = min(4 * size, psutil.virtual_memory().available // 2)
        with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def take(data: np.ndarray) -> tuple[float, int]:
    return time.monotonic(), zlib.crc32(data)


def give(size: int, is_warm: bool = False) -> tuple[np.ndarray, int, float, float]:
    before = time.process_time()
    data = noise(size)
    checksum = zlib.crc32(data)
    warm_memory(size, is_warm)
    return data, checksum, time.process_time() - before, time.monotonic()


def cpu_seconds() -> float:
    """Of the whole benchmark's processes, with the S3 server."""
    total, top = 0.0, psutil.Process().parent()
    for process in top.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def carried(trace: Path, start: int) -> int:
    with trace.open("rb") as file:
        file.seek(start)
        return sum(map(int, re.findall(rb"\) += (\d+)$", file.read(), re.MULTILINE)))


@contextlib.contextmanager
def cluster(folder: Path, flags: list[str], prefix: list[str]) -> Iterator[Any]:
    """Only the coordinator has the bucket's credentials."""
    import moorage

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    credentials = {name: os.environ.pop(name) for name in list(os.environ) if "AWS_" in name}
    os.environ |= {"XDG_CONFIG_HOME": str(folder), "XDG_STATE_HOME": str(folder)}
    with contextlib.ExitStack() as stack:

        def start(*argv: object, **variables: str) -> None:
            how = {"env": os.environ | variables, "stdout": log, "stderr": log}
            process = subprocess.Popen([*map(str, argv)], **how)
            stack.callback(process.wait)
            stack.callback(process.terminate)

        log = stack.enter_context((folder / "log").open("w"))
        where = "--dir", folder / "state", "--listen", address
        start(*prefix, *MOORAGE, "coordinator", *where, *flags, **credentials)
        try:
            with moorage.connect(folder / "state", timeout=120) as owner:
                owner.keys.create("far", folder / "far.key", role="worker")
                owner.keys.create("ann", folder / "ann.key", tenant="lab")
            start(*MOORAGE, "worker", "--cpu", "--dir", folder / "far", "--key", folder / "far.key")
            with moorage.connect(key=folder / "ann.key", timeout=120) as client:
                yield client.options(wait=True)
        except Exception:
            print((folder / "log").read_text(), file=sys.stderr)
            raise


def through_moorage(folder: Path, size: int, flags: list[str], is_traced: bool) -> Figures:
    trace = folder / "trace"
    tracing = ["strace", "-D", "-f", "-qq", "-s0", f"--trace={CALLS}", f"--output={trace}"]
    with cluster(folder, flags, tracing * is_traced) as client:
        client.submit(take, noise(8 * MIB)).result(120)  # Starts a runner, and imports.
        client.submit(give, 8 * MIB).result()
        data = noise(size)
        warm_memory(size, WARM in os.environ)
        traced, cpu, start = is_traced and trace.stat().st_size, cpu_seconds(), time.monotonic()
        arrived, checksum = client.submit(take, data).result()
        found = {"to": arrived - start, "to_cpu": cpu_seconds() - cpu}
        before = time.process_time()
        assert checksum == zlib.crc32(data)
        found["to_cpu"] -= time.process_time() - before  # The job has done the same.
        if is_traced:
            return {"carried": carried(trace, traced) / size}
        del data
        cpu = cpu_seconds()
        data, checksum, making, start = client.submit(give, size, WARM in os.environ).result()
        found |= {"from": time.monotonic() - start, "from_cpu": cpu_seconds() - cpu - making}
        assert checksum == zlib.crc32(data)
    return found


def through_boto3(folder: Path, size: int, endpoint: str) -> Figures:
    """From memory to a file, as an argument goes from a client to a worker's folder."""
    import boto3

    client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
    for each in (8 * MIB, size):
        data = noise(each).tobytes()
        warm_memory(each, WARM in os.environ)
        cpu, start = cpu_seconds(), time.monotonic()
        client.upload_fileobj(io.BytesIO(data), "probe", "plain")
        client.download_file("probe", "plain", str(folder / "plain"))
        found = {"to": time.monotonic() - start, "to_cpu": cpu_seconds() - cpu}
        assert (folder / "plain").read_bytes() == data
        client.delete_object(Bucket="probe", Key="plain")
    return found


def measure(size: int, endpoint: str = "", flags: Any = (), is_traced: bool = False) -> Figures:
    # Beside the code, because /tmp may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix=".state-", dir=Path(__file__).parent) as folder:
        if endpoint:
            return through_boto3(Path(folder), size, endpoint)
        return through_moorage(Path(folder), size, flags, is_traced)


def run_once(top: Path, variables: dict[str, str], **how: object) -> Figures:
    os.sync()  # Or this one would pay for what the one before has written.
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= variables | {"PYTHONPATH": ":".join(str(top / name) for name in FOLDERS)}
    argv = [sys.executable, __file__, "--once", json.dumps(how)]
    return json.loads(subprocess.check_output(argv, env=env))


def medians(rounds: list[dict[str, Figures]]) -> dict[str, Figures]:
    return {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in figures}
        for name, figures in rounds[0].items()
    }


def show(found: dict[str, Figures], size: int) -> None:
    print(f"{'':28}{'client to worker':>26}{'worker to client':>26}")
    print(f"{'':28}" + f"{'s':>10}{'MiB/s':>8}{'CPU s':>8}" * 2)
    for name, figures in found.items():
        cells = (
            f"{figures[way]:10.2f}{size / MIB / figures[way]:8.0f}{figures[f'{way}_cpu']:8.2f}"
            for way in ("to", "from")
            if way in figures
        )
        print(f"{name:28}{''.join(cells)}")


def compare(title: str, ours: Figures, other: Figures, way: str, least: float) -> list[str]:
    ratio, by_cpu = (other[key] / ours[key] for key in (way, f"{way}_cpu"))
    print(f"{title}: {ratio:.2f} (by CPU time {by_cpu:.2f}; wanted {least} or more)")
    return [f"missed: {title}"] * (ratio < least)


def with_bucket(size: int, count: int) -> list[str]:
    sys.path.append(str(ROOT))
    from tests.support.s3 import CREDENTIALS, S3

    with contextlib.closing(S3()) as s3:

        def ours(prefix: str, **how: object) -> Figures:
            flags = ["--objects", s3.url("probe", prefix)]
            figures = run_once(ROOT, CREDENTIALS, size=size, flags=flags, **how)
            for name in s3.names("probe", f"{prefix}/"):
                s3.client.delete_object(Bucket="probe", Key=name)
            return figures

        def plain() -> Figures:
            return run_once(ROOT, CREDENTIALS, size=size, endpoint=s3.endpoint)

        found = medians([{"bucket": ours(f"round{n}"), "boto3": plain()} for n in range(count)])
        share = ours("traced", is_traced=True)["carried"]
    control = run_once(ROOT, {}, size=size, is_traced=True)["carried"]
    assert control >= 4, "without a bucket, each byte passes a socket twice and a file twice"
    show(found, size)
    missed = compare("speed over boto3's", found["bucket"], found["boto3"], "to", OF_PLAIN)
    print(f"the coordinator's bytes: {share:.3%} of the payload ({control:.0%} without a bucket)\n")
    return missed + ["missed: the coordinator's bytes"] * (share >= MOST_CARRIED)


def without_bucket(size: int, count: int, commit: str) -> list[str]:
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, *FOLDERS])
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        for name in FOLDERS:
            compileall.compile_dir(Path(folder, name), quiet=1)
        sides = {
            "no bucket": (ROOT, {}),
            commit: (Path(folder), {}),
            "no bucket, one port": (ROOT, {"MOORAGE_TRANSFER_PORT": "none"}),
        }
        rounds = [
            {name: run_once(*side, size=size) for name, side in sides.items()} for _ in range(count)
        ]
    show(found := medians(rounds), size)
    missed = []
    for way in ("to", "from"):
        title = f"speed {way} a worker over {commit}'s"
        missed += compare(title, found["no bucket"], found[commit], way, OVER_EARLIER)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--commit", default="73bfece", help="by default, that of 0.2.0")
    parser.add_argument("--only", choices=("bucket", "folder"))
    parser.add_argument(
        "--warm-memory",
        action="store_true",
        help="touch free memory before each transfer, for a virtual machine whose host takes it "
        "back: a page's first use then costs more than its transfer",
    )
    parser.add_argument("--once", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.once:
        print(json.dumps(measure(**json.loads(args.once))))
        return
    if args.only != "folder" and not shutil.which("strace"):
        sys.exit("counting the coordinator's bytes needs strace: apt-get install strace")

    if args.warm_memory:
        os.environ[WARM] = "1"
    print(f"{args.mib} MiB, {args.rounds} rounds, {len(os.sched_getaffinity(0))} cores\n")
    missed = []
    if args.only != "folder":
        missed += with_bucket(args.mib * MIB, args.rounds)
    if args.only != "bucket":
        missed += without_bucket(args.mib * MIB, args.rounds, args.commit)
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
