"""What the coordinator does for each worker must not be more in a larger fleet."""

import subprocess
import sys
from pathlib import Path

import msgspec

from moorage.coordinator.handlers import workers
from moorage_protocol.capabilities.gpu_catalog import simulated_device
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.ids import new_id
from moorage_protocol.model.keys import Key
from moorage_protocol.record import digest_of
from moorage_protocol.wire import messages as m
from tests.simulation.fuzz.bench import Bench

PUBLIC = "ab" * 32


def new_report():
    return Report(simulated_device("h100"), "3.12.0", labels=(("id", new_id()),))


def test_a_report_that_many_workers_send_is_hashed_once(tmp_path, monkeypatch):
    hashed, report = [], new_report()
    monkeypatch.setattr(workers, "digest_of", lambda one: hashed.append(one) or digest_of(one))
    with Bench(tmp_path) as bench:
        for number in range(20):
            bench.worker(f"w{number}", report)
        assert len(bench.state.workers) == 20
    assert hashed == [report]


def test_another_report_cannot_pass_under_a_known_digest(tmp_path):
    with Bench(tmp_path) as bench:
        line = bench.worker("w", new_report())
        line.hello = msgspec.structs.replace(line.hello, report=new_report())
        line.open()
    assert "does not match" in line.refusal


def test_a_closed_connection_makes_it_look_only_at_workers_without_a_key(tmp_path, monkeypatch):
    def looked_at():
        names, handler = [], bench.coordinator.workers
        monkeypatch.setattr(handler, "_is_dead", lambda offer: names.append(offer.name))
        handler.bury_dead()
        return names

    with Bench(tmp_path) as bench:
        bench.client().say(m.Ask(1, m.AddKey(Key("hosts", "worker", PUBLIC, ""))))
        report = new_report()
        bench.worker("local", report)
        for number in range(20):
            bench.worker(f"remote{number}", report, PUBLIC)
        assert len(bench.state.workers) == 21
        assert looked_at() == ["local"]
        bench.restart()
        assert looked_at() == ["local"]


def pass_seconds(bench, seconds, lines):
    """In steps that are too short to count as a stall. The open `lines` keep up their heartbeat."""
    for _ in range(seconds):
        bench.now += 1
        bench.turn(*(line.frame(msgspec.msgpack.encode([])) for line in lines if line.is_open))


def gone(bench, names):
    present = {name for name, worker in bench.state.workers.items() if worker.phase != "away"}
    return set(names) - present


def test_nobody_is_lost_while_a_fleet_takes_longer_than_a_lease_to_come_back(tmp_path):
    with Bench(tmp_path, lease=60) as bench:
        report = new_report()
        lines = {name: bench.worker(name, report) for name in ("dead", *"abcdefghij")}
        bench.restart()
        for name in "abcdefghij":
            pass_seconds(bench, 10, lines.values())
            assert not gone(bench, lines)
            lines[name].open()
        for _ in range(4):  # One that connects again and again does not put the loss off.
            pass_seconds(bench, 5, lines.values())
            lines["a"].open()
        assert gone(bench, lines) == {"dead"}


def test_a_fleet_that_comes_back_at_once_does_not_lengthen_a_lease(tmp_path):
    with Bench(tmp_path, lease=60) as bench:
        report = new_report()
        lines = {name: bench.worker(name, report) for name in ("dead", "alive")}
        bench.restart()
        lines["alive"].open()
        pass_seconds(bench, 60, lines.values())
        assert not gone(bench, lines)
        pass_seconds(bench, 1, lines.values())
        assert gone(bench, lines) == {"dead"}


def test_the_fleet_benchmark_runs_jobs_on_stand_ins_across_a_restart():
    argv = [sys.executable, "-m", "benchmarks.fleet", "16", "--job-seconds", "3", "--seconds", "2"]
    root = Path(__file__).parents[3]
    said = subprocess.run(argv, cwd=root, capture_output=True, text=True, timeout=300)
    # Its exit status depends on the round trip too, and so on the machine.
    assert "all are back" in said.stdout, said.stderr
    assert "wrongly lost: 0 workers, 0 attempts" in said.stdout
    assert "verified" in said.stdout
    assert "jobs failed" not in said.stderr
