"""One forward pass: its metadata goes to the device in one copy, and its tokens return in one."""

import itertools
from collections.abc import Container
from dataclasses import dataclass
from functools import partial

import numpy as np

from moorage_protocol.model.inference import BLOCK
from moorage_workers.inference.models.layout import Architecture
from moorage_workers.inference.native.backends.interface import (
    Array,
    Backend,
    Completion,
    ForwardBatch,
    Host,
    SequenceChunk,
)
from moorage_workers.inference.native.backends.packed_arrays import Shapes, carve, slab_bytes
from moorage_workers.inference.native.kv_cache.block_pool import BlockPool, place_of
from moorage_workers.inference.native.model import Decoder
from moorage_workers.inference.native.paged_attention import Pager
from moorage_workers.inference.native.scheduler import Work
from moorage_workers.inference.native.sequences import Sequence
from moorage_workers.inference.native.sizes import OUTPUT_SHAPES, input_shapes
from moorage_workers.inference.native.stats import Usage
from moorage_workers.inference.native.weights import Weights
from moorage_workers.inference.requests import Token


@dataclass
class Submission:
    work: Work
    sampled: list[Sequence]
    """Those whose last token is in this step."""
    completion: Completion
    width: int
    """How many log-probabilities each of them has."""
    activations: dict[Sequence, dict[str, Host]]


def _rounded(length: int) -> int:
    """Up to 256 times a power of four, so that decoding steps come in few shapes."""
    bound = 256
    while bound < length:
        bound *= 4
    return bound


class _Mirror:
    """The same arrays in pinned memory and on the device."""

    def __init__(self, shapes: Shapes, backend: Backend, usage: Usage) -> None:
        size = slab_bytes(shapes, backend.dtype)
        self.host_raw, self.device_raw = backend.pinned(size), backend.empty(size)
        self.host = carve(self.host_raw, shapes, backend.element)
        self.device = carve(self.device_raw, shapes, backend.element, backend.view)
        usage.scratch += size
        usage.host_scratch += size

    def end_of(self, part: Host) -> int:
        return int(part.ctypes.data + part.nbytes - self.host_raw.ctypes.data)


class Steps:
    def __init__(
        self, a: Architecture, backend: Backend, weights: Weights, pool: BlockPool, usage: Usage
    ) -> None:
        self._vocabulary, self._backend = a.vocabulary, backend
        self._weights, self._pool = weights, pool
        self._decoder = Decoder(a, backend, pool.array)
        usage.scratch += self._decoder.bytes
        self._repeat = backend.repeater()
        self._pager = Pager(a, backend, pool, usage) if pool.staging else None
        longest = min(a.context, pool.capacity * BLOCK)
        self._inputs = _Mirror(input_shapes(a, longest), backend, usage)
        self._outputs = _Mirror(OUTPUT_SHAPES, backend, usage)

    def submit(self, work: Work) -> Submission:
        backend, inputs = self._backend, self._inputs
        work = dict(sorted(work.items(), key=lambda item: item[1] > 1))
        batch = self._describe(work)
        ends = zip(work.items(), itertools.accumulate(work.values()), strict=True)
        rows = {sequence: end - 1 for (sequence, count), end in ends if count == sequence.pending}
        self._describe_sampling(rows)
        end = inputs.end_of(inputs.host["tables"][: len(work)])
        backend.copy(inputs.device_raw[:end], inputs.host_raw[:end])

        activations = {s: dict[str, Host]() for s in rows if s.request.activations}

        def observe(name: str, array: Array) -> None:
            for sequence, found in activations.items():
                if name in sequence.request.activations:
                    row = list(rows).index(sequence) if len(array) == len(rows) else rows[sequence]
                    found[name] = np.empty(array.shape[1], array.dtype)
                    backend.copy(found[name], array[row])

        pager = self._pager if any(sequence.spilled for sequence in work) else None
        logits = self._decoder.logits(len(rows))
        tokens = self._outputs.device["tokens"][: len(rows)]

        def compute() -> None:
            sampled, settings, forced = (
                inputs.device[name][: len(rows)] for name in ("sampled", "settings", "forced")
            )
            spilled = partial(pager.attend, work) if pager else None
            layers = self._weights.layers()
            self._decoder.forward(self._weights.shared, layers, batch, sampled, spilled, observe)
            if rows:
                backend.sample(logits, settings, forced, tokens)

        if len(rows) == len(batch.tokens) and self._weights.all_kept and not (pager or activations):
            self._repeat((len(rows), batch.longest), compute)
        else:
            compute()
        width = self._fetch(list(rows), logits, tokens) if rows else 0
        completion = backend.record(self, activations)
        return Submission(work, list(rows), completion, width, activations)

    def _adjust(self, submission: Submission, ended: Container[Sequence]) -> None:
        """What a schema allows is worked out here, while the device computes the logits."""
        backend, sampled = self._backend, submission.sampled
        adjusted = [
            s.adjuster.next(row, s.tokens, s.uniform())
            for row, s in enumerate(sampled)
            # Another thread is reading the matcher of one that has ended.
            if s.adjuster and s.replied >= len(s.request.forced) and s not in ended
        ]
        if adjusted:
            logits = self._decoder.logits(len(sampled))
            tokens = self._outputs.device["tokens"][: len(sampled)]
            backend.sample_adjusted(logits, adjusted, tokens)
            self._fetch(sampled, logits, tokens)
            submission.completion = backend.record(self, submission.activations)

    def collect(self, submission: Submission, ended: Container[Sequence]) -> dict[Sequence, Token]:
        """Wait for the device. A token is -1 where the logits were not finite."""
        self._adjust(submission, ended)
        submission.completion.wait()
        results, width, tokens = self._outputs.host, submission.width, {}
        chosen = results["tokens"].tolist()
        for row, sequence in enumerate(submission.sampled):
            token = tokens[sequence] = Token(sequence.request.id, chosen[row], sequence.cached)
            if (count := sequence.request.logprobs) is not None:
                own = slice(row * width, row * width + min(1 + count, width))
                ids, values = results["ids"][own].tolist(), results["values"][own].tolist()
                token.logprob, token.top = values[0], tuple(zip(ids[1:], values[1:], strict=True))
            for name, vector in submission.activations.get(sequence, {}).items():
                token.activations[name] = vector.astype(np.float32, copy=False)
        return tokens

    def _describe(self, work: Work) -> ForwardBatch:
        host, device = self._inputs.host, self._inputs.device
        tokens: list[int] = []
        positions: list[int] = []
        chunks, starts, lengths = [], [0], []
        for index, (sequence, count) in enumerate(work.items()):
            table = self._table(sequence)
            host["tables"][index, : len(table)] = table
            lengths.append(sequence.computed + count)
            if count > 1:
                chunks.append(SequenceChunk(index, len(tokens), count, lengths[-1]))
            tokens += sequence.tokens[sequence.computed : lengths[-1]]
            positions += range(sequence.computed, lengths[-1])
            starts.append(len(tokens))
        blocks, offsets = np.divmod(positions, BLOCK)
        owners = np.arange(len(work)).repeat(list(work.values()))
        columns = {
            "tokens": tokens,
            "positions": positions,
            "slots": host["tables"][owners, blocks] * BLOCK + offsets,
            "starts": starts,
            "lengths": lengths,
        }
        for name, column in columns.items():
            host[name][: len(column)] = column
        return ForwardBatch(
            **{name: device[name][: len(column)] for name, column in columns.items()},
            tables=device["tables"][: len(work)],
            decoding=len(work) - len(chunks),
            chunks=tuple(chunks),
            longest=_rounded(max(lengths)),
        )

    def _table(self, sequence: Sequence) -> Host:
        if sequence.table is None or sequence.moves != self._pool.moves:
            places = map(place_of, sequence.blocks)
            slots = [slot if tier is self._pool.device else -1 for tier, slot in places]
            sequence.table, sequence.moves = np.array(slots, np.int32), self._pool.moves
            sequence.spilled = np.flatnonzero(sequence.table < 0).tolist()
        return sequence.table

    def _describe_sampling(self, rows: dict[Sequence, int]) -> None:
        host = self._inputs.host
        for index, (sequence, row) in enumerate(rows.items()):
            request, replied = sequence.request, sequence.replied
            temperature = 0.0 if sequence.adjuster else request.temperature  # It is drawn later.
            uniform = sequence.uniform() if temperature else 0.0
            host["sampled"][index] = row
            host["forced"][index] = request.forced[replied] if replied < len(request.forced) else -1
            host["settings"][index] = temperature, request.top_p, uniform

    def _fetch(self, sampled: list[Sequence], logits: Array, tokens: Array) -> int:
        backend, outputs, count = self._backend, self._outputs, len(sampled)
        wanted = [s.request.logprobs for s in sampled if s.request.logprobs is not None]
        width = 1 + min(max(wanted), self._vocabulary) if wanted else 0
        if width:
            ids, values = (
                outputs.device[name][: count * width].reshape(count, width)
                for name in ("ids", "values")
            )
            backend.logprobs(logits, tokens, ids, values)
        end = outputs.end_of(outputs.host["values" if width else "tokens"])
        backend.copy(outputs.host_raw[:end], outputs.device_raw[:end])
        return width
