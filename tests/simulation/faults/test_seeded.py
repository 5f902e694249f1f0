import sqlite3

import pytest

from moorage_protocol import limits
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import ConnectionRefused
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.model import events as e
from moorage_protocol.model.tenants import Allowance
from moorage_protocol.wire import frames
from moorage_protocol.wire import messages as m
from tests.simulation.faults.coordinator import LOCAL
from tests.simulation.faults.machines import Machine
from tests.simulation.faults.world import World
from tests.support.fleets import Core, report
from tests.support.processes import assert_verifies, logged


def ready(dir):
    """Two workers that have joined, and no faults but those that the test makes."""
    world = World(
        dir, 0, [Machine(name, "host1", "cpu") for name in "ab"], CoordinatorConfig(lease=5)
    )
    world.clock.run(200)
    return world


def restart(world):
    world.coordinator.stop()
    world.coordinator.start()


def test_a_replaced_worker_does_not_oust_its_successor_after_a_restart(tmp_path):
    world = ready(tmp_path)
    old = world.workers["a"]
    old.host = "cut off"
    world.network.cuts.update([(old.host, "up"), (old.host, "down")])
    world.start_worker(old.machine)
    world.clock.run(200)
    jobs = [world.submit(retries=0, ms=4000).id for _ in "ab"]
    world.clock.run(200)
    world.network.cuts.clear()
    world.network.cuts["host1", "up"] = 1
    restart(world)
    world.clock.run(2000)
    world.network.cuts.clear()
    world.clock.run(4000)
    assert not old.alive
    assert [world.oracle.record.outcomes[job].state for job in jobs] == ["succeeded"] * 2


def test_the_output_of_an_attempt_that_is_found_lost_at_a_start_is_recorded_with_that(tmp_path):
    world = World(tmp_path, 0, [Machine("a", LOCAL, "cpu")], CoordinatorConfig(lease=5))
    world.clock.run(200)
    job = world.submit(ms=9000).id
    world.clock.run(500)
    world.workers["a"].die()
    restart(world)
    restart(world)
    assert [each.job for each in logged(tmp_path, e.OutputRecorded)] == [job]
    assert_verifies(tmp_path)


def test_a_gang_of_unlike_devices_counts_each_against_the_quota(tmp_path):
    machines = [Machine(f"w{n}", "host1", gpu) for n, gpu in enumerate(["t4", "a10", "a10"])]
    terms = CoordinatorConfig(lease=5, tenants=(("ants", Allowance(memory=55 * limits.GIB)),))
    world = World(tmp_path, 0, machines, terms)
    world.clock.run(200)
    jobs = [world.submit(needs=Needs(gpus=gpus), ms=1000).id for gpus in (2, None)]
    world.clock.run(500)
    assert list(world.oracle.record.waiting) == jobs[1:]
    world.clock.run(4000)
    assert list(world.oracle.record.outcomes) == jobs


def test_a_new_quota_allows_for_work_that_was_queued_ahead():
    core = Core()
    core.join("a", report())
    core.submit("timed")
    core.end("timed", micros=1000)
    core.submit("first")
    core.submit("behind")
    core.end("first", micros=1000)
    assert core.state.jobs["behind"].attempts[-1].placed.rule == "ahead"
    core.allow("default", gpus=1)
    core.join("b", report())
    core.submit("late")
    assert core.state.jobs["late"].phase == "queued"
    core.end("behind", micros=1000)
    assert core.state.jobs["late"].phase == "running"


def test_a_stall_of_the_coordinator_costs_no_worker_its_lease(tmp_path):
    world = ready(tmp_path)
    world.network.cuts["host1", "up"] = 1
    world.coordinator.stalled_until = 100_000
    world.clock.run(101_000)
    assert not logged(tmp_path, e.WorkerGone)


def answer_to(world, identity, frame):
    coordinator = world.coordinator.real
    coordinator.begin(*world.coordinator.times())
    coordinator.receive(identity, frame)
    return [frames.unpack(data) for to, data in coordinator.commit() if to == identity]


def test_a_worker_of_another_protocol_is_told_so_and_logged(tmp_path):
    world = ready(tmp_path)
    newer = frames.Header(frames.Kind.DATA, 0, 1, version=limits.PROTOCOL + 1)
    [(header, body)] = answer_to(world, b"w:new", frames.pack(newer, "?"))
    assert header.kind == frames.Kind.REFUSED
    assert b"Upgrade the coordinator first" in bytes(body)
    assert f"protocol {limits.PROTOCOL + 1}" in logged(tmp_path, e.WorkerRejected)[0].reason


@pytest.mark.parametrize(
    "body",
    [
        b"\x91\x81\xa4type\xa7no_such",
        b"\x91\x82\xa4type\xa6define\xa5needs\x81\xa7quantum\xc3",
        b"\x91\x82\xa4type\xa6define\xa5needs\x81\xa6python\xa3???",
        b"\x91\x82\xa1x" + b"\x91" * 1_000_000,
        b"\xc1",
    ],
    ids=["unknown message", "unknown need", "bad need", "deep", "garbage"],
)
def test_a_bad_message_is_refused_and_changes_nothing(tmp_path, body):
    world = ready(tmp_path)
    before = len(logged(tmp_path))
    answer_to(world, b"c:x", frames.pack(frames.Header(0, 0, 1), [m.ClientHello("", "u")]))
    [(header, _)] = answer_to(world, b"c:x", frames.pack(frames.Header(0, 1, 1, 1), "") + body)
    assert header.kind == frames.Kind.REFUSED
    assert len(logged(tmp_path)) == before


def test_peers_that_know_more_than_a_restored_log_are_refused(tmp_path):
    world = ready(tmp_path)
    backup = sqlite3.connect(":memory:")
    world.db.backup(backup)
    world.submit(retries=0)
    world.clock.run(1000)
    backup.backup(world.db)
    for worker in world.workers.values():
        worker.die()
    world.oracle.coordinator_sends = world.oracle.coordinator_started = lambda *_: None
    restart(world)
    with pytest.raises(ConnectionRefused, match="restored"):
        [world.step() for _ in range(100)]


def test_a_back_off_ends_although_the_clock_was_set_back(tmp_path):
    world = ready(tmp_path)
    world.coordinator.skew -= 3_600_000
    world.submit(retries=0, service=True)
    for _ in range(60):
        world.step()
    assert logged(tmp_path, e.BackoffElapsed)
