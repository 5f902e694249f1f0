"""The backend of an NVIDIA GPU. `Backend` says what each operation does."""

import math
import threading
from functools import cached_property
from typing import Any

import cupy
import ml_dtypes
import numpy as np
from numpy import float32
from numpy.typing import DTypeLike

from moorage_protocol.model.inference import Dtype
from moorage_workers.inference.models.quantization import Packed
from moorage_workers.inference.native.backends.cuda import kernel_loader
from moorage_workers.inference.native.backends.cuda.adjusted_rows import pack
from moorage_workers.inference.native.backends.cuda.attention import Attention
from moorage_workers.inference.native.backends.cuda.cublas import Cublas
from moorage_workers.inference.native.backends.cuda.graphs import Graphs, most_graphs
from moorage_workers.inference.native.backends.cuda.kernel_loader import TILES
from moorage_workers.inference.native.backends.cuda.stream import KernelStream, parts, view
from moorage_workers.inference.native.backends.interface import (
    SEQUENCES,
    Adjusted,
    Array,
    Completion,
    Experts,
    ForwardBatch,
    Gating,
    Host,
    Repeat,
    Weight,
)
from moorage_workers.inference.native.backends.packed_arrays import Shapes, aligned

_ELEMENTS: dict[Dtype, Any] = {"f32": float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_PADDED_ROWS: tuple[int, ...] = (16, 32, 64, 128, 192, 256)
_NOT_READY = 600  # cudaErrorNotReady


def _threads(width: int, most: int) -> int:
    """Whole warps, with a thread for each run of elements, as in rows.cu."""
    return min(32 * parts(width if width % 8 else width // 8, 32), most)


def _address(array: Array | Host) -> int:
    if not array.flags.c_contiguous:
        raise ValueError(f"cannot copy shape {array.shape} with strides {array.strides}")
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def _copy(out: Array | Host, source: Array | Host, stream: Any) -> None:
    if (out.shape, out.dtype) != (source.shape, source.dtype):
        raise ValueError(f"cannot copy {source.dtype}{source.shape} to {out.dtype}{out.shape}")
    if size := out.nbytes:
        kind = cupy.cuda.runtime.memcpyDefault
        cupy.cuda.runtime.memcpyAsync(_address(out), _address(source), size, kind, stream.ptr)


def _described(weight: Weight) -> tuple[int, tuple[object, ...]]:
    """Its bits if it is packed, and the first arguments of the kernels that read it."""
    if not isinstance(weight, Packed):
        return 0, (weight, None, None, weight.shape[-1], 0)
    shift = weight.format.group.bit_length() - 1
    inputs = weight.scales.shape[-1] << shift
    return weight.format.bits, (weight.codes, weight.scales, weight.biases, inputs, shift)


class _Event:
    def __init__(self, stream: Any, held: object) -> None:
        self.event = cupy.cuda.Event(disable_timing=True)
        self.event.record(stream)
        self._held = held

    def done(self) -> bool:
        # CuPy's own `done` takes a failure for work that is still running.
        if cupy.cuda.runtime.eventQuery(self.event.ptr) == _NOT_READY:
            return False
        self.wait()
        return True

    def wait(self) -> None:
        self.event.synchronize()
        self._held = None


class CudaBackend:
    def __init__(self, dtype: Dtype, stream: Any = None) -> None:
        """With `stream`, all work goes there, and not to streams of its own."""
        self.dtype = dtype
        self.element: np.dtype[Any] = np.dtype(_ELEMENTS[dtype])
        # CuPy's pool orders reuse on the default stream, which a blocking stream keeps step with.
        self._stream, self._side, self._moving = (stream or cupy.cuda.Stream() for _ in range(3))
        self._queue = queue = KernelStream(dtype, self.element, self._stream)
        self._launch = queue.launch
        capability = kernel_loader.capability()
        self._emulated = dtype == "bf16" and capability < 80
        tensor_cores = dtype != "f32" and capability >= 75 and not self._emulated
        self.step_flops = queue.units * (4e11 if tensor_cores else 3e10)
        self.padded_rows = _PADDED_ROWS if most_graphs() > 2 * len(_PADDED_ROWS) else ()
        self._rows = queue.kernels("rows")
        self._choices = kernel_loader.kernels(queue.device, "choices", dtype="f32")
        attention = Attention(queue)
        self.attend, self.attend_staged = attention.attend, attention.attend_staged
        self._holding: list[_Event] = []
        self._recording = threading.Lock()
        self._outgoing: Host = np.empty(0, np.uint8)
        self._sent: Completion | None = None

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas(self.dtype, self._stream)

    def repeater(self) -> Repeat:
        return Graphs(self._queue).repeat

    def empty(self, size: int) -> Array:
        return cupy.empty(size, np.uint8)

    def pinned(self, size: int) -> Host:
        # CuPy's pool of these would round the size up to a power of two.
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(max(size, 1)), 0)
        return np.frombuffer(memory, np.uint8)[:size]

    def view(self, raw: Array, dtype: DTypeLike, shape: tuple[int, ...]) -> Array:
        return view(raw, dtype, shape)

    def pool(self, shape: tuple[int, ...]) -> Array:
        kernel_loader.begin_prefill(self.dtype, shape[-1])  # To be ready when the weights are.
        return cupy.empty(shape, self.element)

    def copy(self, out: Array | Host, source: Array | Host, side: bool = False) -> None:
        _copy(out, source, self._side if side else self._stream)

    def move(self, out: Array | Host, source: Array | Host) -> None:
        _copy(out, source, self._moving)
        self._moving.synchronize()

    def zero(self, out: Array) -> None:
        cupy.cuda.runtime.memsetAsync(_address(out), 0, out.nbytes, self._stream.ptr)

    def record(self, *held: object, side: bool = False) -> Completion:
        event = _Event(self._side if side else self._stream, held)
        with self._recording:
            self._holding = [earlier for earlier in self._holding if not earlier.done()]
            if held:
                self._holding.append(event)
        return event

    def follow(self, completion: Completion, side: bool = False) -> None:
        assert isinstance(completion, _Event)
        (self._side if side else self._stream).wait_event(completion.event)

    def quantize(self, weight: Array, out: Packed) -> None:
        rows, width = weight.shape
        arguments = out.codes, out.scales, out.biases, width, out.format.bits, out.format.group
        self._launch(self._rows.quantize, (rows,), 256, weight, *arguments)

    def embed(self, table: Array, indices: Array, scale: float, out: Array) -> None:
        rows, width = out.shape
        arguments = table, indices, float32(scale), out, width
        self._launch(self._rows.embed, (rows,), _threads(width, 512), *arguments)

    def norm(
        self, x: Array, delta: Array | None, scale: float, weight: Array, eps: float, out: Array
    ) -> None:
        rows, width = x.shape
        arguments = x, delta, float32(scale), weight, float32(eps), out, width
        self._launch(self._rows.norm_rows, (rows,), _threads(width, 1024), *arguments)

    def linear(
        self, x: Array, weight: Weight, bias: Array | None, out: Array, scale: float = 1.0
    ) -> None:
        rows, outputs = out.shape
        packed = isinstance(weight, Packed)
        if self._emulated or (packed and rows <= SEQUENCES):
            self._product(x, weight, bias, out, scale)
            return
        if packed:
            bits, described = _described(weight)
            weight = self._queue.scratch(math.prod(weight.shape) * x.itemsize)
            unpack = self._queue.kernels("products", bits=bits, aligned=1, **TILES[0]).unpack
            self._launch(unpack, (outputs,), 128, *described, weight)
        if bias is not None:  # It goes in first, so that the sum is rounded once.
            wide = int(out.itemsize == 4)
            self._launch(self._rows.spread_bias, (rows,), 1024, bias, out, wide, outputs)
        self._cublas.multiply(x, weight, out, scale, bias is not None)

    def _product(
        self,
        x: Array,
        weight: Weight,
        bias: Array | None,
        out: Array,
        scale: float = 1.0,
        order: Array | None = None,
        bounds: Array | None = None,
    ) -> None:
        rows, outputs = out.shape
        experts, each = 1, rows
        if bounds is not None:
            # A second tile reads an expert again, so the first has room for more than the mean.
            experts = len(bounds) - 1
            each = parts(2 * rows, experts)
        tile = TILES[(each > TILES[0]["tokens"]) + (each > SEQUENCES)]
        bits, described = _described(weight)
        is_aligned = int(bits > 0 or not (x.shape[1] % 8 or (x.data.ptr | weight.data.ptr) % 16))
        across = parts(outputs, tile["outputs"] * 8 // tile["split"])
        self._launch(
            self._queue.kernels("products", bits=bits, aligned=is_aligned, **tile).product,
            (across, min(parts(each, tile["tokens"]), 1024), experts),
            256,
            *(*described, x, rows, order, bounds, rows // len(x)),
            *(float32(scale), bias, out, int(out.itemsize == 4), outputs),
        )

    def rotate_and_store(
        self,
        qkv: Array,
        norms: tuple[Array, Array] | None,
        eps: float,
        inverse_frequencies: Array,
        batch: ForwardBatch,
        kv: Array,
        q: Array,
    ) -> None:
        (rows, heads, head_dim), kv_heads = q.shape, kv.shape[2]
        self._launch(
            self._rows.rotate_and_store,
            (rows,),
            _threads((heads + 2 * kv_heads) * head_dim // 2, 512),
            *(qkv, *(norms or (None, None)), float32(eps), inverse_frequencies, batch.positions),
            *(batch.slots, kv, kv.strides[0] // kv.itemsize, q, heads, kv_heads, head_dim),
        )

    def gate(self, gate_up: Array, gating: Gating, out: Array) -> None:
        rows, width = out.shape
        options = gating.multiplier, gating.gate_cap, gating.up_clip, gating.up_offset
        arguments = gate_up, int(gating.activation != "silu"), *map(float32, options), out, width
        grid = rows, min(parts(width, 2048), 1024)
        self._launch(self._rows.gate, grid, _threads(width, 256), *arguments)

    def route(self, logits: Array, chosen: Array, weights: Array) -> None:
        (rows, experts), k = logits.shape, chosen.shape[1]
        self._launch(self._choices.route, (rows,), 32, logits, experts, chosen, weights, k)

    def grouped(
        self,
        x: Array,
        experts: Experts,
        chosen: Array,
        weights: Array,
        out: Array,
        apart: Array | None = None,
    ) -> None:
        (rows, k), pairs = chosen.shape, chosen.size
        count, outputs, intermediate = experts.down.shape
        shapes: Shapes = {
            "order": ((pairs,), np.int32),
            "bounds": ((count + 1,), np.int32),
            "up": ((pairs, experts.up.shape[1]), None),
            "hidden": ((pairs, intermediate), None),
            "down": ((pairs, outputs), float32),
        }
        order, bounds, up, hidden, down = self._queue.temporaries(shapes)
        self._launch(self._choices.sort_by_expert, (count,), 512, chosen, pairs, order, bounds)
        self._product(x, experts.up, experts.up_bias, up, 1.0, order, bounds)
        if experts.gating:
            self.gate(up, experts.gating, hidden)
        else:
            self._launch(self._rows.square_positives, (pairs,), 256, up, hidden, intermediate)
        self._product(hidden, experts.down, None, down, 1.0, order, bounds)
        arguments = down, experts.down_bias, chosen, weights, k, out, apart, outputs
        self._launch(self._rows.mix_experts, (rows,), 1024, *arguments)

    def sample(self, logits: Array, settings: Array, forced: Array, out: Array) -> None:
        rows, width = logits.shape
        self._launch(self._choices.sample, (rows,), 1024, logits, width, settings, forced, out)

    def sample_adjusted(self, logits: Array, rows: list[Adjusted], out: Array) -> None:
        width, packed = logits.shape[1], pack(rows)
        # Room for the most rows at once, as graphs are captured again when the workspace grows.
        copies = aligned(4 * SEQUENCES * width)
        raw = self._queue.scratch(copies + packed.nbytes)
        self._send(described := raw[copies : copies + packed.nbytes], packed)
        kernel = self._choices.sample_adjusted
        self._launch(kernel, (len(rows),), 1024, logits, width, described, raw, out)

    def _send(self, out: Array, source: Host) -> None:
        """Through pinned memory: a copy from any other would wait for the step's kernels."""
        if self._sent:
            self._sent.wait()
        if len(self._outgoing) < len(source):
            self._outgoing = self.pinned(2 * len(source))
        (pinned := self._outgoing[: len(source)])[:] = source
        self.copy(out, pinned)
        self._sent = self.record()

    def logprobs(self, logits: Array, tokens: Array, ids: Array, values: Array) -> None:
        rows, width = logits.shape
        arguments = logits, width, tokens, ids, values, ids.shape[1]
        self._launch(self._choices.logprobs, (rows,), 1024, *arguments)
