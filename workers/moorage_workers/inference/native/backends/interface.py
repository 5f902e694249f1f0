"""What the engine asks of a device. Each operation is about one fused kernel.

Unless it says otherwise, an array is on the device, C-contiguous and of the backend's `element`
type; indices are int32; sums are taken in float32 and rounded once. Operations are queued on the
main stream, write only into the arrays that they are given, and never wait for the device.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from moorage_protocol.model.inference import Dtype
from moorage_workers.inference.models.layout import Activation
from moorage_workers.inference.models.quantization import Packed

Array: TypeAlias = Any
Host: TypeAlias = NDArray[Any]
Weight: TypeAlias = Any
"""An `Array` [outputs, inputs], or a `Packed` one."""
Repeat: TypeAlias = Callable[[Hashable, Callable[[], object]], object]
"""Queues the operations that a function queues, perhaps without calling it again.

Functions that are given with equal keys must queue the same operations on the same arrays, and
neither copy nor record.
"""

ROWS = 2048
"""The most tokens in one step."""
SEQUENCES = 64
"""The most requests in one step."""
ALTERNATIVES = 64
"""The most tokens that are reported beside a sampled one."""
WORKSPACE = 64 << 20
"""What a backend may allocate for itself, beside what some operations allow it."""


class SequenceChunk(NamedTuple):
    """Rows `row` to `row + rows` are the last of a sequence's `length` tokens."""

    sequence: int
    row: int
    rows: int
    length: int


@dataclass(frozen=True, eq=False)
class ForwardBatch:
    """One step. Its arrays are views of fixed buffers, whose addresses never change."""

    tokens: Array
    """[rows]."""
    positions: Array
    """[rows]."""
    slots: Array
    """[rows]: where a row's key and value go, as `block * BLOCK + position % BLOCK`.

    A row that only pads the step has -1. It belongs to no sequence, and its results are garbage.
    """
    starts: Array
    """[sequences + 1]: sequence s has rows `starts[s]` to `starts[s + 1]`."""
    lengths: Array
    """[sequences]: how many tokens each has, this step's included."""
    tables: Array
    """[sequences, width]: the block that holds each BLOCK positions, or -1 if it has spilled.

    Entries past a sequence's length are garbage.
    """
    decoding: int
    """So many sequences come first and have one row each: sequence s is row s."""
    chunks: tuple[SequenceChunk, ...]
    """The other sequences. This and `longest` are on the host, to size launches.

    In a padded step, the one chunk has all the rows, and `longest` for its length.
    """
    longest: int
    """At least the greatest of `lengths`."""


class Adjusted(NamedTuple):
    """How one row's token is chosen, if its logits are changed first. All of it is on the host.

    A set of tokens is a bit for each, lowest first, in whole words of 32.
    """

    row: int
    temperature: float
    top_p: float
    uniform: float
    top_k: int
    min_p: float
    biases: dict[int, float]
    repetition_penalty: float
    seen: bytes
    """The set that the penalty applies to, or nothing."""
    penalties: dict[int, float]
    allowed: bytes
    """The set to choose from, or nothing for all."""


@dataclass(frozen=True)
class Gating:
    """`act(min(gate, gate_cap)) * (clip(up, -up_clip, up_clip) + up_offset)`."""

    activation: Activation = "silu"
    multiplier: float = 1.0
    """SiLU is `g * sigmoid(multiplier * g)`. GELU ignores it."""
    gate_cap: float = math.inf
    up_clip: float = math.inf
    up_offset: float = 0.0


@dataclass(frozen=True)
class Experts:
    """A bank of `down(gating(up(x)))`, or without `gating` of `down(relu(up(x)) ** 2)`."""

    up: Weight
    """[experts, 2 * intermediate, inputs], gate rows first; for ReLU² half as many rows."""
    down: Weight
    """[experts, outputs, intermediate]."""
    gating: Gating | None
    up_bias: Array | None = None
    """[experts, rows of up]."""
    down_bias: Array | None = None
    """[experts, outputs]."""


class Completion(Protocol):
    """One submission's own event. Any thread may use it. A device's failure is raised by both."""

    def done(self) -> bool:
        """Never blocks, and never goes back to False."""

    def wait(self) -> None: ...


class Backend(Protocol):
    dtype: Dtype
    element: np.dtype[Any]
    """`dtype` as NumPy spells it; bf16 is ml_dtypes.bfloat16."""
    step_flops: float
    """How much arithmetic a step may hold and still end within a second. It sizes prefill."""
    padded_rows: tuple[int, ...]
    """A short prompt that has a step to itself is padded to one of these, so that it repeats."""

    def empty(self, size: int) -> Array:
        """`size` uninitialized uint8, aligned to 256 bytes."""

    def pinned(self, size: int) -> Host:
        """The same in page-locked host memory."""

    def view(self, raw: Array, dtype: DTypeLike, shape: tuple[int, ...]) -> Array:
        """A slice of an `empty` array, of exactly the right size, as another type and shape."""

    def pool(self, shape: tuple[int, ...]) -> Array:
        """Uninitialized state: [blocks, layers, 2, kv_heads, BLOCK, head_dim], keys before values.

        The strides are the backend's choice; on a GPU it is C-contiguous. The engine only takes
        `pool[block]`, for `move`, and `pool[:, layer]`, which is the `kv` of the operations below.
        """

    def copy(self, out: Array | Host, source: Array | Host, side: bool = False) -> None:
        """Between host and device, either way; shapes and types are equal.

        `side` queues it on the second stream. With pageable memory it returns once that memory
        has been read or written.
        """

    def move(self, out: Array | Host, source: Array | Host) -> None:
        """A copy that waits for neither stream, and has ended when it returns. Any thread may."""

    def repeater(self) -> Repeat:
        """With keys of its own. The arrays that it has seen must outlive its use."""

    def zero(self, out: Array) -> None: ...

    def record(self, *held: object, side: bool = False) -> Completion:
        """The end of what a stream has queued so far. It keeps `held` alive until then."""

    def follow(self, completion: Completion, side: bool = False) -> None:
        """Make a stream's later work wait for `completion`. The host does not wait."""

    def quantize(self, weight: Array, out: Packed) -> None:
        """Pack a matrix. For each group, in float32:

        bias = min and scale = (max - min) / (2 ** bits - 1), both rounded to `element`; then
        code = clip(rint((w - bias) / scale), 0, 2 ** bits - 1), or 0 where the scale is 0.
        """

    def embed(self, table: Array, indices: Array, scale: float, out: Array) -> None:
        """`out[r] = table[indices[r]] * scale`."""

    def norm(
        self, x: Array, delta: Array | None, scale: float, weight: Array, eps: float, out: Array
    ) -> None:
        """`x += delta * scale`, then `out = x / sqrt(mean(x ** 2) + eps) * weight`, row by row."""

    def linear(
        self, x: Array, weight: Weight, bias: Array | None, out: Array, scale: float = 1.0
    ) -> None:
        """`out = x @ weight.T * scale + bias`. `out` is of `element`, or float32.

        It may unpack into workspace as large as a layer's largest dense matrix or bank.
        """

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
        """Split `qkv` [rows, (heads + 2 * kv_heads) * head_dim], which may be overwritten.

        Each query and key head is RMS-normed by its one of `norms` [head_dim], then rotated:
        (a, b) = dimensions (i, i + head_dim / 2) become (a cos - b sin, b cos + a sin), at the
        angle `float32(position) * inverse_frequencies[i]` (float32). Queries go to `q`
        [rows, heads, head_dim]; keys and values to `kv` at `batch.slots`.
        """

    def attend(
        self,
        q: Array,
        kv: Array,
        batch: ForwardBatch,
        window: int,
        scale: float,
        carry: Array | None,
        out: Array,
    ) -> None:
        """Causal attention with scores `scale * q . k`, into `out`, which is shaped like `q`.

        Head h reads kv head `h // (heads / kv_heads)`. Position p sees those in (p - window, p],
        or all up to p if `window` is 0, except in blocks that the table gives as -1. What no row
        may see can be NaN. The softmax goes on from `carry`, if `attend_staged` has begun it.
        Without a `carry`, no block is -1.
        """

    def attend_staged(
        self,
        q: Array,
        position: int,
        staged: Array,
        first: int,
        window: int,
        scale: float,
        carry: Array,
    ) -> None:
        """Fold whole blocks, `staged` [blocks, 2, kv_heads, BLOCK, head_dim], into a softmax.

        The rows of `q` are one sequence's, from `position` on. The blocks are consecutive, begin
        at position `first`, and end before `position`. A row may see none of them.

        `carry` is float32 [rows, heads, head_dim + 2]: the sum of `exp(score - m) * value`, then
        m, then the sum of `exp(score - m)`. Where that last is 0, nothing has been seen and m
        means nothing, so zeros start it.
        """

    def gate(self, gate_up: Array, gating: Gating, out: Array) -> None:
        """From [rows, 2 * intermediate], gate first, to [rows, intermediate]."""

    def route(self, logits: Array, chosen: Array, weights: Array) -> None:
        """From float32 [rows, experts], the best k, best first and the lower index on a tie.

        `chosen` and float32 `weights`, the softmax of their logits, are [rows, k]. Even for NaN,
        `chosen` is in range.
        """

    def grouped(
        self,
        x: Array,
        experts: Experts,
        chosen: Array,
        weights: Array,
        out: Array,
        apart: Array | None = None,
    ) -> None:
        """`out[r]` is the sum over j of `weights[r, j] * experts[chosen[r, j]](x[r])`.

        With `apart`, shaped like `out`, this is a tensor-parallel partial: the weighted down
        biases (or zeros) go there instead, to be added once after the ranks' sum. It may use
        `4 * rows * k * (3 * intermediate + inputs + outputs)` bytes of workspace.
        """

    def sample(self, logits: Array, settings: Array, forced: Array, out: Array) -> None:
        """A token for each row of float32 `logits`, which stay as they are.

        `settings` is float32 [rows, 3]: temperature, top-p, and a uniform u in [0, 1). A row with
        a non-finite logit gives -1. Else `forced[r]` wins, unless it is -1. Else temperature 0
        gives the first maximum. Else, with w = exp((logit - max) / temperature), keep all w >= t,
        for the largest t that keeps top-p of the total (all, if top-p is 1; never less than the
        maximum), and take the first index where the running sum of those exceeds u times their
        total, or the last kept one with w > 0 if rounding leaves none.
        """

    def sample_adjusted(self, logits: Array, rows: list[Adjusted], out: Array) -> None:
        """Choose again for these rows, unless `out` has -1. `logits` stay as they are.

        The biases are added. A seen token's logit is divided by the repetition penalty, or
        multiplied if it is negative. The penalties are added. Tokens that are not allowed are
        dropped, and if that leaves nothing above -inf, the three changes are undone. Then those
        below the k-th best are dropped, and the draw is as in `sample`, with t at least min-p.
        Without a finite maximum, the first one wins.

        It may wait for the device, and use workspace for a copy of SEQUENCES rows.
        """

    def logprobs(self, logits: Array, tokens: Array, ids: Array, values: Array) -> None:
        """The log-softmax of float32 `logits`, at `ids`, into float32 `values`: [rows, 1 + k].

        It fills `ids` too: `max(tokens[r], 0)`, then the best k, best first and the lower index on
        a tie. k is from 0 to ALTERNATIVES, and at most the vocabulary.
        """
