"""Finding and ending every process that a job started, wherever it has moved to.

A process belongs to a job if it is in the session of the job's first process, has the job's mark
in its environment, or descends from one that does. Run as a module, this ends what a dead worker
left behind; its arguments are the worker's mark and its children's pids.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection

MARK = "MOORAGE_FAMILY"


def members(mark: str, sessions: Collection[int]) -> list[int]:
    """Live processes in one of `sessions`, or whose mark starts with `mark`, and their children."""
    needle = f"\0{MARK}={mark}".encode()
    found: list[int] = []
    children: dict[int, list[int]] = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        with contextlib.suppress(OSError, ValueError):
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            state, parent, _, session = fields[:4]
            if state == b"Z" and int(fields[17]) <= 1:  # With more threads, it is not gone yet.
                continue
            if int(session) in sessions:
                found.append(pid)
                continue
            children.setdefault(int(parent), []).append(pid)
            with open(f"/proc/{pid}/environ", "rb") as file:
                if needle in b"\0" + file.read():
                    found.append(pid)
    for pid in found:  # It grows as it is walked.
        found += children.pop(pid, ())
    return list(dict.fromkeys(found))


def send(pids: Collection[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end(mark: str, sessions: Collection[int], patience: float = 0.0) -> None:
    """Give them `patience` seconds to go by themselves, then kill them until none is left."""
    kill_at = time.monotonic() + patience
    # One that is stuck in the kernel cannot be killed, and must not be waited on for ever.
    while (pids := members(mark, sessions)) and (now := time.monotonic()) < kill_at + 30:
        if now >= kill_at:
            send(pids, signal.SIGKILL)
        time.sleep(0.02)


if __name__ == "__main__":
    end(sys.argv[1], set(map(int, sys.argv[2:])))
