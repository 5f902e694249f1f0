"""Keeps a cluster busy until standard input closes, and prints what became of each job.

Each job that must start at most once leaves a line in the file that the first argument
names. With a second, there is also always one job whose input and result have that many bytes.
"""

import functools
import hashlib
import itertools
import json
import os
import select
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import moorage

_OUT = 150
_printing = threading.Lock()


def backwards(data):
    time.sleep(0.01)
    return data[::-1]


def once(path, data):
    with open(path, "a") as starts:
        print(data.hex(), file=starts)
    return backwards(data)


class Chain:
    def __init__(self):
        self.value, self.ballast = b"", os.urandom(100_000)

    def add(self, data):
        self.value = hashlib.sha256(self.value + data).digest()
        return self.value


def report(kind, began, wanted, job, **more):
    error = job.exception()
    result = type(error).__name__ if error else "right" if job.result() == wanted else "wrong"
    line = {"id": job.id, "kind": kind, "began": began, "ended": time.monotonic(), "result": result}
    with _printing:
        print(json.dumps(line | more), flush=True)


def flip(path, data):
    """Its job has retries, so it may start again, if its worker is lost."""
    with open(path, "a") as starts:
        print(data[:16].hex(), file=starts)
    return data[::-1]


def keep_one_huge(client, starts, size, stop):
    while not stop.is_set():
        began, data = time.monotonic(), os.urandom(size)
        job = client.submit(flip, f"{starts}-huge", data)
        report("huge", began, data[::-1], job, mark=data[:16].hex())


def main(starts, huge=None):
    with moorage.connect(timeout=60) as client:
        patient = client.options(needs="memory=200MiB", retries=20, wait=True)
        session = patient.options(checkpoint_every=20).session(Chain)
        twin, out = Chain(), []
        kinds = itertools.cycle(["small", "call", "once", "small", "call", "small"] * 4 + ["large"])
        stop, beside = threading.Event(), ThreadPoolExecutor(1)
        roomy = patient.options(needs="memory=600MiB")
        huge = huge and beside.submit(keep_one_huge, roomy, starts, int(huge), stop)
        while not select.select([sys.stdin], [], [], 0.02)[0]:
            if len(out := [job for job in out if not job.done()]) >= _OUT:
                continue
            kind, began = next(kinds), time.monotonic()
            data = os.urandom(2_000_000 if kind == "large" else 16)
            if kind == "call":
                job, wanted = session.call("add", data), twin.add(data)
            elif kind == "once":
                job, wanted = patient.options(retries=0).submit(once, starts, data), data[::-1]
            else:
                job, wanted = patient.submit(backwards, data), data[::-1]
            job.add_done_callback(functools.partial(report, kind, began, wanted))
            out.append(job)
        stop.set()
        if huge:
            huge.result()
        session.close()
        client.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
