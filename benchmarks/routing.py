"""Compares the routings in the simulator: on a Mooncake trace, and on synthetic workloads."""

import argparse
import itertools
import random
import typing
from collections.abc import Iterator
from pathlib import Path

from moorage.simulation.clock import SECOND
from moorage.simulation.inputs.fleets import read_fleet
from moorage.simulation.inputs.traces.formats import read_trace
from moorage.simulation.run import simulate
from moorage.simulation.settings import SimulationSettings
from moorage.simulation.workload import TRACE_BLOCK, ChatRequest, Workload
from moorage_protocol.model.events import Routing

Prompts = Iterator[list[int]]


def hot_prefix(rng: random.Random, new: Iterator[int]) -> Prompts:
    """Nine requests in ten start with the same 32 blocks."""
    hot = list(itertools.islice(new, 32))
    while True:
        own = list(itertools.islice(new, rng.randint(1, 4)))
        yield hot + own if rng.random() < 0.9 else own


def chats(rng: random.Random, new: Iterator[int]) -> Prompts:
    """500 conversations at a time, of five turns on average, under one system prompt."""
    system = [next(new)]
    live = [system] * 500
    while True:
        index = rng.randrange(len(live))
        prompt = live[index] + list(itertools.islice(new, rng.randint(1, 6)))
        live[index] = prompt if rng.random() < 0.8 else system
        yield prompt


def documents(rng: random.Random, new: Iterator[int]) -> Prompts:
    """Questions on 500 documents, whose popularity follows Zipf's law."""
    texts = [list(itertools.islice(new, rng.randint(8, 40))) for _ in range(500)]
    weights = [1 / rank for rank in range(1, len(texts) + 1)]
    while True:
        yield [*rng.choices(texts, weights)[0], next(new)]


def full_caches(rng: random.Random, new: Iterator[int]) -> Prompts:
    """100 equally popular documents, which fit in 8 caches of 1,000 only if none is copied much."""
    texts = [list(itertools.islice(new, 60)) for _ in range(100)]
    while True:
        yield [*rng.choice(texts), next(new)]


def short_prompts(rng: random.Random, new: Iterator[int]) -> Prompts:
    """One of 1,000 blocks and then a new one, so that a hit saves little."""
    starts = list(itertools.islice(new, 1000))
    while True:
        yield [rng.choice(starts), next(new)]


def no_sharing(rng: random.Random, new: Iterator[int]) -> Prompts:
    while True:
        yield list(itertools.islice(new, rng.randint(1, 32)))


SYNTHETIC = {
    make.__name__: make
    for make in (hot_prefix, chats, documents, full_caches, short_prompts, no_sharing)
}


def synthetic(name: str, count: int, seed: int = 0) -> Workload:
    """Poisson arrivals, and replies of 300 tokens on average."""
    rng, time, requests = random.Random(seed), 0, []
    for blocks in itertools.islice(SYNTHETIC[name](rng, itertools.count()), count):
        reply = 1 + int(rng.expovariate(1 / 300))
        requests.append(ChatRequest(time, tuple(blocks), len(blocks) * TRACE_BLOCK, reply))
        time += int(rng.expovariate(1) * SECOND)
    return Workload(requests=requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", help=f"a trace's path, or {', '.join(SYNTHETIC)}")
    parser.add_argument("--fleet", nargs="+", default=["8xh100"])
    parser.add_argument("--cache-blocks", nargs="+", type=int, default=[1000, 4000])
    parser.add_argument("--routing", nargs="+", default=typing.get_args(Routing))
    parser.add_argument("--utilisation", type=float, default=0.7)
    parser.add_argument("--requests", type=int, default=6000, help="of a synthetic workload")
    args = parser.parse_args()
    print(
        "| workload | fleet | blocks | routing | hit rate | of pooled | max load | utilisation "
        "| p95 first token |\n|---|---|--:|---|--:|--:|--:|--:|--:|"
    )
    for name in args.workloads:
        workload = synthetic(name, args.requests) if name in SYNTHETIC else read_trace(Path(name))
        for fleet, blocks, routing in itertools.product(
            args.fleet, args.cache_blocks, args.routing
        ):
            setup = SimulationSettings(
                routing=routing, utilisation=args.utilisation, cache_blocks=blocks
            )
            found = simulate(workload, read_fleet(fleet), setup).result
            hits, pooled = found.hit_rate or 0, found.pooled_hit_rate
            print(
                f"| {Path(name).stem} | {fleet} | {blocks:,} | `{routing}` | {hits:.1%} "
                f"| {f'{hits / pooled:.1%}' if pooled else '-'} | {found.max_load_ratio:.2f} "
                f"| {found.utilisation:.0%} | {found.time_to_first_token.p95:.2f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
