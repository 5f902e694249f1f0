"""The quick set of seeds, and the evidence that they would show a bug."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from moorage.store.sqlite.database import open_for_reading
from tests.simulation.faults import guarantees, planted
from tests.simulation.faults.seeds import play, summary
from tests.support.paths import ROOT

QUICK = [*range(150), 187, 607, 649]
"""In the last three, a node never boots, a drain is undone on one that is given back, and a call
waits for a job whose dependents are postponed."""
_MUST_OCCUR = {
    "faults": [
        "coordinator crash before the commit",
        "coordinator crash after the commit",
        "worker crash",
        "worker absent for several leases",
        "clock set back or forward",
        "full disk",
        "client crash",
        "runner crash",
        "failed resume",
        "partition longer than the lease",
        "one-way partition shorter than the lease",
    ],
    "suspensions": ["priority", "time_slice", "idle", "room", "asked"],
    "nodes": ["refused", "never boots", "lesser cards", "taken back", "stop refused"],
    "network": ["lost", "duplicated", "delayed", "reordered"],
    "endings": ["fenced off", "parked", "returned", "timed_out"],
    "events": ["DependentsDue", "DefinitionsDropped", "WorkersRetired", "SessionSaved"],
    "outcomes": ["a result expired", "an unfetched result kept", "not taken"],
    "placements": [
        "ahead",
        "best_fit",
        "gang",
        "preemption",
        "reserved",
        "lined up by its worker",
        "inputs",
        "prefetched",
    ],
    "ranges": [
        *("JobsSubmitted", "JobsPlaced", "JobsSucceeded", "StepsTaken"),
        *("cut: crashed", "cut: lost", "cut: cancelled", "cut: returned"),
    ],
    "sessions": [
        "steps replayed",
        "checkpoints loaded",
        "tokens streamed",
        "a call waits for a job with postponed dependents",
    ],
}


def test_the_guarantees_hold_through_every_kind_of_fault():
    tally = Counter()
    for seed in QUICK:
        played = play(seed)
        assert not played.failure, played.failure
        tally.update(played.tally)
    print(summary(tally))
    assert not [n for group, names in _MUST_OCCUR.items() for n in names if not tally[group, n]]


@pytest.mark.parametrize(
    ("plant", "guarantee"),
    [
        (planted.acknowledging_before_the_commit, guarantees.LOG_FIRST),
        (planted.no_fence, guarantees.ONE_OUTCOME),
        (planted.forgetting_a_result_once_sent, guarantees.INVISIBLE),
        (planted.replaying_one_step_too_few, guarantees.SESSIONS),
        (planted.overlooking_bf16, guarantees.FAIL_CLOSED),
        (planted.starting_beside_a_job_on_its_way_out, guarantees.FAIL_CLOSED),
        (planted.starting_the_nodes_of_an_earlier_coordinator, guarantees.CAPACITY),
    ],
)
def test_a_planted_bug_is_caught_and_can_be_reproduced(monkeypatch, plant, guarantee):
    plant(monkeypatch)
    caught = next((p for p in map(play, QUICK) if f"ms: {guarantee}:" in (p.failure or "")), None)
    assert caught
    print(caught.failure)
    assert caught.failure.endswith(f"make test-faults SEED={caught.seed}")
    assert play(caught.seed) == caught


def batches(dir):
    db = open_for_reading(dir / "log.sqlite")
    try:
        return db.execute("SELECT * FROM batches ORDER BY first").fetchall()
    finally:
        db.close()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_seed_gives_the_same_bytes_in_another_process(tmp_path, seed):
    play(seed, tmp_path / "here")
    subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.simulation.faults",
            f"--seed={seed}",
            f"--keep={tmp_path / 'there'}",
        ],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": str(seed)},
        capture_output=True,
        check=True,
    )
    assert batches(tmp_path / "here") == batches(tmp_path / "there") != []


@pytest.mark.postgres
@pytest.mark.parametrize("seed", range(12))
def test_a_seed_writes_the_same_log_to_postgresql(postgres, seed):
    played = play(seed, store=postgres.new_database())
    assert played.failure is None, played.failure
    assert played.head == play(seed).head
