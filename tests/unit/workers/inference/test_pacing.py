"""An outside engine's tokens travel in groups, and none is lost or left behind."""

import queue

from moorage_workers.inference.server import pacing


def texts(step):
    return [(ticket, text) for ticket, _, text in step.tokens]


def test_tokens_wait_together_but_not_a_turns_first_or_its_last(monkeypatch):
    monkeypatch.setattr(pacing, "SECONDS", 1000)
    pacer = pacing.Pacer((sent := []).append)
    for ticket, text, is_first in (1, "a", True), (1, "b", False), (2, "x", True), (1, "c", False):
        pacer.add(ticket, text, is_first)
    assert [*map(texts, sent)] == [[(1, "a")], [(1, "b"), (2, "x")]]
    pacer.flush()
    pacer.flush()
    assert [*map(texts, sent[2:])] == [[(1, "c")]]


def test_what_is_held_goes_out_when_the_engine_pauses():
    pacer = pacing.Pacer((sent := queue.SimpleQueue()).put)
    for letters in "abc", "de":
        found = []
        for letter in letters:
            pacer.add(1, letter, False)
        while len(found) < len(letters):
            found += texts(sent.get(timeout=30))
        assert found == [(1, letter) for letter in letters]
