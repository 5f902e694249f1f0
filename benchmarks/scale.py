"""The coordinator with a long history, with many idle workers, and with a mix of short and long.

    python benchmarks/scale.py [history] [idle] [mix] [--jobs 1000000] [--workers 1000]

Each part is measured against the same coordinator without that burden, in the same run.
"""

import argparse
import contextlib
import heapq
import itertools
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil
import zmq
from systems import make_echo

import moorage
from moorage.audit import verify
from moorage_protocol.capabilities.gpu_catalog import simulated_device
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.host.state_dir import Home, take_lock
from moorage_protocol.ids import new_id
from moorage_protocol.model.events import Offer
from moorage_protocol.record import digest_of
from moorage_protocol.transport import sockets
from moorage_protocol.wire import frames
from moorage_protocol.wire.connection import PeerConnection
from moorage_protocol.wire.messages import ToWorker, WorkerHello

MIB = 1 << 20


@contextlib.contextmanager
def state() -> Iterator[Path]:
    """Beside the code, because /tmp may be in memory."""
    with tempfile.TemporaryDirectory(prefix=".state-", dir=Path(__file__).parent) as folder:
        yield Path(folder)


@contextlib.contextmanager
def daemon(*args: object) -> Iterator[subprocess.Popen[bytes]]:
    argv = [sys.executable, "-m", "moorage", *map(str, args)]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def start_seconds(folder: Path, finished: int) -> float:
    """From starting a coordinator to its first answer."""
    began = time.perf_counter()
    with daemon("coordinator", "--dir", folder), moorage.connect(folder, timeout=60) as client:
        assert client.status().jobs["succeeded"] == finished
        return time.perf_counter() - began


def run_jobs(client: moorage.Client, count: int) -> None:
    echo = make_echo()
    for start in range(0, count, 10_000):
        values = range(start, min(start + 10_000, count))
        jobs = [client.submit(echo, value) for value in values]
        assert [job.result() for job in jobs] == list(values)


def history(jobs: int) -> list[str]:
    with state() as folder:
        with (
            daemon("coordinator", "--dir", folder) as coordinator,
            daemon("worker", "--dir", folder, "--cpu", "--workers", 2),
            moorage.connect(folder, timeout=60) as client,
        ):
            while len(client.workers()) < 2:
                time.sleep(0.1)
            sizes = []
            for count in (jobs // 10, jobs - jobs // 10):
                run_jobs(client, count)
                sizes.append(psutil.Process(coordinator.pid).memory_info().rss / MIB)
            coordinator.kill()
        after_kill = start_seconds(folder, jobs)
        pairs = []
        for _ in range(5):
            with state() as new:
                pairs.append((start_seconds(new, 0), start_seconds(folder, jobs)))
        assert (found := verify(folder)).ok, found.problem
    empty, full = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"memory: {sizes[0]:.0f} MiB after {jobs // 10:,} jobs, {sizes[1]:.0f} MiB after {jobs:,}"
    )
    print(f"start: {empty:.2f} s empty, {full:.2f} s after a stop, {after_kill:.2f} s after a kill")
    growth, slowing = sizes[1] / sizes[0], max(full, after_kill) / empty
    print(f"ratios: memory {growth:.2f}, start {full / empty:.2f} and {after_kill / empty:.2f}")
    return ["memory grows over 1.2x"] * (growth > 1.2) + ["a restart takes over 2x"] * (slowing > 2)


class StandIn:
    """A simulated worker that only joins and keeps up its real heartbeat."""

    def __init__(self, context: zmq.Context[sockets.Socket], home: Home, number: int) -> None:
        device = simulated_device("h100")
        report, name, incarnation = Report(device, python="3.12.0"), f"w{number}", new_id()
        offer = Offer(name, incarnation, f"h{number // 8}", 1, digest_of(report), device.memory)
        take_lock(home.worker_lock(name), incarnation)
        identity = frames.WORKER + incarnation.encode() + home.token()
        self._socket = sockets.dial(context, home.address, identity)
        decoder = msgspec.msgpack.Decoder(list[ToWorker])
        self._connection = PeerConnection(decoder, lambda log: WorkerHello(log, offer, report, ()))

    def attend(self) -> float:
        while sockets.has_input(self._socket):
            self._connection.receive(self._socket.recv())
        for frame in self._connection.flush(time.monotonic()):
            sockets.try_send(self._socket, frame)
        return self._connection.due


def core_share(process: psutil.Process, workers: list[StandIn], seconds: float) -> float:
    """Each worker keeps its own time, so the heartbeats come one by one, as a fleet's do."""
    began, used = time.monotonic(), sum(process.cpu_times()[:2])
    due = [(began + random.random(), index) for index in range(len(workers))]
    heapq.heapify(due)
    while due and due[0][0] < began + seconds:
        time.sleep(max(due[0][0] - time.monotonic(), 0))
        heapq.heapreplace(due, (workers[due[0][1]].attend(), due[0][1]))
    time.sleep(max(began + seconds - time.monotonic(), 0))
    return (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - began)


def idle(count: int) -> list[str]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with (
        state() as folder,
        daemon("coordinator", "--dir", folder) as coordinator,
        moorage.connect(folder, timeout=60) as client,
    ):
        process, context = psutil.Process(coordinator.pid), zmq.Context()
        context.set(zmq.MAX_SOCKETS, count + 10)
        alone = core_share(process, [], 10)
        workers = [StandIn(context, Home(folder), number) for number in range(count)]
        while client.status().workers < count:
            core_share(process, workers, 5)
        core_share(process, workers, 10)
        share = core_share(process, workers, 30)
        assert (client.status().workers, client.status().epoch) == (count, 1)
        context.destroy()
    print(f"idle: {share:.1%} of a core with {count:,} simulated workers, {alone:.1%} with none")
    return ["idle workers take over 10% of a core"] * (share > 0.1)


def mix() -> list[str]:
    """The worst case: one function, known to be short, that now and then takes a second."""

    def nap(seconds: float) -> tuple[float, float]:
        began = time.monotonic()
        time.sleep(seconds)
        return began, time.monotonic()

    waits, stuck = [], 0
    with state() as folder, moorage.local(folder, workers=2, cpu=True) as client:
        for place in range(0, 100, 5):
            for _ in range(3):
                [job.result() for job in [client.submit(nap, 0) for _ in range(20)]]
            jobs = [client.submit(nap, 1 if index == place else 0) for index in range(200)]
            runs = [job.result() for job in jobs]
            began, ended = runs.pop(place)
            stuck += sum(start >= ended for start, _ in runs)
            # From the long job's start, the other worker is idle only between short jobs.
            marks = sorted((began, *(t for times in runs for t in times if t > began)))
            waits.append(max((b - a for a, b in itertools.pairwise(marks)), default=0) * 1000)
    print(f"mix: {stuck} of {199 * len(waits)} short jobs waited for a long one's end")
    print(f"     longest pause of the other worker: median {statistics.median(waits):.1f} ms, "
          f"worst {max(waits):.1f} ms, over {len(waits)} rounds")  # fmt: skip
    return ["short jobs waited out a long one"] * bool(stuck)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["history", "idle", "mix"])
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--workers", type=int, default=1000)
    args = parser.parse_args()
    parts = {"history": lambda: history(args.jobs), "idle": lambda: idle(args.workers), "mix": mix}
    if missed := [miss for part in args.parts for miss in parts[part]()]:
        sys.exit("\n".join(f"missed: {miss}" for miss in missed))


if __name__ == "__main__":
    main()
