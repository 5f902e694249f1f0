"""Parks many sessions on two CPU workers, counts what is left running, and resumes a sample."""

import argparse
import time

import psutil

import moorage


class Counter:
    def __init__(self, start: int) -> None:
        self.total = start

    def add(self, amount: int) -> int:
        self.total += amount
        return self.total


def processes() -> int:
    return len(psutil.Process().children(recursive=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    count = parser.parse_args().sessions
    with moorage.local(workers=2, cpu=True) as client:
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


if __name__ == "__main__":
    main()
