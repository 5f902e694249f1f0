"""The backend of the CPU, always in float32. `Backend` says what each operation does."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from moorage_protocol.model.inference import BLOCK, Dtype
from moorage_workers.inference.models.quantization import Packed
from moorage_workers.inference.native.backends.interface import (
    Adjusted,
    Completion,
    Experts,
    ForwardBatch,
    Gating,
    Host,
    Repeat,
    SequenceChunk,
    Weight,
)
from moorage_workers.inference.native.backends.numpy import attention
from moorage_workers.inference.native.backends.numpy.choices import choose, draw
from moorage_workers.inference.native.backends.numpy.linear import ThreadPool, multiply, pack


class _Done:
    def done(self) -> bool:
        return True

    def wait(self) -> None:
        """Every operation has ended by the time that it returns."""


def _normalize(x: Host, weight: Host, eps: float, out: Host) -> None:
    squares = (x[..., None, :] @ x[..., None])[..., 0]
    np.multiply(x, (squares / x.shape[-1] + eps) ** -0.5, out=out)
    out *= weight


def _best(row: Host, count: int) -> Host:
    candidates = np.flatnonzero(~(row < np.partition(row, -count)[-count]))
    return candidates[np.argsort(-row[candidates], kind="stable")[:count]]


class NumpyBackend:
    dtype: Dtype = "f32"
    element: np.dtype[Any] = np.dtype(np.float32)
    step_flops = 6e10
    padded_rows: tuple[int, ...] = ()

    def __init__(self, threads: int = 1) -> None:
        """More `threads` are for a process whose BLAS has been limited to one."""
        self._threads = ThreadPool(threads)
        # What the layers of one step have in common is worked out for the first.
        self._angles: tuple[ForwardBatch, Host, Host, Host] | None = None
        self._planned: ForwardBatch | None = None
        self._plans: dict[int, list[tuple[SequenceChunk, list[attention.BlockSpan]]]] = {}

    def empty(self, size: int) -> Host:
        raw = np.empty(size + 255, np.uint8)
        return raw[-raw.ctypes.data % 256 :][:size]

    pinned = empty

    def view(self, raw: Host, dtype: DTypeLike, shape: tuple[int, ...]) -> Host:
        return raw.view(dtype).reshape(shape)

    def pool(self, shape: tuple[int, ...]) -> Host:
        """Neighbouring blocks of a head are one matrix, and pages are committed as they fill."""
        memory = mmap.mmap(-1, 4 * math.prod(shape), mmap.MAP_PRIVATE)
        with suppress(OSError):  # A kernel without huge pages refuses the advice.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        by_head = np.frombuffer(memory, np.float32).reshape(*shape[1:4], shape[0], *shape[4:])
        return np.moveaxis(by_head, 3, 0)

    def copy(self, out: Host, source: Host, side: bool = False) -> None:
        np.copyto(out, source, "no")

    move = copy

    def repeater(self) -> Repeat:
        return lambda key, work: work()

    def zero(self, out: Host) -> None:
        out.fill(0)

    def record(self, *held: object, side: bool = False) -> Completion:
        return _Done()

    def follow(self, completion: Completion, side: bool = False) -> None:
        """There is one stream."""

    def quantize(self, weight: Host, out: Packed) -> None:
        pack(weight, out)

    def embed(self, table: Host, indices: Host, scale: float, out: Host) -> None:
        np.multiply(table[indices], scale, out=out)

    def norm(
        self, x: Host, delta: Host | None, scale: float, weight: Host, eps: float, out: Host
    ) -> None:
        if delta is not None:
            x += delta if scale == 1 else delta * scale
        _normalize(x, weight, eps, out)

    def linear(
        self, x: Host, weight: Weight, bias: Host | None, out: Host, scale: float = 1.0
    ) -> None:
        self._threads.multiply(x, weight, out)
        if scale != 1:
            out *= scale
        if bias is not None:
            out += bias

    def rotate_and_store(
        self,
        qkv: Host,
        norms: tuple[Host, Host] | None,
        eps: float,
        inverse_frequencies: Host,
        batch: ForwardBatch,
        kv: Host,
        q: Host,
    ) -> None:
        rows, heads, head_dim = q.shape
        if not self._angles or self._angles[0] is not batch:
            angles = batch.positions.astype(np.float32)[:, None, None, None] * inverse_frequencies
            sines = np.sin(angles) * np.array([[-1], [1]], np.float32)
            self._angles = batch, np.cos(angles), sines, np.array(divmod(batch.slots, BLOCK))
        _, cosines, sines, (blocks, offsets) = self._angles
        split = qkv.reshape(rows, -1, head_dim)
        values = heads + kv.shape[2]
        if norms:
            for part, weight in zip((split[:, :heads], split[:, heads:values]), norms, strict=True):
                _normalize(part, weight, eps, part)
        pairs = split[:, :values].reshape(rows, values, 2, -1)
        np.add(pairs * cosines, pairs[:, :, ::-1] * sines, out=pairs)
        q[...] = split[:, :heads]
        kv[blocks, :, :, offsets] = split[:, heads:].reshape(rows, 2, -1, head_dim)

    def attend(
        self,
        q: Host,
        kv: Host,
        batch: ForwardBatch,
        window: int,
        scale: float,
        carry: Host | None,
        out: Host,
    ) -> None:
        if self._planned is not batch:
            self._planned, self._plans = batch, {}
        if window not in self._plans:
            self._plans[window] = attention.plan(batch, window)
        for (_, row, rows, length), spans in self._plans[window]:
            if rows == 1 and carry is None:
                attention.attend_one(q[row], kv, spans, scale, out[row])
                continue
            own = slice(row, row + rows)
            shape = (rows, q.shape[1], q.shape[2] + 2)
            state = np.zeros(shape, np.float32) if carry is None else carry[own].copy()
            for blocks, keep, positions in spans:
                part = attention.read(kv, blocks)[:, :, keep]
                attention.fold(
                    self._threads, q[own], length - rows, part, positions, window, scale, state
                )
            np.divide(state[..., :-2], state[..., -1:], out=out[own])

    def attend_staged(
        self,
        q: Host,
        position: int,
        staged: Host,
        first: int,
        window: int,
        scale: float,
        carry: Host,
    ) -> None:
        positions = np.arange(first, first + len(staged) * BLOCK)
        kv = attention.read(staged, slice(None))
        attention.fold(self._threads, q, position, kv, positions, window, scale, carry)

    def gate(self, gate_up: Host, gating: Gating, out: Host) -> None:
        gate, up = gate_up[:, : out.shape[1]], gate_up[:, out.shape[1] :]
        if gating.gate_cap < math.inf:
            gate = np.minimum(gate, gating.gate_cap)
        if gating.up_clip < math.inf or gating.up_offset:
            up = up.clip(-gating.up_clip, gating.up_clip) + gating.up_offset
        # Both are gate * sigmoid(2 z), and tanh gives that without overflowing.
        if gating.activation == "silu":
            np.multiply(gate, gating.multiplier / 2, out=out)
        else:
            np.multiply(gate + 0.044715 * gate * gate * gate, math.sqrt(2 / math.pi), out=out)
        np.tanh(out, out=out)
        out += 1
        out *= gate
        out *= up
        out *= 0.5

    def route(self, logits: Host, chosen: Host, weights: Host) -> None:
        chosen[...] = np.argsort(-logits, kind="stable")[:, : chosen.shape[1]]
        best = np.take_along_axis(logits, chosen, 1)
        np.exp(best - best[:, :1], out=weights)
        weights /= weights.sum(1, keepdims=True)

    def grouped(
        self,
        x: Host,
        experts: Experts,
        chosen: Host,
        weights: Host,
        out: Host,
        apart: Host | None = None,
    ) -> None:
        order = np.argsort(chosen, axis=None, kind="stable")
        ranked = chosen.ravel()[order]
        used, starts = np.unique(ranked, return_index=True)
        groups = list(zip(used, map(slice, starts, [*starts[1:], None]), strict=True))

        def through(inputs: Host, bank: Weight, bias: Host | None) -> Host:
            outputs = np.empty((len(order), bank.shape[1]), np.float32)
            self._threads.each(
                lambda group: multiply(inputs[group[1]], bank[group[0]], outputs[group[1]]),
                groups,
                len(order) * math.prod(bank.shape[1:]),
            )
            return outputs if bias is None else outputs + bias[ranked]

        up = through(x[order // chosen.shape[1]], experts.up, experts.up_bias)
        if experts.gating:
            hidden = np.empty((len(up), up.shape[1] // 2), np.float32)
            self.gate(up, experts.gating, hidden)
        else:
            hidden = np.maximum(up, 0) ** 2
        down = through(hidden, experts.down, experts.down_bias if apart is None else None)
        shares = weights[:, None]
        np.matmul(shares, down[order.argsort().reshape(chosen.shape)], out=out[:, None])
        if apart is not None:
            bias = experts.down_bias
            apart[:, None] = 0 if bias is None else shares @ bias[chosen]

    def sample(self, logits: Host, settings: Host, forced: Host, out: Host) -> None:
        for index, (row, setting) in enumerate(zip(logits, settings.tolist(), strict=True)):
            if not np.isfinite(row).all():
                out[index] = -1
            elif forced[index] >= 0:
                out[index] = forced[index]
            else:
                out[index] = draw(row, *setting) if setting[0] else row.argmax()

    def sample_adjusted(self, logits: Host, rows: list[Adjusted], out: Host) -> None:
        for how in rows:
            if out[how.row] >= 0:
                out[how.row] = choose(logits[how.row], how)

    def logprobs(self, logits: Host, tokens: Host, ids: Host, values: Host) -> None:
        ids[:, 0] = np.maximum(tokens, 0)
        for row, wanted, found in zip(logits, ids, values, strict=True):
            if len(wanted) > 1:
                wanted[1:] = _best(row, len(wanted) - 1)
            shifted = row - row.max()
            found[...] = shifted[wanted] - np.log(np.exp(shifted).sum())
