from collections import Counter

import numpy as np
import pytest

from moorage_workers.inference.errors import Invalid
from moorage_workers.inference.models.schemas import Schemas, check_schema
from moorage_workers.inference.models.tokenizer import Tokenizer
from moorage_workers.inference.native.adjusting import Adjuster
from moorage_workers.inference.requests import Adjustments
from tests.support.checkpoints import END, add_tokenizer
from tests.unit.workers.inference.engines import alone, ask, assert_same, ids, prompt, together

LOGITS = np.log(np.array([0.4, 0.3, 0.2, 0.1], np.float32))


@pytest.mark.parametrize(
    ("how", "top_p", "shares"),
    [
        ({"top_k": 2}, 1, [4 / 7, 3 / 7, 0, 0]),
        ({"top_k": 9}, 1, [0.4, 0.3, 0.2, 0.1]),
        ({"min_p": 0.4}, 1, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"top_k": 2}, 0.5, [1, 0, 0, 0]),
        ({"min_p": 0.6}, 0.5, [4 / 7, 3 / 7, 0, 0]),
        ({"presence_penalty": np.log(2)}, 1, np.array([4, 1.5, 1, 1]) / 7.5),
        ({"frequency_penalty": np.log(2)}, 1, np.array([4, 0.75, 1, 1]) / 6.75),
        ({"repetition_penalty": 2}, 1, np.array([16, 9, 4, 10]) / 39),
        (
            {"biases": (((1, 2, 0), -np.inf), ((1, 3), -np.inf), ((9,), 1))},
            1,
            [0, 3 / 6, 2 / 6, 1 / 6],
        ),
        ({"no_repeat": 1}, 1, [0, 0, 0, 1]),
        ({"no_repeat": 99}, 1, [0.4, 0.3, 0.2, 0.1]),
    ],
)
def test_draws_have_the_adjusted_probabilities(backend, how, top_p, shares):
    request = ask([0], temperature=1, top_p=top_p, adjustments=Adjustments(**how))
    adjuster, drawn, chosen = Adjuster(request, 4), Counter(), np.zeros(50, np.int32)
    logits = backend.view(backend.empty(50 * 16), np.float32, (50, 4))
    out = backend.view(backend.empty(50 * 4), np.int32, (50,))
    backend.copy(logits, np.tile(LOGITS, (50, 1)))
    backend.zero(out)
    for start in range(0, 500, 50):
        rows = [adjuster.next(row, [0, 1, 1, 2], (start + row) / 500) for row in range(50)]
        backend.sample_adjusted(logits, rows, out)
        backend.copy(chosen, out)
        backend.record().wait()
        drawn.update(chosen.tolist())
    assert [drawn[token] / 500 for token in range(4)] == pytest.approx(shares, abs=0.003)


def test_adjusted_requests_share_steps_with_others_and_go_on_from_forced_tokens(bench):
    engine, how = bench.engine(), Adjustments(top_k=5, repetition_penalty=3)
    adjusted = {"temperature": 1, "seed": 3, "adjustments": how, "activations": ("logits",)}
    requests = [ask(prompt(9), 12), ask(prompt(40, 1), 12, id=1, **adjusted)]
    plain, reply = together(engine, requests)
    assert_same(plain, alone(engine, requests[0]))
    assert_same(reply, alone(engine, ask(prompt(40, 1), 12, forced=ids(reply)[:5], **adjusted)))
    assert ids(alone(engine, ask(prompt(40, 1), 2, forced=(7, 8), **adjusted))) == (7, 8)
    for token in reply:
        logits = token.activations["logits"].astype(np.float64)
        own = logits[token.token] - np.logaddexp.reduce(logits)
        assert token.logprob == pytest.approx(own, abs=2e-4)


def test_a_reply_to_a_schema_goes_on_from_forced_tokens(bench):
    engine, tokenizer = bench.engine(), Tokenizer(bench.checkpoint)

    def reply(forced=()):
        matcher = Schemas(tokenizer, 320).matcher('{"enum": ["high water", "low water"]}')
        how = {"end_tokens": tokenizer.end_tokens, "forced": forced}
        return ids(
            alone(
                engine, ask(prompt(9), 40, adjustments=Adjustments(allowed=matcher.allowed), **how)
            )
        )

    whole = reply()
    assert tokenizer.decode(whole) in ('"high water"', '"low water"')
    assert whole[-1] in tokenizer.end_tokens
    assert reply(whole[:4]) == whole


def test_a_schema_in_use_stays_compiled_and_each_reply_starts_it_anew(tmp_path):
    tokenizer = Tokenizer(add_tokenizer(tmp_path))
    schemas, usual = Schemas(tokenizer, 320), '{"const": "tide"}'
    assert schemas.known(usual) is None
    at_first = schemas.matcher(usual).allowed([])
    for number in range(40):
        schemas.matcher(f'{{"const": {number}}}')
        assert (matcher := schemas.known(usual)).allowed([]) == at_first
        assert matcher.allowed(tokenizer.encode('"ti')) != at_first
    assert schemas.known('{"const": 0}') is None


def test_an_overlapping_one_of_is_refused_with_a_way_out_that_works():
    choices = '[{"type": "integer", "maximum": 9}, {"type": "integer", "minimum": 5}]'
    with pytest.raises(Invalid, match="it needs anyOf"):
        check_schema(f'{{"oneOf": {choices}}}')
    check_schema(f'{{"anyOf": {choices}}}')


def test_an_escaped_key_does_not_get_past_its_propertys_type(tmp_path):
    tokenizer = Tokenizer(add_tokenizer(tmp_path))
    schemas = Schemas(tokenizer, 320)

    def can_end(text):
        matcher = schemas.matcher('{"properties": {"a": {"type": "integer"}}}')
        assert matcher.allowed(tokenizer.encode(text))[0] >> END & 1
        matcher.check()

    can_end('{"a":1,"b":"x"}')
    with pytest.raises(Invalid):
        can_end(r'{"a":1,"\u0061":"x"}')
