"""Models that are too large for one GPU: a real llama.cpp, on simulated ones."""

import json

import psutil
import pytest

import moorage
from moorage_protocol.model.inference import Serving
from moorage_protocol.wire.messages import Reading
from moorage_workers.inference.server.tokenizer_loop import _pin
from moorage_workers.probes.outside import model as probe_model
from tests.support.checkpoints import tiny
from tests.support.outside import llama_server
from tests.support.processes import running, until

pytestmark = pytest.mark.heavy
HI = [{"role": "user", "content": "Hi"}]
LARGE = {"state_budget": "20GiB"}


def fleet(daemons, count, idle=300, alias="split-{gpus}"):
    command = [llama_server(), "-m", "{model}", "-c", "{context}", "-t", "1", "--host", "{socket}"]
    (path := daemons.dir.parent / "worker.toml").write_text(
        f'replica_idle = {idle}\n[engines.mine]\nformats = ["gguf"]\nhealth = "/health"\n'
        f"command = {json.dumps([*command, '-np', '1', '--alias', alias])}"
    )
    daemons.coordinator()
    for number in range(count):
        daemons.start("worker", "--simulate", "t4", "--name", f"w{number}", "--config", path)
    client = daemons.connect()
    until(lambda: len(client.workers()) == count)
    return client


def holders(client):
    return [job for job in client.jobs() if job.kind == "service"]


def test_a_gang_is_formed_for_its_turns_and_given_back_when_they_stop(daemons, alphabet):
    client = fleet(daemons, 2, idle=2)
    blocker = client.run(["sleep", "600"])
    until(lambda: blocker.info().state == "running")
    unwanted = client.generate(alphabet, HI, max_tokens=3, **LARGE)
    until(lambda: "whose 2 GPUs job" in str(unwanted.explain()))
    assert f"busy with {blocker.id}" in str(unwanted.explain())
    unwanted.cancel()
    until(lambda: [job.state for job in holders(client)] == ["cancelled"])

    with client.chat(alphabet, **LARGE) as chat:
        turns = [chat.say("Hi", max_tokens=3) for _ in range(2)]
        turns += [client.generate(alphabet, HI, max_tokens=3, **LARGE) for _ in range(3)]
        blocker.cancel()
        assert [turn.result(60).text for turn in turns] == ["abc"] * 5
    [holder] = [job for job in holders(client) if job.state == "running"]
    assert f"has the GPUs that job {holder.id} holds" in str(turns[0].explain())
    [engine] = running("split-2", client.workers()[0].pid) + running(
        "split-2", client.workers()[1].pid
    )
    pid = engine.pid
    assert client.options(needs="gpu").submit(lambda: None).result(60) is None
    assert not psutil.pid_exists(pid)
    assert client.job(holder.id).info().state == "succeeded"
    assert client.generate(alphabet, HI, max_tokens=3).result(60).text == "abc"
    assert len(holders(client)) == 2


def test_a_streamed_turn_outlives_a_drain_a_lost_worker_and_a_restart(
    daemons, tmp_path, monkeypatch
):
    monkeypatch.setattr(probe_model, "CONTEXT", 60_000)
    client = fleet(daemons, 3)
    turn = client.generate(probe_model.write(tmp_path, "gguf"), HI, max_tokens=5000, **LARGE)
    stream = turn.stream()
    text = next(stream)
    first = turn.explain().attempts[-1].worker
    client.drain(first)
    until(lambda: len(turn.explain().attempts) == 2 and turn.explain().attempts[-1].worker != first)
    client.drain(first, undo=True)
    second = turn.explain().attempts[-1].worker
    [other] = [worker for worker in client.workers() if worker.id not in (first, second)]
    daemons.kill(next(each for each in daemons.started if each.pid == other.pid))
    until(lambda: len(holders(client)) == 3)
    daemons.kill(daemons.started[0])
    daemons.coordinator()
    assert text + "".join(stream) == probe_model.LETTERS.ljust(5000, "~") == turn.result().text
    assert sorted(job.state for job in holders(client)) == ["cancelled", "failed", "running"]


def test_what_no_gang_could_serve_is_refused_with_the_reason(daemons, alphabet):
    client = fleet(daemons, 2)
    with pytest.raises(moorage.Unsatisfiable, match="gpus on one host: needs 4, has 2"):
        client.generate(alphabet, HI, state_budget="40GiB").result(60)
    client.set_tenant(client.jobs()[0].tenant, gpus=1)
    with pytest.raises(moorage.Unsatisfiable, match="quota of GPUs: needs 2, has 1"):
        client.generate(alphabet, HI, **LARGE).result(60)
    assert not holders(client)


def test_an_engine_that_is_not_told_of_its_gpus_gets_no_gang(daemons, alphabet):
    with pytest.raises(moorage.Unsatisfiable, match="memory: needs 20"):
        fleet(daemons, 2, alias="whole").generate(alphabet, HI, **LARGE).result(60)


@pytest.mark.parametrize(
    ("sizes", "serving", "format"),
    [
        ((1 << 20, 1 << 30), Serving(), "safetensors"),
        ((1 << 30, 1 << 31), Serving(), ""),
        ((1 << 20, 1 << 21), Serving(), ""),
        ((1 << 20, 1 << 30), Serving(quantize="affine4g64"), ""),
        ((1 << 20, 1 << 30), Serving(engine="native"), ""),
    ],
)
def test_the_native_engine_is_passed_over_only_for_a_gang(tmp_path, sizes, serving, format):
    pin = _pin(str(tiny(tmp_path)), "", Reading(serving, b"", None, ("safetensors",), sizes))
    assert (pin.format, "more than one GPU has" in pin.not_native) == (format, bool(format))
