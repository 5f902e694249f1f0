"""Steps that are replayed as CUDA graphs give exactly what plain launches give."""

import contextlib
import gc

import numpy as np
import pytest

from moorage_workers.inference.native.engine import make_backend
from moorage_workers.inference.native.model import Decoder
from tests.unit.workers.inference.engines import Bench, alone, ask, prompt, together

pytestmark = pytest.mark.gpu


@pytest.fixture
def bench(tmp_path):
    with contextlib.closing(Bench(make_backend(True, "bf16"), tmp_path)) as bench:
        yield bench


@pytest.fixture
def passes(monkeypatch):
    """The rows of each forward pass that Python ran."""
    seen, forward = [], Decoder.forward

    def counted(decoder, shared, layers, batch, *rest):
        seen.append(len(batch.tokens))
        forward(decoder, shared, layers, batch, *rest)

    monkeypatch.setattr(Decoder, "forward", counted)
    return seen


def plain(bench, **serving):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bench.backend, "repeater", lambda: lambda key, work: work())
        return bench.engine(**serving)


def exactly(replies):
    return [[(token.token, token.logprob) for token in reply] for reply in replies]


@pytest.mark.parametrize("quantize", ["", "affine4g32"])
@pytest.mark.parametrize("case", ["qwen3-sliding", "llama-biases", "granitemoe"])
def test_batches_that_shrink_and_lengths_that_grow(bench, passes, case, quantize):
    """The cache's thread is saving blocks meanwhile."""
    bench.model(case, "bf16")
    requests = [
        ask(prompt(length, n), reply, n, temperature=0.5 * n, top_p=0.9, seed=n)
        for n, (length, reply) in enumerate([(230, 60), (3, 40), (40, 12)])
    ]
    replayed = together(bench.engine(quantize=quantize, stored=100), requests)
    assert len(passes) <= 11
    assert exactly(replayed) == exactly(together(plain(bench, quantize=quantize), requests))


@pytest.mark.parametrize("quantize", ["", "affine4g32"])
@pytest.mark.parametrize("case", ["qwen3-sliding", "llama-biases", "granitemoe"])
def test_short_prompts_of_other_lengths_share_a_graph(bench, passes, case, quantize, monkeypatch):
    """Each goes on from the one before, so a padding row that reached the cache would show."""
    bench.model(case, "f32")
    bench.backend = make_backend(True, "f32")
    text = prompt(500)
    lengths = 2, 9, 15, 29, 31, 45, 140, 147, 153, 250, 261, 269, 283, 500

    def replies(engine):
        return [alone(engine, ask(text[:length], 1, logprobs=5)) for length in lengths]

    replayed = replies(bench.engine(quantize=quantize))
    assert set(passes) == {16, 32, 128, 256}
    assert passes.count(16) == 3
    assert exactly(replayed) == exactly(replies(plain(bench, quantize=quantize)))
    monkeypatch.setattr(bench.backend, "padded_rows", ())
    for (ours,), (unpadded,) in zip(
        replayed, replies(plain(bench, quantize=quantize)), strict=True
    ):
        assert ours.cached == unpadded.cached
        assert dict(ours.top) == pytest.approx(dict(unpadded.top), abs=1e-3)


def test_a_long_prompt_moves_the_workspace_under_a_graph(bench, passes):
    bench.model("granitemoe", "bf16", intermediate_size=1024)
    engine, short = bench.engine(), ask(prompt(5), 8)
    before = alone(engine, short)
    alone(engine, ask(prompt(500), 1))
    passes.clear()
    assert exactly([alone(engine, short)]) == exactly([before])
    assert passes == [16, 1]


def test_only_so_many_are_kept_and_a_failed_capture_leaves_the_stream_usable(monkeypatch):
    from moorage_workers.inference.native.backends.cuda import graphs

    monkeypatch.setattr(graphs, "most_graphs", lambda: 2)
    gpu, ran = make_backend(True, "f32"), []
    repeat, array, host = gpu.repeater(), gpu.empty(4), np.ones(4, np.uint8)
    for key in "aaabbaccab":
        gpu.copy(array, np.ones(4, np.uint8))
        repeat(key, lambda key=key: (ran.append(key), gpu.zero(array)))
        gpu.copy(host, array)
        assert not host.any()
    assert "".join(ran) == "aabbccb"
    with pytest.raises(ZeroDivisionError):
        repeat("c", lambda: (gpu.zero(array), 1 / 0))
    gpu.record().wait()
    assert gc.isenabled()


def test_without_room_for_a_graph_the_work_is_launched_and_not_captured_again():
    from cupy.cuda.runtime import CUDARuntimeError

    gpu, captured = make_backend(True, "f32"), []

    def work():
        captured.append(gpu._stream.is_capturing())
        if captured[-1]:
            raise CUDARuntimeError(2)

    repeat = gpu.repeater()
    for _ in range(4):
        repeat("key", work)
    assert captured == [False, True, False, False, False]


def test_a_block_is_moved_while_both_streams_are_busy():
    gpu = make_backend(True, "f32")
    x, out, block, host = (
        gpu.pool((8192, 8192)),
        gpu.pool((8192, 8192)),
        gpu.empty(8),
        gpu.pinned(8),
    )
    for _ in range(30):
        gpu.linear(x, x, None, out)
    gpu.follow(busy := gpu.record(), side=True)
    gpu.move(block, np.arange(8, dtype=np.uint8))
    gpu.move(host, block)
    assert not busy.done()
    assert host.tolist() == list(range(8))
    busy.wait()
