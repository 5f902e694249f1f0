"""Jobs that all need something else share a few buckets, and are placed as if they did not."""

import random

import msgspec
import pytest

from moorage.core.state import parameters
from moorage.core.state.amounts_index import AmountTree
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import State
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.limits import GIB
from moorage_protocol.model import events as e
from tests.support.fleets import Core, report


@pytest.mark.parametrize("seed", range(3))
def test_the_tree_finds_the_first_that_fits(seed):
    draw, tree, entries = random.Random(seed), AmountTree(), {}
    for step in range(9000):
        if entries and draw.random() < (0.2 if step < 5000 else 0.8):
            tree.remove(rank := draw.choice([min, max, lambda e: draw.choice([*e])])(entries))
            del entries[rank]
        elif (rank := draw.randrange(-(10**6), 10**6)) not in entries:
            entries[rank] = tuple(draw.choices(range(100), k=3))
            tree.add(rank, entries[rank])
        if step % 20 == 0:
            room = draw.choices(range(40), k=3)

            def fits(*amounts, room=room):
                return all(map(int.__le__, amounts, room))

            assert tree.first(fits) == min((r for r in entries if fits(*entries[r])), default=None)


def play(seed, restores=False):
    draw, core = random.Random(seed), Core()
    core.join("a", report("t4"), host="one")
    core.join("b", report("t4"), host="one")
    most = 0
    for n in range(400):
        needs = Needs(
            memory=draw.choice([0, draw.randrange(GIB, 30 * GIB)]),
            cpus=draw.randrange(4),
            host_memory=draw.randrange(70 * GIB),
            python=f">=3.{n % 10}.{n}",
            gpus=draw.choice([None, None, None, 2]),
        )
        core.submit(f"j{n}", needs, wait=True, priority=draw.randrange(3))
        most = max(most, len(core.cluster.queue.all()))
        if n == 200:
            core.join("c", report("h100"))
        if restores and n % 50 == 0:
            core.state = msgspec.msgpack.decode(msgspec.msgpack.encode(core.state), type=State)
            core.cluster = Cluster(core.state)
        running = [id for id, job in core.state.jobs.items() if job.phase == "running"]
        if running and draw.random() < 0.6:
            core.end(draw.choice(running))
    return [(p.job, p.workers) for p in core.events if isinstance(p, e.Placed)], most


@pytest.mark.parametrize("seed", range(4))
def test_merged_buckets_change_no_placement(monkeypatch, seed):
    placed, most = play(seed)
    assert play(seed, restores=True)[0] == placed
    monkeypatch.setattr(parameters.CURRENT, "most_buckets", 10**6)
    unpooled, without = play(seed)
    assert (placed, most < 50, without > 150, len(placed) > 100) == (unpooled, True, True, True)
