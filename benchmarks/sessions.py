"""Small sessions on two CPU workers: calls under "auto" and "replay", and many that are parked."""

import argparse
import contextlib
import re
import statistics
import sys
import time
from typing import Any

import psutil

import moorage

LEAST_RATIO = 0.8


class Counter:
    def __init__(self, start: int) -> None:
        self.total = start

    def add(self, amount: int) -> int:
        self.total += amount
        return self.total


def processes() -> int:
    """Without templates, of which a worker keeps at most five, and its one launcher."""
    children = psutil.Process().children(recursive=True)
    count = 0
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):  # It has just ended.
            count += not re.search(r"runner.template|isolation.launcher", str(child.cmdline()))
    return count


def rates(client: moorage.Client, recovery: Any) -> tuple[float, float]:
    """Calls per second, pipelined and one at a time."""
    with client.options(recovery=recovery).session(Counter, 0) as session:
        session.call("add", 0).result()
        began = time.perf_counter()
        assert [session.call("add", 1) for _ in range(5000)][-1].result() == 5000
        middle = time.perf_counter()
        for _ in range(500):
            session.call("add", 1).result()
        return 5000 / (middle - began), 500 / (time.perf_counter() - middle)


def compare(client: moorage.Client) -> float:
    """The lower of the two ratios."""
    runs = [(*rates(client, "auto"), *rates(client, "replay")) for _ in range(5)]
    medians = [statistics.median(column) for column in zip(*runs, strict=True)]
    pairs = {"pipelined": medians[0::2], "one at a time": medians[1::2]}
    for how, (auto, replay) in pairs.items():
        print(f"calls/s, {how}: {auto:,.0f} auto, {replay:,.0f} replay, {auto / replay:.2f} times")
    return min(auto / replay for auto, replay in pairs.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    count = parser.parse_args().sessions
    with moorage.local(workers=2, cpu=True) as client:
        ratio = compare(client)
        before, began = processes(), time.perf_counter()
        sessions = [client.session(Counter, n) for n in range(count)]
        calls = [session.call("add", 1) for session in sessions]
        assert [call.result() for call in calls] == [n + 1 for n in range(count)]
        for session in sessions:
            session.park()
        assert [session.state for session in client.sessions()] == ["parked"] * count
        print(f"{count} sessions opened, called and parked in {time.perf_counter() - began:.0f} s")
        print(f"processes: {before} before, {processes()} with all of them parked")
        assert processes() <= before
        times = []
        for n in range(0, count, max(count // 21, 1)):
            began = time.perf_counter()
            assert sessions[n].call("add", 1).result() == n + 2
            times.append(time.perf_counter() - began)
            sessions[n].park()
        print(f"a call to a parked session: {sorted(times)[len(times) // 2]:.2f} s at the median")
    if ratio < LEAST_RATIO:
        sys.exit("the target for calls is missed")


if __name__ == "__main__":
    main()
