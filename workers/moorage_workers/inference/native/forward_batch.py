"""One forward pass: its metadata goes to the device in one copy, and its tokens return in one."""

import itertools
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache, partial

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
        # The device waits while a step is described, and a view takes microseconds to make.
        self.first, self.through = lru_cache(1024)(self._first), lru_cache(128)(self._through)

    def _first(self, name: str, count: int) -> Array:
        return self.device[name][:count]

    def _through(self, name: str, count: int | None = None) -> tuple[Host, Array]:
        """The bytes of both sides, to the end of so many rows of an array."""
        part = self.host[name][:count]
        end = part.ctypes.data + part.nbytes - self.host_raw.ctypes.data
        return self.host_raw[:end], self.device_raw[:end]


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
        batch = self._describe(work, padded := self._padded(work))
        ends = zip(work.items(), itertools.accumulate(work.values()), strict=True)
        rows = {sequence: end - 1 for (sequence, count), end in ends if count == sequence.pending}
        self._describe_sampling(rows)
        on_host, on_device = inputs.through("tables", len(work))
        backend.copy(on_device, on_host)

        activations = {s: dict[str, Host]() for s in rows if s.request.activations}

        def observe(name: str, array: Array) -> None:
            for sequence, found in activations.items():
                if name in sequence.request.activations:
                    row = list(rows).index(sequence) if len(array) == len(rows) else rows[sequence]
                    found[name] = np.empty(array.shape[1], array.dtype)
                    backend.copy(found[name], array[row])

        pager = self._pager if any(sequence.spilled for sequence in work) else None
        logits = self._decoder.logits(len(rows))
        tokens = self._outputs.first("tokens", len(rows))

        def compute() -> None:
            sampled, settings, forced = (
                inputs.first(name, len(rows)) for name in ("sampled", "settings", "forced")
            )
            spilled = partial(pager.attend, work) if pager else None
            layers = self._weights.layers()
            self._decoder.forward(self._weights.shared, layers, batch, sampled, spilled, observe)
            if rows:
                backend.sample(logits, settings, forced, tokens)

        is_regular = padded or len(rows) == len(batch.tokens)
        if is_regular and self._weights.all_kept and not (pager or activations):
            self._repeat((len(rows), padded, batch.longest), compute)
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
            tokens = self._outputs.first("tokens", len(sampled))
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

    def _padded(self, work: Work) -> int:
        """The rows of a step that is only the short rest of one prompt, or else 0."""
        (sequence, count), *others = work.items()
        if others or not 1 < count == sequence.pending or not self._weights.all_kept:
            return 0
        self._table(sequence)
        room = 0 if sequence.spilled else len(self._inputs.host["tokens"])
        return next((rows for rows in self._backend.padded_rows if count <= rows <= room), 0)

    def _describe(self, work: Work, padded: int) -> ForwardBatch:
        host, first = self._inputs.host, self._inputs.first
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        chunks, starts, lengths = [], [0], []
        for index, (sequence, count) in enumerate(work.items()):
            table = self._table(sequence)
            host["tables"][index, : len(table)] = table
            lengths.append(sequence.computed + count)
            if count > 1:
                chunks.append(SequenceChunk(index, len(tokens), count, lengths[-1]))
                blocks, offsets = np.divmod(np.arange(sequence.computed, lengths[-1]), BLOCK)
                slots += (table[blocks] * BLOCK + offsets).tolist()
            else:
                block, offset = divmod(sequence.computed, BLOCK)
                slots.append(table.item(block) * BLOCK + offset)
            tokens += sequence.tokens[sequence.computed : lengths[-1]]
            positions += range(sequence.computed, lengths[-1])
            starts.append(len(tokens))
        longest = _rounded(max(lengths))
        if padded:
            extra = padded - len(tokens)
            tokens += [0] * extra
            positions += [0] * extra
            slots += [-1] * extra
            chunks = [SequenceChunk(0, 0, padded, longest)]
        columns = {
            "tokens": tokens,
            "positions": positions,
            "slots": slots,
            "starts": starts,
            "lengths": lengths,
        }
        for name, column in columns.items():
            host[name][: len(column)] = column
        return ForwardBatch(
            **{name: first(name, len(column)) for name, column in columns.items()},
            tables=first("tables", len(work)),
            decoding=len(work) - len(chunks),
            chunks=tuple(chunks),
            longest=longest,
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
        backend.copy(*outputs.through("values" if width else "tokens"))
        return width
