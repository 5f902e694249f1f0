"""Outside engines on a real GPU."""

import pytest

import moorage
from moorage_workers.worker.device.nvml import memory_use
from tests.support.checkpoints import add_tokenizer, config_of, from_transformers
from tests.support.gpus import visible_gpus
from tests.support.processes import assert_verifies, until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]
OLMO = config_of(vocab_size=8192, hidden_size=256) | {"model_type": "olmo2", "pad_token_id": 0}


@pytest.mark.parametrize("workers", [1, 2], ids=["alone", "as a gang on halves of the card"])
def test_transformers_serves_a_family_that_the_native_engine_lacks(tmp_path, workers):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("fastapi")
    folder, text = from_transformers(tmp_path / "olmo", OLMO, "f32"), "The tide comes in"
    add_tokenizer(folder, OLMO["vocab_size"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(text, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, -24:]
    assert len(set(tokens.tolist())) > 3

    with moorage.local(tmp_path / "state", workers=workers, find_engines=True) as client:
        before = set(memory_use(uuid := visible_gpus()[0].uuid).by_pid)
        until(lambda: len(client.workers()) == workers, 300)
        how = {"state_budget": client.workers()[0].report.device.memory} if workers > 1 else {}
        turn = client.generate(folder, text, max_tokens=24, temperature=0, dtype="f32", **how)
        reply = turn.result(300)
        assert (reply.engine, reply.text) == ("transformers", tokenizer.decode(tokens))
        assert set(memory_use(uuid).by_pid) - before
        assert "not the engine native" in str(turn.explain())
        assert bool(turn.explain().attempts[-1].route.engine_job) == (workers > 1)
    assert_verifies(tmp_path / "state")
