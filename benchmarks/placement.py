"""Placements per second of the core alone, in a large cluster and in a small one.

Jobs run for 1 to 119 virtual seconds, and new ones keep the queue at its length. The time is that
of `apply` and `decide`. Run it from the repository's root: `python -m benchmarks.placement`.
"""

import argparse
import gc
import heapq
import random
import statistics
import sys
import time
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.policy.decide import decide
from moorage.core.state.apply import apply
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.limits import GIB, MIB
from moorage_protocol.model import events as e
from moorage_protocol.model.work import Ending
from tests.support.fleets import Core, report, work

MODELS = ("t4", "v100", "a10", "l4", "l40s", "rtx4090", "a100", "a100-80gb", "h100", "h200")
DONE = Ending("succeeded", 60_000_000)
SMALL, QUEUED = (100, 1_000), 100_000
WARMING, ROUNDS, PLACEMENTS = 4, 7, 10_000
LEAST_RATE, MOST_RATIO = 20_000, 2


class Mix(NamedTuple):
    memory: range
    whole: float = 0
    tenants: str = "a"
    needs: tuple[str, ...] = ("gpu",)


MIXES = {
    "1 to 14 GiB, by the GiB": Mix(range(GIB, 14 * GIB + 1, GIB)),
    "1 to 14 GiB, by the MiB": Mix(range(GIB, 14 * GIB + 1, MIB)),
    "1 to 24 GiB or a whole GPU; 4 tenants, 5 sets of needs": Mix(
        range(GIB, 24 * GIB + 1, MIB), 0.1, "abcd", ("gpu", "f16", "bf16", "tensor_ops", "cc=8.9")
    ),
}


class Workload:
    def __init__(self, workers: int, queued: int, mix: Mix) -> None:
        self.core, self.random, self.queued, self.mix = Core(), random.Random(0), queued, mix
        self.running: list[tuple[int, int, e.Placed]] = []
        self.jobs = 0
        classes = [report(m, labels=(("zone", zone),)) for m in MODELS for zone in "ab"]
        for number in range(workers):
            self.core.join(f"w{number:05}", classes[number % len(classes)])
        wanted = [Needs.parse(text) for text in mix.needs]
        for needs in wanted:
            self.core.record(e.NeedsDefined(work("", needs).needs, needs))
        self.templates = [work("", needs, tenant=t) for needs in wanted for t in mix.tenants]
        while len(self.core.cluster.queue.buckets) < queued:
            self.record(self.submission())

    def submission(self) -> e.JobSubmitted:
        choose, self.jobs = self.random, self.jobs + 1
        memory = choose.choice(self.mix.memory) * (choose.random() >= self.mix.whole)
        template = choose.choice(self.templates)
        return e.JobSubmitted(replace(template, id=f"j{self.jobs}", memory=memory))

    def record(self, fact: e.Event) -> tuple[int, float]:
        """How many placements followed, and the seconds that it all took."""
        cluster, decisions = self.core.cluster, []
        began = time.perf_counter()
        apply(cluster, fact)
        for decision in decide(cluster, fact):
            apply(cluster, decision)
            decisions.append(decision)
        seconds, count = time.perf_counter() - began, 0
        for ticket, placed in enumerate(decisions, cluster.state.seq - len(decisions) + 1):
            if type(placed) is e.Placed:
                ends = cluster.state.time + self.random.randrange(1000, 119_000)
                heapq.heappush(self.running, (ends, ticket, placed))
                count += 1
        return count, seconds

    def measure(self) -> tuple[float, float]:
        """For each placement: its seconds, and those of submissions that only join the queue."""
        state, queue = self.core.state, self.core.cluster.queue
        placed, placing, joining = 0, 0.0, 0.0
        while placed < PLACEMENTS:
            if len(queue.buckets) < self.queued:
                count, seconds = self.record(self.submission())
                placing, joining = placing + seconds * bool(count), joining + seconds * (not count)
            else:
                state.time, ticket, last = heapq.heappop(self.running)
                count, seconds = self.record(e.AttemptEnded(last.job, ticket, *last.workers, DONE))
                placing += seconds
            placed += count
        return placing / placed, joining / placed


def compare(mix: Mix, workers: int) -> tuple[float, float, float]:
    loads = [Workload(*size, mix) for size in (SMALL, (workers, QUEUED))]
    gc.freeze()  # As the coordinator does.
    rounds = [[load.measure() for load in loads] for _ in range(WARMING + ROUNDS)][WARMING:]
    small, large = (statistics.median(each[size][0] for each in rounds) for size in (0, 1))
    return 1 / large, 1 / statistics.median(sum(each[1]) for each in rounds), large / small


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=10_000, help="of the large cluster")
    workers = parser.parse_args().workers
    gc.set_threshold(20_000)
    print("| jobs | placements/s | with submissions too | cost, large over small |")
    print("|---|--:|--:|--:|")
    met = True
    for name, mix in MIXES.items():
        rate, with_submissions, ratio = compare(mix, workers)
        print(f"| {name} | {rate:,.0f} | {with_submissions:,.0f} | {ratio:.2f} |", flush=True)
        met &= rate >= LEAST_RATE and ratio <= MOST_RATIO
    sys.exit(None if met else f"a row misses {LEAST_RATE} placements/s or {MOST_RATIO} times")


if __name__ == "__main__":
    main()
