"""How many busy workers one coordinator holds.

    python -m benchmarks.fleet [250 1000 4000 8000] [--job-seconds 60] [--seconds 70]

The coordinator is real, has its default settings, and listens on loopback. The workers are
stand-ins, each with a CURVE connection of its own. They join all at once, and a real client keeps
them busy. Another sends a probe job ten times a second to one real worker. Then the coordinator is
killed, and started again. The log says who was lost, and is verified.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import queue
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

import moorage
from benchmarks import stand_in_workers
from benchmarks.stand_in_workers import FILES_EACH, LABEL, Counts
from moorage.audit import verify
from moorage.store import event_log
from moorage.store.sqlite.database import open_for_reading
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import Home
from moorage_protocol.limits import MIB
from moorage_protocol.model import events as e
from moorage_protocol.transport.endpoint import Endpoint

PER_PROCESS = 2000
QUEUED_SHARE = 0.1
"""So many more jobs than workers are unfinished, so that a freed worker always finds one."""
PROBE_SECONDS = 0.1
USABLE_SECONDS = 1.0
"""A fleet is held only if 99% of the probes return within this time."""
PATIENCE_SECONDS = 120.0


class NotHeld(Exception):
    pass


@contextlib.contextmanager
def daemon(*args: object) -> Iterator[psutil.Process]:
    argv = [sys.executable, "-m", "moorage", *map(str, args)]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def cpu_seconds(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def free_address() -> str:
    """Below the ports that connections are given, or one of thousands that redial would take it."""
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    while True:
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port := random.randrange(1024, lowest)))
            return f"tcp://127.0.0.1:{port}"


class StandIns:
    def __init__(self, stack: contextlib.ExitStack, endpoint: Endpoint, count: int) -> None:
        self.count = count
        self.processes: list[psutil.Process] = []
        self._pipes: list[Connection] = []
        each = min(PER_PROCESS, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // (2 * FILES_EACH))
        spawning = multiprocessing.get_context("spawn")
        for first in range(0, count, each):
            ours, theirs = spawning.Pipe()
            args = endpoint, range(first, min(first + each, count)), theirs
            (process := spawning.Process(target=stand_in_workers.serve, args=args)).start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            self.processes.append(psutil.Process(process.pid))
            self._pipes.append(ours)
        for pipe in self._pipes:
            pipe.recv()

    def start(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)

    def counts(self) -> Counts:
        for pipe in self._pipes:
            pipe.send(None)
        parts: list[Counts] = [pipe.recv() for pipe in self._pipes]
        joined, busy = sum((p.joined for p in parts), Counter[int]()), sum(p.busy for p in parts)
        return Counts(joined, busy, max(p.late_seconds for p in parts))

    def wait_until_all(self, doing: str, counted: Callable[[Counts], int]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (so_far := counted(self.counts())) < self.count:
            if time.monotonic() > deadline:
                raise NotHeld(f"only {so_far:,} {doing} after {PATIENCE_SECONDS:.0f} s")
            time.sleep(0.1)

    def wait_until_busy(self) -> None:
        """Some are always between two jobs, so 98% will do."""
        self.wait_until_all("were busy", lambda counts: round(counts.busy / 0.98))


@dataclass
class Load:
    """Submits a job for each that ends."""

    client: moorage.Client
    job_seconds: float
    succeeded: int = 0
    failed: int = 0
    _ended: queue.SimpleQueue[Future[None] | None] = field(default_factory=queue.SimpleQueue)

    def _submit(self, share: float = 1.0) -> None:
        seconds = 1 + share * (random.uniform(0.5, 1.5) * self.job_seconds - 1)
        self.client.submit(time.sleep, seconds).add_done_callback(self._ended.put)

    def _run(self, workers: int) -> None:
        for _ in range(workers):  # As if partly done, so that jobs end at a steady rate at once.
            self._submit(random.random())
        for _ in range(round(workers * QUEUED_SHARE)):
            self._submit()
        while job := self._ended.get():
            self.failed += job.exception() is not None
            self.succeeded += job.exception() is None
            self._submit()

    @contextlib.contextmanager
    def running(self, workers: int) -> Iterator[None]:
        (thread := threading.Thread(target=self._run, args=(workers,))).start()
        try:
            yield
        finally:
            self._ended.put(None)
            thread.join()


def probe(client: moorage.Client, seconds: float, each_second: Callable[[], None]) -> list[float]:
    """Round trips. No probe waits for the one before, or a long pause would count only once."""
    trips: queue.SimpleQueue[float] = queue.SimpleQueue()

    def send(number: int) -> moorage.Job[int]:
        sent = time.monotonic()
        job = client.submit(abs, -number)
        job.add_done_callback(lambda _: trips.put(time.monotonic() - sent))
        return job

    jobs, began = [], time.monotonic()
    for number in itertools.count():
        if time.monotonic() - began >= seconds:
            break
        jobs.append(send(number))
        if number % round(1 / PROBE_SECONDS) == 0:
            each_second()
        time.sleep(max(began + (number + 1) * PROBE_SECONDS - time.monotonic(), 0))
    try:
        assert [job.result(PATIENCE_SECONDS) for job in jobs] == list(range(len(jobs)))
    except TimeoutError:
        raise NotHeld(f"a probe had no result after {PATIENCE_SECONDS:.0f} s") from None
    return [trips.get() for _ in jobs]


@contextlib.contextmanager
def timed(what: str, coordinator: psutil.Process, stand_ins: StandIns) -> Iterator[None]:
    """Prints where the machine's time went, which shows the side that ran out of it."""

    def readings() -> tuple[float, ...]:
        own = cpu_seconds(coordinator), cpu_seconds(*stand_ins.processes)
        return time.monotonic(), *own, psutil.cpu_times().idle

    before = readings()
    try:
        yield
    finally:
        wall, used, theirs, idle = (b - a for a, b in zip(before, readings(), strict=True))
        print(
            f"  {what}: {wall:.1f} s. CPU of the coordinator {used:.1f} s ({used / wall:.0%} of a "
            f"core), of the stand-ins {theirs / wall:.0%}, idle {idle / wall:.0%}, "
            f"all else {max(psutil.cpu_count() - (used + theirs + idle) / wall, 0):.0%}"
        )


def hold(load: Load, prober: moorage.Client, stand_ins: StandIns, seconds: float) -> float:
    """Returns the round trip that 99% of the probes were within."""
    samples: list[Counts] = []
    stand_ins.counts()  # Forget how late they were before.
    began, before = time.monotonic(), load.succeeded
    trips = probe(prober, seconds, lambda: samples.append(stand_ins.counts()))
    rate = (load.succeeded - before) / (time.monotonic() - began)
    busy = statistics.mean(sample.busy for sample in samples) / stand_ins.count
    late = max(sample.late_seconds for sample in samples)
    p99 = statistics.quantiles(trips, n=100, method="inclusive")[-1]
    print(f"  {rate:.1f} jobs/s, {busy:.1%} busy, no stand-in over {late * 1000:.0f} ms late")
    print(
        f"  round trip of {len(trips)} probes: median {statistics.median(trips) * 1000:.1f} ms, "
        f"p99 {p99 * 1000:.1f} ms, longest {max(trips) * 1000:.0f} ms"
    )
    return p99


def run(folder: Path, count: int, job_seconds: float, seconds: float) -> None:
    state, keys = folder / "state", {role: folder / f"{role}.key" for role in ("worker", "client")}
    command = "coordinator", "--dir", state, "--listen", free_address()
    # The coordinator ends last, because a client that closes waits for its answer.
    with contextlib.ExitStack() as coordinators, contextlib.ExitStack() as stack:
        coordinator = coordinators.enter_context(daemon(*command))
        with moorage.connect(state, timeout=60) as owner:
            for role, file in keys.items():
                owner.keys.create(role, file, role=role)

        def client_for(role: str) -> moorage.Client:
            client = moorage.connect(key=keys["client"])
            stack.callback(client.close)
            return client.options(needs=moorage.Needs(labels={"role": role}), wait=True)

        host = "--dir", folder / "host", "--key", keys["worker"]
        stack.enter_context(daemon("worker", *host, "--cpu", "--label", "role=probe"))
        load, prober = Load(client_for(LABEL), job_seconds), client_for("probe")
        prober.submit(abs, 0).result(PATIENCE_SECONDS)
        stand_ins = StandIns(stack, Endpoint.of(str(folder), str(keys["worker"])), count)
        with timed("all join", coordinator, stand_ins):
            stand_ins.start()
            stand_ins.wait_until_all("had joined", lambda counts: counts.joined[1])
        with timed("each gets a job", coordinator, stand_ins):
            stack.enter_context(load.running(count))
            stand_ins.wait_until_busy()
        with timed("at work", coordinator, stand_ins):
            p99 = hold(load, prober, stand_ins, seconds)
        print(f"  the coordinator's memory: {coordinator.memory_info().rss / MIB:.0f} MiB")
        coordinator.kill()
        coordinator = coordinators.enter_context(daemon(*command))
        with timed("all are back after a SIGKILL", coordinator, stand_ins):
            stand_ins.wait_until_all("were back", lambda counts: counts.joined[2])
        with timed("all are busy again", coordinator, stand_ins):
            stand_ins.wait_until_busy()
        with timed("the next 10 s", coordinator, stand_ins):
            p99 = max(p99, hold(load, prober, stand_ins, 10))
        print(f"  the new coordinator's memory: {coordinator.memory_info().rss / MIB:.0f} MiB")
    if load.failed:
        raise NotHeld(f"{load.failed:,} jobs failed")
    if p99 > USABLE_SECONDS:
        raise NotHeld(f"over 1% of the probes took more than {USABLE_SECONDS:.0f} s")


def check_log(state: Path) -> list[str]:
    """The stand-ins end less than a lease before the coordinator, so any loss is a wrong one."""
    home, workers, attempts = Home(state), 0, 0
    with contextlib.closing(open_for_reading(home.log)) as db:
        for batch, _ in event_log.read(db, event_log.Head(), home.history):
            workers += sum(type(one) is e.WorkerGone and one.why != "left" for one in batch.events)
            attempts += sum(type(one) is e.AttemptLost for one in batch.events)
    found = verify(state)
    print(f"  wrongly lost: {workers:,} workers, {attempts:,} attempts")
    print(f"  the log of {found.events:,} events: {found.problem or 'verified'}")
    losses = ["workers or attempts were lost"] * bool(workers or attempts)
    return losses + ["the log does not verify"] * (not found.ok)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[250, 1000, 4000, 8000])
    parser.add_argument("--job-seconds", type=float, default=60, help="a job's mean length")
    parser.add_argument("--seconds", type=float, default=70, help="how long the fleet works")
    args = parser.parse_args()
    if args.seconds <= CoordinatorConfig().lease:
        print("That is within one lease, so this run cannot show that no worker is lost.")
    missed = []
    for count in args.sizes:
        print(f"{count:,} stand-in workers, with jobs of {args.job_seconds:g} s on average")
        # Beside the code, because /tmp may be in memory.
        with tempfile.TemporaryDirectory(prefix=".state-", dir=Path(__file__).parent) as folder:
            problems = []
            try:
                run(Path(folder), count, args.job_seconds, args.seconds)
            except NotHeld as problem:
                problems.append(str(problem))
            problems += check_log(Path(folder) / "state")
        missed += [f"not held with {count:,} workers: {problem}" for problem in problems]
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
