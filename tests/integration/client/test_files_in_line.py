"""The files of short jobs are checked and stored by their worker, while the next job runs."""

import os
import time

import numpy as np
import pytest

import moorage
from moorage_protocol.model import events as e
from moorage_protocol.payloads.payload_store import PayloadFiles
from moorage_workers.ipc import result_buffers
from tests.support.processes import logged


def make_step():
    def step(array, crash=False):
        time.sleep(0.011)
        if crash:
            os._exit(9)
        kept = moorage.context().resident("buffer", lambda: np.empty(array.shape))
        kept[:] = array
        array[:] = -1
        return kept

    return step


@pytest.fixture
def one_worker(daemons):
    daemons.coordinator()
    daemons.worker()
    return daemons.connect()


def test_each_result_is_as_its_job_left_it_even_if_the_next_crashes(one_worker):
    step, arrays = make_step(), [np.full(20_000, float(n)) for n in range(40)]
    jobs = [one_worker.submit(step, array, n == 30) for n, array in enumerate(arrays)]
    assert isinstance(jobs.pop(30).exception(), moorage.RunnerDied)
    del arrays[30]
    np.testing.assert_equal([job.result() for job in jobs], arrays)
    assert {job.info().attempts for job in jobs} == {1}
    assert any(placed.rule == "ahead" for placed in logged(one_worker.dir, e.Placed))
    assert not list((one_worker.dir / "payloads").glob("draft-*"))


def test_results_of_any_size_follow_each_other_and_inputs_outlive_their_jobs(one_worker):
    def step(array, count):
        time.sleep(0.011)
        inputs = moorage.context().resident("inputs", list)
        inputs.append(array)
        return np.full(count, array[0]), [each[-1] for each in inputs]

    counts = [20_000] * 8 + [9_000, 300_000, 3, 2_200_000, 20_000, 2_000_000, 9_000] * 2
    jobs = [one_worker.submit(step, np.full(20_000, n), count) for n, count in enumerate(counts)]
    for n, (job, count) in enumerate(zip(jobs, counts, strict=True)):
        np.testing.assert_equal(job.result()[0], np.full(count, n))
    assert max((sorted(job.result()[1]) for job in jobs), key=len) == list(range(len(counts)))


@pytest.mark.parametrize("size", [0, 8, 100_000, 1 << 40])
def test_a_buffer_that_a_job_has_cut_or_written_over_is_refused(size):
    with result_buffers.create() as buffer:
        buffer.write(size.to_bytes(8, "little"))
        buffer.truncate(90_000)
        with pytest.raises(OSError, match="written over it"):
            result_buffers.take(buffer.fileno())


def test_a_damaged_input_does_not_run_from_a_line_either(one_worker, daemons):
    step, array = make_step(), np.zeros(20_000)
    list(one_worker.map(step, [array] * 8))
    one_worker.drain(worker := one_worker.workers()[0].id)
    jobs = [one_worker.submit(step, array) for _ in range(3)]
    assert all(job.accepted() for job in jobs)
    path = daemons.dir / "payloads" / logged(daemons.dir, e.JobSubmitted)[-1].work.input.digest
    path.chmod(0o600)
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    one_worker.drain(worker, undo=True)
    damaged = jobs.pop()
    assert "is damaged" in str(damaged.exception())
    assert [job.result().sum() for job in jobs] == [0, 0]
    one_worker.erase([damaged])
    assert not path.exists()


def test_a_draft_becomes_the_payload_that_storing_gives(tmp_path):
    files, parts = PayloadFiles(tmp_path), [b"head", os.urandom(100_000)]
    ref = files.publish(files.draft(parts))
    assert [bytes(part) for part in files.load(ref, None)] == parts
    assert files.draft([b"small"]) == ""
    assert [path.name for path in tmp_path.iterdir()] == [ref.digest]
