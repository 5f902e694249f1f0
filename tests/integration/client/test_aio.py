import asyncio
import concurrent.futures
import time

import pytest
import trio

import moorage
from moorage_protocol.host.state_dir import lock_owner
from tests.support.processes import until


async def use(dir):
    async with moorage.aio.connect(dir) as client:
        job = await client.submit(pow, 2, 5)
        assert await job.accepted()
        assert await (await client.submit(abs, job)).result() == 32
        assert await (await client.job(job.id)).result() == 32
        assert [value async for value in client.map(abs, [-1, -2])] == [1, 2]
        assert [text async for text in (await client.run(["echo", "hi"])).follow()] == ["hi\n"]
        array = await client.run_array(["sh", "-c", "echo $MOORAGE_ARRAY_INDEX"], "3-4")
        assert [await each.result() for each in array] == [0, 0]
        assert [await each.logs() for each in await client.array(array.id)] == ["3\n", "4\n"]
        slow = await client.submit(time.sleep, 600)
        with pytest.raises(TimeoutError):
            await slow.result(0.01)
        assert await slow.cancel()
        with pytest.raises(moorage.Unsatisfiable):
            await (await client.options(needs="bf16").submit(int)).result()
        return (await job.explain()).job.state


def test_under_trio(client):
    assert trio.run(use, client.dir) == "succeeded"


def test_under_asyncio(client):
    assert asyncio.run(use(client.dir)) == "succeeded"


async def test_a_cancelled_task_takes_its_cluster_down():
    with trio.CancelScope() as scope:
        async with moorage.aio.local(cpu=True) as client:
            job = await client.submit(time.sleep, 600)
            scope.cancel()
            await job.result()
    assert scope.cancelled_caught
    assert not client.dir.exists()


async def test_a_cluster_that_is_cancelled_while_it_starts_does_not_stay(tmp_path):
    with trio.move_on_after(0):
        async with moorage.aio.local(tmp_path, cpu=True):
            pytest.fail("it was cancelled")
    until((tmp_path / "run/socket").exists)
    until(lambda: lock_owner(tmp_path / "run/coordinator.lock") is None)


def test_asyncio_does_not_rewrite_how_a_job_ended(client):
    def fail(error):
        raise error

    async def main():
        cancelled = client.submit(time.sleep, 600)
        assert cancelled.cancel()
        with pytest.raises(concurrent.futures.CancelledError):
            await moorage.aio.Job(cancelled).result()
        for size in (1, 100_000):
            with pytest.raises(TimeoutError) as raised:
                await moorage.aio.Job(client.submit(fail, TimeoutError(bytes(size)))).result()
            assert "in fail" in str(raised.value.__cause__)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await moorage.aio.Job(client.submit(fail, StopIteration())).result()

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_job_is_a_future_to_asyncio(client):
    async def main():
        assert await asyncio.get_running_loop().run_in_executor(client, abs, -3) == 3
        with pytest.raises(ValueError, match="invalid literal"):
            await asyncio.wrap_future(client.submit(int, "x"))

    asyncio.run(main())
    (job := client.submit(abs, -3)).exception()
    assert job._get_snapshot() == (True, False, 3, None)  # What newer Pythons ask for.
