import dataclasses
import os
import random
import subprocess
import sys

import numpy as np
import pytest

from moorage_protocol.payloads import PayloadFiles
from moorage_workers.runner import checkpoints
from moorage_workers.runner.structure import of_result


def restored(value, folder):
    files = PayloadFiles(folder)
    return checkpoints.load(files.load(files.store_file(checkpoints.dump(value)), None))


@pytest.mark.parametrize("order", "CF")
def test_views_still_share_their_memory(tmp_path, order):
    base = np.array(np.arange(24.0).reshape(4, 6), order=order)
    views = [base[1:, ::2], base.T, base[::-1], base[2]]
    copy, copies = restored(restored(restored((base, views), tmp_path), tmp_path), tmp_path)
    base += 1
    copy += 1
    assert [view.tolist() for view in copies] == [view.tolist() for view in views]


def test_random_generators_go_on_from_where_they_were(tmp_path):
    np.random.seed(0)
    parts = checkpoints.dump(None)
    drawn = random.random(), np.random.random()
    checkpoints.load(parts)
    assert (random.random(), np.random.random()) == drawn


@pytest.mark.heavy
def test_a_model_in_training_goes_on_as_if_nothing_had_happened(tmp_path):
    import torch

    def step(model, optimizer):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()  # Gradients are left to accumulate.
        return model[0].weight.tolist()

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    flat = torch.zeros(4, dtype=torch.bfloat16)
    files = PayloadFiles(tmp_path)
    ref = files.store_file(checkpoints.dump((model, optimizer, flat, flat[2:], torch.empty(0))))
    undisturbed = step(model, optimizer)
    model, optimizer, flat, view, _ = checkpoints.load(files.load(ref, None))
    assert step(model, optimizer) == undisturbed
    flat, view = restored((flat, view), tmp_path)
    view += 1
    assert flat.tolist() == [0, 0, 1, 1]
    assert of_result(flat, b"") == of_result(flat.clone(), b"") != of_result(flat * 2, b"")


@dataclasses.dataclass
class Point:
    x: object


def test_a_structural_digest_tells_values_apart():
    values = [1, 1.0, True, "1", b"1", None, [1], (1,), {1}, {1: 1}, [[1], []], [[], [1]], Point(1)]
    values += [10**5000, np.float32(1), np.ones(2), np.ones((2, 1)), np.ones(2, int), np.ones(0)]
    digests = {of_result(value, b"salt") for value in values} - {""}
    assert len(digests) == len(values)
    assert of_result(1, b"other salt") not in digests
    assert of_result(np.eye(3)[::-1].T, b"") == of_result(np.eye(3)[::-1].T.copy(), b"")


def test_a_structural_digest_is_the_same_in_every_process():
    script = (
        "from moorage_workers.runner.structure import of_result\n"
        "words = set('abcdefgh'); print(of_result([words, dict.fromkeys(words)], b''))"
    )
    seen = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": s}
        )
        for s in "123"
    }
    assert [len(digest.strip()) for digest in seen] == [34]


def test_what_has_no_digest_is_unchecked():
    cycle = []
    cycle.append(cycle)
    assert [of_result(value, b"") for value in (object(), [Point(object())], cycle)] == [""] * 3
