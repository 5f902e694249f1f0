"""Models that are too large for one GPU: a real llama.cpp, on simulated ones."""

import json

import psutil
import pytest

import moorage
from moorage_protocol.model.inference import GpuRoom, Serving
from moorage_protocol.wire.messages import Reading
from moorage_workers.inference.server.tokenizer_loop import _pin
from moorage_workers.probes.outside import model as probe_model
from tests.support.checkpoints import tiny
from tests.support.outside import llama_server
from tests.support.processes import cli, cli_json, running, until

pytestmark = pytest.mark.heavy
HI = [{"role": "user", "content": "Hi"}]
LARGE = {"state_budget": "20GiB"}


def fleet(daemons, count, idle=300, alias="split-{gpus}", cards=("t4",)):
    command = [llama_server(), "-m", "{model}", "-c", "{context}", "-t", "1", "--host", "{socket}"]
    (path := daemons.dir.parent / "worker.toml").write_text(
        f'replica_idle = {idle}\n[engines.mine]\nformats = ["gguf"]\nhealth = "/health"\n'
        f"command = {json.dumps([*command, '-np', '1', '--alias', alias])}"
    )
    daemons.coordinator()
    for number, card in enumerate(cards * count):
        daemons.start("worker", "--simulate", card, "--name", f"w{number}", "--config", path)
    client = daemons.connect()
    until(lambda: len(client.workers()) == count * len(cards))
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
    assert "ahead of it" not in str(unwanted.explain())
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


def test_turns_outlive_a_drain_a_lost_worker_and_a_restart(daemons, tmp_path, monkeypatch):
    monkeypatch.setattr(probe_model, "CONTEXT", 60_000)
    client, model = fleet(daemons, 3).options(retries=0), probe_model.write(tmp_path, "gguf")

    def while_it_streams(fault):
        turn = client.generate(model, HI, max_tokens=1500, **LARGE)
        stream = turn.stream()
        text = next(stream)
        fault(first := turn.explain().attempts[-1].worker)
        assert text + "".join(stream) == probe_model.LETTERS.ljust(1500, "~") == turn.result().text
        return first

    def kill_the_other_and_the_coordinator(first):
        [other] = [each for each in client.workers() if each.id not in (drained, first)]
        daemons.kill(next(each for each in daemons.started if each.pid == other.pid))
        daemons.kill(daemons.started[0])
        daemons.coordinator()

    drained = while_it_streams(client.drain)
    assert while_it_streams(kill_the_other_and_the_coordinator) != drained
    client.drain(drained, undo=True)
    assert client.generate(model, HI, max_tokens=3, **LARGE).result(60).text == "abc"
    assert len(holders(client)) == 3


def test_each_card_has_its_own_gang_which_follows_its_turns_and_gives_way(daemons, alphabet):
    client = fleet(daemons, 2, idle=0.1, cards=("t4", "v100"))

    def ask(card, priority=0):
        chosen = client.options(needs=f"gpu_model={card}", priority=priority)
        return chosen.generate(alphabet, HI, max_tokens=3, min_replicas=1, state_budget="20GiB")

    client.set_tenant("default", queued=2)
    blocker = client.options(needs="gpu_model=T4").run(["sleep", "600"])
    until(lambda: blocker.info().state == "running")
    low = ask("T4", -5)
    until(lambda: holders(client))
    high = ask("T4", 9)
    until(lambda: [job.priority for job in holders(client) if job.state == "queued"] == [9])
    blocker.cancel()
    assert [turn.result(60).text for turn in (low, high, ask("V100"))] == ["abc"] * 3
    kept = {job.id for job in holders(client) if job.state == "running"}
    until(lambda: kept <= {row["job"] for row in cli_json("top", dir=daemons.dir)})
    assert "only holds the GPUs" in cli("exec", min(kept), "--", "true", dir=daemons.dir).stderr
    assert client.options(needs="gpu_model=T4", priority=10).run(["true"]).result(20) == 0


def test_a_gang_queues_again_after_its_tenants_max_time(daemons, alphabet):
    client = fleet(daemons, 2)
    assert client.generate(alphabet, HI, max_tokens=3, **LARGE).result(60).text == "abc"
    client.set_tenant("default", max_time="1s")
    until(lambda: [job.state for job in holders(client)] == ["cancelled"])
    client.set_tenant("default", max_time="1h")
    assert client.generate(alphabet, HI, max_tokens=3, **LARGE).result(60).text == "abc"
    assert sorted(job.state for job in holders(client)) == ["cancelled", "running"]


def test_workers_that_are_here_come_before_one_that_is_away(daemons, alphabet):
    client = fleet(daemons, 2)
    daemons.kill(daemons.worker("--config", daemons.dir.parent / "worker.toml"))
    until(lambda: sum(worker.state == "present" for worker in client.workers()) == 2)
    assert (
        client.generate(alphabet, HI, max_tokens=3, state_budget="15GiB").result(60).text == "abc"
    )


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
    pin = _pin(
        str(tiny(tmp_path)), "", Reading(serving, b"", None, ("safetensors",), GpuRoom(*sizes))
    )
    assert (pin.format, "more than one GPU has" in pin.not_native) == (format, bool(format))
