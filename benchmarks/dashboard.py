"""How long each page of the dashboard takes, on a large cluster and on a small one.

    python benchmarks/dashboard.py [--workers 1000] [--jobs 1000000] [--dir DIR]

The logs are written by the real ledger, and served by the real coordinator and `moorage web`. The
workers are stand-ins: each joins over a socket of its own, keeps its job, and sends no heartbeat.
The timeline reads its history over the first 20 requests, so fewer than 41 repeats flatter it. A
log that is used again has aged, which empties the timeline of the last 15 minutes.
"""

import argparse
import contextlib
import http.client
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import zmq

import moorage
from moorage.core.policy.decide import POLICY
from moorage.store import snapshots
from moorage.store.ledger import Ledger
from moorage.store.sqlite.database import open_for_reading, open_for_writing
from moorage_protocol.capabilities.gpu_catalog import simulated_device
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.host.state_dir import Home, take_lock
from moorage_protocol.ids import new_id
from moorage_protocol.limits import GIB, RELEASE
from moorage_protocol.model import events as e
from moorage_protocol.model.work import Ending, Work
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_protocol.record import digest_of
from moorage_protocol.transport import sockets
from moorage_protocol.wire import frames
from moorage_protocol.wire.messages import WorkerHello

MOORAGE = [sys.executable, "-m", "moorage"]
CARDS = ("t4", "v100", "a10", "l4", "a100", "l40s", "h100", "h200")
NEEDS = (Needs(), Needs(), Needs(bf16=True))
TENANTS = 20
QUEUED = 10
"""For each worker, at the end."""
LENGTH_MS = 50_000
FOREVER_MS = 10**12


def make_log(home: Home, workers: int, jobs: int) -> None:
    """Its jobs take 50 seconds each, and the last of them ends now."""
    home.prepare()
    files, pace = PayloadFiles(home.payloads), LENGTH_MS / workers
    began = time.time() * 1000 - jobs * pace
    with contextlib.closing(open_for_writing(home.log)) as db:
        db.execute("PRAGMA synchronous = OFF")
        ledger, running = Ledger(db, files), deque[tuple[int, e.Placed]]()
        state, needs = ledger.cluster.state, [digest_of(each) for each in NEEDS]

        def record(fact: e.Event, data: bytes | None = None) -> None:
            decided = ledger.record(fact, data)
            numbered = enumerate(decided.decisions, decided.first)
            running.extend((ticket, each) for ticket, each in numbered if type(each) is e.Placed)

        ledger.begin(int(began))
        ledger.record(e.CoordinatorStarted(1, POLICY, RELEASE, 60_000, FOREVER_MS, 30_000))
        for each in dict.fromkeys(NEEDS):
            ledger.record(e.NeedsDefined(digest_of(each), each))
        for n in range(workers):
            device = simulated_device(CARDS[n % len(CARDS)])
            report = Report(device, python="3.12.0", cpus=32, host_memory=256 * GIB)
            if (digest := digest_of(report)) not in state.reports:
                ledger.record(e.ReportDefined(digest, report))
            offer = e.Offer(f"w{n}", new_id(), f"host{n // 8}", n, digest, device.memory, f"G{n}")
            ledger.record(e.WorkerOffered(offer))

        def submit(n: int) -> None:
            (ref, data), tenant = files.store([os.urandom(20)]), f"team{n % TENANTS}"
            work = Work(new_id(), tenant, "user", f"step-{n}", "0" * 16, ref, needs[n % len(needs)])
            record(e.JobSubmitted(work), data)

        for n in range(jobs + workers):
            if n >= workers:
                ticket, placed = running.popleft()
                ending = Ending("succeeded", LENGTH_MS * 1000)
                record(e.AttemptEnded(placed.job, ticket, placed.workers[0], ending))
                if n % max(workers // 50, 1) == 0:
                    ledger.commit()
                    ledger.begin(int(began + (n - workers) * pace))
            submit(n)
        for n in range(QUEUED * workers):
            submit(jobs + workers + n)
            if n % 64 == 0:
                ledger.commit()
                ledger.begin(0)
        ledger.commit(snapshot=True)


@contextlib.contextmanager
def started(*args: object) -> Iterator[subprocess.Popen[str]]:
    argv, quiet = [*MOORAGE, *map(str, args)], subprocess.DEVNULL
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=quiet, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def coordinated(home: Home) -> Iterator[None]:
    """A coordinator that all the workers of its log have rejoined."""
    with contextlib.closing(open_for_reading(home.log)) as db:
        state = snapshots.load(db).state
    held = {job.attempts[-1].placed for job in state.jobs.values() if job.phase == "running"}
    tickets = {placed.workers[0]: state.jobs[placed.job].attempts[-1].ticket for placed in held}
    context, header = zmq.Context(), frames.Header(frames.Kind.DATA, 0, 1)
    context.set(zmq.MAX_SOCKETS, len(state.workers) + 10)
    dialled = []
    for name, worker in state.workers.items():
        offer = worker.offer
        take_lock(home.worker_lock(name), offer.incarnation)
        its = (tickets[name],) if name in tickets else ()
        hello = WorkerHello("", offer, state.reports[offer.report], its)
        identity = frames.WORKER + offer.incarnation.encode() + home.token()
        dialled.append(sockets.dial(context, home.address, identity))
        dialled[-1].send(frames.pack(header, [hello]))
    with started("coordinator", "--dir", home.path, "--lease", "1d"):
        with moorage.connect(home.path, timeout=120) as client:
            while any(worker.state != "present" for worker in client.workers()):
                time.sleep(1)
        yield
    context.destroy()


class Browser:
    def __init__(self, link: str) -> None:
        parts = urlsplit(link)
        self._port, self._token = parts.port, parts.query.removeprefix("token=")

    def get(self, path: str) -> str:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {self._token}"})
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status == 200, (path, response.status)
        return text

    def milliseconds(self, path: str) -> float:
        began = time.perf_counter()
        self.get(path)
        return 1000 * (time.perf_counter() - began)

    def link(self, path: str, to: str) -> str:
        return re.findall(rf'href="({to}\?[^"]+)"', self.get(path))[-1]


def pages(browser: Browser, workers: int) -> dict[str, str]:
    oldest = browser.link(f"/jobs?state=succeeded&before={4 * workers}", "/job")
    return {
        "overview": "/",
        "workers": "/workers",
        "worker": "/worker?name=w0",
        "capabilities": "/capabilities",
        "queue": "/queue",
        "queue, its end": f"/queue?offset={QUEUED * workers - 50}",
        "jobs": "/jobs",
        "jobs, succeeded": "/jobs?state=succeeded",
        "jobs, a search with no match": "/jobs?tenant=nobody",
        "job, old": oldest,
        "job, queued": browser.link("/queue", "/job"),
        "sessions": "/sessions",
        "tenants": "/tenants",
        "utilisation": "/utilisation",
        "models": "/models",
        "pools": "/pools",
        "timeline, 15 minutes": "/timeline",
        "timeline, 7 days": "/timeline?period=7d",
        "events": "/events",
        "decision, old": browser.link(oldest, "/event"),
        "verification": "/verification",
        "usage": "/usage",  # Last, since the log is added up meanwhile.
    }


def measure(home: Home, workers: int, repeats: int) -> dict[str, tuple[float, float]]:
    """Each page's median and slowest time. The check that `moorage web` starts runs meanwhile."""
    with started("web", "--dir", home.path, "--port", 0) as web:
        browser, found = Browser(web.stdout.readline().split()[1]), {}
        for name, path in pages(browser, workers).items():
            times = [browser.milliseconds(path) for _ in range(repeats)]
            found[name] = statistics.median(times), max(times)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1_000_000, help="how many have finished")
    parser.add_argument("--repeats", type=int, default=45)
    parser.add_argument("--dir", type=Path, help="keep the logs here, and use them again")
    args = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    columns = {}
    with tempfile.TemporaryDirectory() as scratch:
        for size, workers, jobs in (("small", 8, 1000), ("large", args.workers, args.jobs)):
            home = Home((args.dir or Path(scratch)) / f"{workers}-{jobs}")
            if not home.log.exists():
                make_log(home, workers, jobs)
            print(f"{size}: {workers:,} workers, {jobs:,} finished, {QUEUED * workers:,} queued")
            with coordinated(home):
                columns[size] = measure(home, workers, args.repeats)
        columns["large, offline"] = measure(home, workers, args.repeats)
    print(f"{'ms: median (slowest)':30}", *(f"{name:>15}" for name in columns))
    for page in columns["small"]:
        cells = ("{:.0f} ({:.0f})".format(*column[page]) for column in columns.values())
        print(f"{page:30}", *(f"{cell:>15}" for cell in cells))


if __name__ == "__main__":
    main()
