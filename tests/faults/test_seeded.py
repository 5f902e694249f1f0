import sqlite3

import pytest

from moorage_protocol import events as e
from moorage_protocol import frames, limits
from moorage_protocol import messages as m
from moorage_protocol.errors import ConnectionRefused
from tests.faults.world import World
from tests.processes import assert_verifies, logged


def ready(dir, seed=0):
    world = World(dir, seed)
    world.start_worker("a")
    world.start_worker("b")
    for _ in range(3):
        world.step()
    return world


@pytest.mark.parametrize("seed", range(40))
def test_every_job_gets_one_outcome_through_crashes_and_a_bad_network(tmp_path, seed):
    world = ready(tmp_path, seed)
    world.unreliable, chance = True, world.random.random
    for _ in range(400):
        while chance() < 0.3:
            world.submit(retries=world.random.choice([0, 50]))
        if chance() < 0.01:
            world.start_worker(world.random.choice("ab"))
        world.step(crash=chance() < 0.02)
        state, archive = world.hub.ledger.cluster.state, world.hub.ledger.archive
        for watcher in world.watchers[-20:]:  # Log first: what a client was told is on disk.
            assert not watcher.accepted or watcher.id in state.jobs or archive.get(watcher.id)
            assert not watcher.outcomes or archive.get(watcher.id).outcome == watcher.outcomes[0]
    world.unreliable = False
    for _ in range(2000):
        world.step()
        if all(watcher.outcomes for watcher in world.watchers):
            break
    finished = logged(tmp_path, e.JobFinished)
    assert sorted(event.job for event in finished) == [watcher.id for watcher in world.watchers]
    for watcher in world.watchers:
        entry = world.hub.ledger.archive.get(watcher.id)
        assert watcher.outcomes == [entry.outcome]
        assert world.starts[watcher.id] <= entry.job.work.retries + 1
        assert entry.outcome.state == "succeeded" or not entry.job.work.retries
        if entry.outcome.state == "succeeded":
            ticket = entry.job.attempts[-1].ticket
            chunks, _ = world.hub.ledger.output.read(watcher.id, ticket, 0, 1000)
            assert [chunk.data for chunk in chunks] == [watcher.id.encode()]
    assert_verifies(tmp_path)


def test_a_stall_of_the_coordinator_costs_no_worker_its_lease(tmp_path):
    world = ready(tmp_path)
    world.now += 100
    world.step()
    assert not logged(tmp_path, e.WorkerGone)


def answer_to(world, identity, frame):
    world.hub.begin(world.now, 0)
    world.hub.receive(identity, frame)
    return [frames.unpack(data) for to, data in world.hub.commit() if to == identity]


def test_a_worker_of_another_protocol_is_told_so_and_logged(tmp_path):
    world = ready(tmp_path)
    newer = frames.Header(frames.Kind.DATA, 0, 1, version=limits.PROTOCOL + 1)
    [(header, body)] = answer_to(world, b"w:new", frames.pack(newer, "?"))
    assert header.kind == frames.Kind.REFUSED
    assert b"protocol 2, not 1" in bytes(body)
    assert "protocol 2" in logged(tmp_path, e.WorkerRejected)[0].reason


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
    while not world.watchers[0].outcomes:
        world.step()
    backup.backup(world.db)
    world.start_coordinator()
    with pytest.raises(ConnectionRefused, match="restored"):
        [world.step() for _ in range(100)]


def test_a_back_off_ends_although_the_clock_was_set_back(tmp_path):
    world = ready(tmp_path)
    world.hub.begin(world.now, 3_600_000)
    world.hub.commit()
    world.submit(retries=0, service=True)
    for _ in range(60):
        world.step()
    assert logged(tmp_path, e.BackoffElapsed)
