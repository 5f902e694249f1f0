"""Each operation of the CUDA backend against its NumPy twin, from the same rounded inputs."""

import contextlib
import dataclasses
import subprocess
import sys
import weakref

import numpy as np
import pytest

from moorage_protocol.model.inference import BLOCK
from moorage_protocol.nvrtc import binding
from moorage_protocol.nvrtc.errors import NoCompiler
from moorage_workers.inference.models.quantization import FORMATS, Packed
from moorage_workers.inference.native.backends.cuda import kernel_loader
from moorage_workers.inference.native.backends.interface import (
    Adjusted,
    Experts,
    ForwardBatch,
    Gating,
    SequenceChunk,
)
from moorage_workers.inference.native.backends.numpy.backend import NumpyBackend
from moorage_workers.inference.native.backends.numpy.linear import pack
from moorage_workers.inference.native.engine import make_backend

pytestmark = pytest.mark.gpu

ROUNDING = {"f32": 2**-20, "f16": 2**-11, "bf16": 2**-8}
"""One rounding, relative. That of f32 leaves room for another order of summation, not for TF32."""


class Element(np.ndarray):
    """Float32 for the twin, and of the backend's own type on the GPU."""


class Twins:
    def __init__(self, dtype):
        self.gpu = make_backend(True, dtype)
        self.random = np.random.default_rng(0)

    def rounded(self, values):
        return np.asarray(values).astype(self.gpu.element).astype(np.float32).view(Element)

    def normal(self, *shape, scale=1.0):
        return self.rounded(self.random.standard_normal(shape, np.float32) * np.float32(scale))

    def blank(self, *shape):
        return self.rounded(np.full(shape, np.nan, np.float32))

    def weight(self, format, *shape):
        dense = self.normal(*shape, scale=shape[-1] ** -0.5)
        if not format:
            return dense
        packed = self.unfilled(format, *shape)
        pack(dense.reshape(-1, shape[-1]), packed.rows())
        return Packed(
            packed.format, packed.codes, *map(self.rounded, (packed.scales, packed.biases))
        )

    def unfilled(self, name, *shape):
        format, (*rows, inputs) = FORMATS[name], shape
        codes = np.zeros((*rows, inputs * format.bits // 8), np.uint8)
        return Packed(format, codes, *(self.blank(*rows, inputs // format.group) for _ in "sb"))

    def upload(self, array):
        host = np.array(array, self.gpu.element if isinstance(array, Element) else None)
        device = self.gpu.view(self.gpu.empty(host.nbytes), host.dtype, host.shape)
        self.gpu.copy(device, host)
        return device

    def download(self, device):
        host = np.empty(device.shape, device.dtype)
        self.gpu.copy(host, device)
        return host.astype(np.float64)

    def run(self, operation, *arguments, layer=None):
        """Each array argument afterwards, as (the twin's, the GPU's). `layer` is taken of pools."""
        pairs = []

        def both(value):
            if isinstance(value, np.ndarray):
                pairs.append(pair := (np.array(value), self.upload(value)))
                return [array[:, layer] for array in pair] if value.ndim == 6 else pair
            if type(value) is tuple and value:
                return list(zip(*map(both, value), strict=True))
            if isinstance(value, ForwardBatch | Experts | Packed):
                return [type(value)(*side) for side in both(tuple(vars(value).values()))]
            return value, value

        for backend, side in zip((NumpyBackend(), self.gpu), both(arguments), strict=True):
            with np.errstate(all="ignore"):
                getattr(backend, operation)(*side)
        return [(twin, self.download(device)) for twin, device in pairs]

    def check(self, operation, *arguments, roundings=1, **options):
        for wanted, found in self.run(operation, *arguments, **options):
            self.close(wanted, found, roundings)

    def close(self, wanted, found, roundings):
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(found, wanted)
            return
        # A sum's error goes with the size of its terms, which its neighbours show.
        typical = np.sqrt(np.mean(np.nan_to_num(wanted, posinf=0, neginf=0) ** 2))
        allowed = 2 * roundings * ROUNDING[self.gpu.dtype]
        np.testing.assert_allclose(found, wanted, rtol=allowed, atol=allowed * typical)

    def paged(self, sequences, kv_heads, head_dim, window=0):
        """A step of (rows, length) sequences in a pool of two layers, NaN where none may look."""
        width = max(length for _, length in sequences) // BLOCK + 2
        pool = self.blank(len(sequences) * width, 2, 2, kv_heads, BLOCK, head_dim)
        tables = self.random.permutation(len(pool)).astype(np.int32).reshape(-1, width)
        positions, slots, chunks, starts = [], [], [], [0]
        for s, (rows, length) in enumerate(sequences):
            seen = np.arange(max(length - rows - window + 1, 0) if window else 0, length)
            blocks = tables[s, seen // BLOCK]
            pool[blocks, 1, :, :, seen % BLOCK] = self.normal(len(seen), 2, kv_heads, head_dim)
            tables[s, (length - 1) // BLOCK + 1 :] = 2**30
            positions += range(length - rows, length)
            slots += list((blocks * BLOCK + seen % BLOCK)[-rows:])
            if rows > 1 or chunks:
                chunks.append(SequenceChunk(s, starts[-1], rows, length))
            starts.append(starts[-1] + rows)
        lengths = [length for _, length in sequences]
        arrays = map(np.int32, (positions, positions, slots, starts, lengths))
        decoding = len(sequences) - len(chunks)
        return pool, ForwardBatch(*arrays, tables, decoding, tuple(chunks), max(lengths))


@contextlib.contextmanager
def freshly_compiled():
    def forget():
        kernel_loader.kernels.cache_clear()
        kernel_loader.hopper_prefill.cache_clear()
        kernel_loader._compiling.cache_clear()

    forget()
    try:
        yield
    finally:
        forget()


def exact_allocations():
    """In CuPy's pool, compute-sanitizer would not see where an array ends."""
    from cupy import cuda

    return cuda.using_allocator(lambda size: cuda.MemoryPointer(cuda.Memory(size), 0))


@pytest.fixture(autouse=True)
def _without_the_pool():
    with exact_allocations():
        yield


@pytest.fixture(params=ROUNDING)
def twins(request):
    return Twins(request.param)


@pytest.mark.parametrize("width", [1, 63, 576, 4100, 8200])
def test_embed_and_norm(twins, width):
    twins.check("embed", twins.normal(9, width), np.int32([8, 0, 8]), 12.0, twins.blank(3, width))
    for rows, delta in (3, None), (3, twins.normal(3, width)), (260, twins.normal(260, width)):
        x, weight = twins.normal(rows, width), twins.normal(width)
        twins.check("norm", x, delta, 0.22, weight, 1e-2, twins.blank(rows, width), roundings=2)


@pytest.mark.parametrize(
    "gating", [Gating(), Gating("gelu_approximate"), Gating("silu", 2, 1, 2, 3)]
)
@pytest.mark.parametrize("width", [8, 1031, 2056])
def test_gate(twins, gating, width):
    gate_up = twins.normal(3, 2 * width, scale=3)
    gate_up[0, :3] = [-200, 200, np.nan]
    twins.check("gate", gate_up, gating, twins.blank(3, width))


@pytest.mark.parametrize("format", ["", *FORMATS])
def test_linear(twins, format):
    for rows, inputs, outputs in (1, 4480, 50), (7, 128, 1), (33, 384, 131), (70, 256, 37):
        inputs += FORMATS[format].group if format else 3
        x, weight = twins.normal(rows, inputs), twins.weight(format, outputs, inputs)
        roundings = 2 if format or twins.gpu.dtype == "f32" else 1
        out, bias = twins.blank(rows, outputs), twins.normal(outputs)
        twins.check("linear", x, weight, bias, out, roundings=roundings)
        twins.check("linear", x, weight, None, np.array(out), 0.125, roundings=roundings)
        twins.check("linear", x, weight, bias, np.array(out), 3.0, roundings=roundings)


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_gives_the_same_codes(twins, format):
    weight, out = twins.normal(5, 1152), twins.unfilled(format, 5, 1152)
    weight[0, :128] = 0.5
    _, (twin, codes), (_, scales), (lowest, biases) = twins.run("quantize", weight, out)
    groups, top = np.array(weight).reshape(*scales.shape, -1), 2**out.format.bits - 1
    np.testing.assert_array_equal(biases, lowest)
    np.testing.assert_array_equal(scales, twins.rounded((groups.max(-1) - lowest) / top))
    # The twin never rounds a scale, so it is the reference only in f32.
    steps = (groups - lowest[..., None]) / np.float32(np.where(scales, scales, np.inf))[..., None]
    wanted = np.rint(steps).clip(0, top).reshape(5, -1)
    if out.format.bits == 4:
        wanted = wanted[:, ::2] + 16 * wanted[:, 1::2]
    np.testing.assert_array_equal(codes, twin if twins.gpu.dtype == "f32" else wanted)


@pytest.mark.parametrize("format", ["affine4g32", "affine8g128"])
def test_packing_hides_no_nan(twins, format):
    weight, out = twins.normal(2, 256), twins.unfilled(format, 2, 256)
    weight[1, 200] = np.nan
    for wanted, found in twins.run("quantize", weight, out)[2:]:
        assert np.isnan(found).sum() == 1
        np.testing.assert_array_equal(np.isnan(found), np.isnan(wanted))


@pytest.mark.parametrize(
    ("head_dim", "normed"), [(2, False), (70, True), (128, False), (48, True), (256, True)]
)
def test_rotate_and_store(twins, head_dim, normed):
    pool, batch = twins.paged([(1, 40), (20, 33)], 3, head_dim)
    batch.positions[0] = 131071
    norms = (twins.normal(head_dim), twins.normal(head_dim)) if normed else None
    frequencies = np.float32(5e5 ** -np.linspace(0, 1, head_dim // 2))
    qkv, q = twins.normal(21, 15 * head_dim), twins.blank(21, 9, head_dim)
    found = twins.run("rotate_and_store", qkv, norms, 1e-2, frequencies, batch, pool, q, layer=1)
    for pair in found[1:]:
        twins.close(*pair, 1)


MIXED = [(1, 1), (1, 16), (1, 290), (37, 37), (1, 17), (21, 300)]


@pytest.mark.parametrize("window", [0, 1, 50])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "sequences"),
    [
        (8, 2, 128, MIXED),
        (9, 3, 64, MIXED),
        (2, 2, 6, MIXED),
        (7, 1, 72, MIXED),
        (2, 1, 256, MIXED),
        (71, 1, 64, [(1, 200), (1, 3)]),
        (4, 1, 128, [(1, 17000), (1, 5)]),
        (2, 1, 64, [(200, 200)]),
    ],
)
def test_attend(twins, heads, kv_heads, head_dim, sequences, window):
    pool, batch = twins.paged(sequences, kv_heads, head_dim, window)
    q = twins.normal(len(batch.tokens), heads, head_dim)
    arguments = q, pool, batch, window, 2 * head_dim**-0.5, None, twins.blank(*q.shape)
    twins.check("attend", *arguments, layer=1, roundings=4)


@pytest.mark.parametrize("window", [0, 1, 50, 300])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(8, 2, 128), (9, 3, 64), (7, 7, 64)])
def test_attend_to_long_prompts(twins, heads, kv_heads, head_dim, window, monkeypatch):
    """Hopper has a kernel for these. The longest goes round its tiles more than once."""
    sequences = [(1, 9), (333, 1100), (2, 700), (129, 129), (128, 256), (1, 1), (17, 33)]
    pool, batch = twins.paged(sequences, kv_heads, head_dim, window)
    q = twins.normal(len(batch.tokens), heads, head_dim)
    launched, launch = [], twins.gpu._queue.launch

    def watched(kernel, *arguments, **options):
        launched.append(kernel)
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(twins.gpu._queue, "launch", watched)
    arguments = q, pool, batch, window, 2 * head_dim**-0.5, None, twins.blank(*q.shape)
    # In f32 the twin rounds as much as the kernel does.
    twins.check("attend", *arguments, layer=1, roundings=8 if twins.gpu.dtype == "f32" else 4)
    fast = kernel_loader.hopper_prefill(0, twins.gpu.dtype, head_dim)
    assert (fast in launched) == (kernel_loader.capability() == 90 and twins.gpu.dtype != "f32")


def test_without_its_compiler_hopper_takes_the_general_kernel(monkeypatch, capsys):
    def missing(*_):
        raise NoCompiler

    if kernel_loader.capability() != 90:
        pytest.skip("this card is no Hopper")
    monkeypatch.setattr(binding, "run", missing)
    with freshly_compiled():
        test_attend(Twins("bf16"), 2, 1, 64, [(200, 200)], 0)
    assert "slower attention kernel" in capsys.readouterr().err


@pytest.mark.parametrize("window", [0, 30, 330])
@pytest.mark.parametrize("rows", [1, 45])
def test_staged_blocks_count_as_if_they_had_stayed(twins, rows, window):
    pool, batch = twins.paged([(rows, 380 + rows)], 2, 64)
    q, out = twins.normal(rows, 6, 64), twins.blank(rows, 6, 64)
    wanted = twins.run("attend", q, pool, batch, window, 0.2, None, out, layer=1)[-1][0]
    carry = np.zeros((rows, 6, 66), np.float32)
    for first, end in (1, 3), (3, 22), (22, 23):
        staged = pool[batch.tables[0, first:end], 1]
        arguments = q, 380, staged, first * BLOCK, window, 0.2, carry
        carry = np.float32(twins.run("attend_staged", *arguments)[-1][1])
        pool[batch.tables[0, first:end]], batch.tables[0, first:end] = np.nan, -1
    for found in twins.run("attend", q, pool, batch, window, 0.2, carry, out, layer=1)[-1]:
        twins.close(wanted, found, 4)


@pytest.mark.parametrize("rows", [1, 30, 170])
@pytest.mark.parametrize(
    ("format", "inputs", "intermediate"),
    [("", 64, 264), ("", 35, 19), ("affine4g32", 96, 160), ("affine8g64", 64, 192)],
)
def test_grouped(twins, rows, format, inputs, intermediate):
    x, out = twins.normal(rows, inputs), twins.blank(rows, 41)
    chosen = twins.random.choice(np.int32([0, 2, 2, 2, 3]), (rows, 2))
    weights = twins.random.random((rows, 2), np.float32)
    down = twins.weight(format, 5, 41, intermediate)
    gated = Experts(twins.weight(format, 5, 2 * intermediate, inputs), down, Gating())
    twins.check("grouped", x, gated, chosen, weights, out, roundings=5)
    biases = twins.normal(5, intermediate), twins.normal(5, 41)
    squared = Experts(twins.weight(format, 5, intermediate, inputs), down, None, *biases)
    for apart in None, out:
        twins.check("grouped", x, squared, chosen, weights, out, apart, roundings=5)


@pytest.mark.parametrize(
    ("arch", "dtype"), [(600, "f16"), (750, "f16"), (750, "bf16"), (800, "bf16")]
)
def test_the_paths_of_older_cards(monkeypatch, arch, dtype):
    if kernel_loader.capability() * 10 <= arch:
        pytest.skip("this card is no newer")
    monkeypatch.setattr(kernel_loader, "OPTIONS", (*kernel_loader.OPTIONS, f"-DARCH={arch}"))
    monkeypatch.setattr(kernel_loader, "capability", lambda: arch // 10)
    with freshly_compiled():
        twins = Twins(dtype)
        test_attend(twins, 9, 3, 64, MIXED, 50)
        test_attend(twins, 2, 1, 64, [(200, 200)], 0)
        test_embed_and_norm(twins, 576)
        test_linear(twins, "")
        test_grouped(twins, 1, "affine4g32", 96, 160)


@pytest.mark.parametrize(("experts", "k"), [(1, 1), (8, 2), (130, 40)])
def test_route(experts, k):
    twins = Twins("f32")
    logits = twins.normal(9, experts).round(1)
    logits[0], logits[1, 0] = np.nan, np.nan
    twins.check("route", logits, np.full((9, k), -1, np.int32), twins.blank(9, k))


@pytest.mark.parametrize("vocabulary", [1, 50, 1025, 128256])
def test_sample(vocabulary):
    twins = Twins("f32")
    choices = [(t, p, u) for t in (0.01, 0.7, 2) for p in (0, 0.3, 0.9, 1) for u in (0, 0.41, 0.93)]
    settings = np.float32([(0, 1, 0.5)] * 5 + choices)
    logits = twins.normal(len(settings), vocabulary, scale=4)
    logits[::2] = logits[::2].round()
    logits[1:4, -1] = np.nan, np.inf, -np.inf
    logits[5:, 0] = logits[5:].max(1) - 0.125  # For u = 0, a weight that does not underflow.
    forced = np.full(len(settings), -1, np.int32)
    forced[[1, 4]] = vocabulary - 1
    twins.check("sample", logits, settings, forced, np.full_like(forced, -2))


@pytest.mark.parametrize("vocabulary", [1, 50, 1025, 128256])
def test_sample_adjusted(vocabulary):
    twins = Twins("f32")
    random, rows = twins.random, []

    def some(share):
        bits = random.random(-(-vocabulary // 32) * 32) < share
        bits[random.integers(vocabulary)] = True
        return np.packbits(bits, bitorder="little").tobytes() if share else b""

    def amounts(count):
        tokens = random.integers(vocabulary, size=count).tolist()
        return {token: float(random.choice([-np.inf, -3, 0.5, 9])) for token in tokens}

    def either(*values):
        return values[random.integers(len(values))]

    for row in range(1, 64):
        drawing = either(0, 1e-30, 0.7, 2), either(0.3, 0.9, 1), either(0.2, 0.41, 0.93)
        limits = either(0, 1, 20, 3000, 2**40), either(0, 0.05)
        changes = amounts(either(0, 3)), either(0.5, 1.3), some(either(0, 0.5))
        last = amounts(either(0, 3, 3000)), some(either(0, 1e-9, 0.01, 0.9))
        rows.append(Adjusted(row, *drawing, *limits, *changes, *last))
    logits, before = twins.normal(64, vocabulary, scale=4), np.zeros(64, np.int32)
    logits[::2] = logits[::2].round()
    before[:2] = 7, -1
    twins.check("sample_adjusted", logits, rows, before)


def test_the_largest_uniform_stays_in_the_nucleus():
    twins = Twins("f32")
    logits = twins.normal(16, 5000)
    logits[:, 4000:] = -50
    settings = np.float32([(1, 0.99, 1 - 2**-24)] * 16)
    twins.check("sample", logits, settings, *np.full((2, 16), -1, np.int32))


@pytest.mark.parametrize(("vocabulary", "k"), [(5, 5), (1025, 0), (128256, 64)])
def test_logprobs(vocabulary, k):
    twins = Twins("f32")
    logits, ids = twins.normal(2, vocabulary, scale=4).round(1), np.zeros((2, 1 + k), np.int32)
    twins.check("logprobs", logits, np.int32([-1, vocabulary - 1]), ids, twins.blank(2, 1 + k))


def test_offsets_beyond_four_billion_elements():
    twins = Twins("f16")
    gpu, (pool, batch) = twins.gpu, twins.paged([(1, 9)], 1, 64)
    q, qkv = twins.blank(1, 2, 64), twins.normal(1, 256)

    def step(kv, block):
        place = {"tables": [[block]], "slots": [block * BLOCK], "lengths": [1], "starts": [0, 1]}
        place = {name: twins.upload(np.int32(value)) for name, value in place.items()}
        own = dataclasses.replace(batch, positions=place["starts"], **place)
        queries, out, frequencies = map(twins.upload, (q, q, np.ones(32, np.float32)))
        gpu.rotate_and_store(twins.upload(qkv), None, 0, frequencies, own, kv[:, 1], queries)
        gpu.attend(queries, kv[:, 1], own, 0, 1, None, out)
        return twins.download(out)[0, 1], twins.download(kv[block])[1, 1, 0, 0]

    try:
        large = gpu.pool((2**20 + 2, *pool.shape[1:]))
    except RuntimeError as error:
        if "cudaErrorMemoryAllocation" not in str(error):
            raise
        pytest.skip("needs 8 GiB")
    for values in step(large, len(large) - 1):
        np.testing.assert_array_equal(values, qkv[0, 192:])


def test_streams_follow_each_other_and_a_completion_holds_its_buffers():
    gpu = make_backend(True, "f32")
    there, back, device = gpu.pinned(1 << 26), gpu.pinned(1 << 26), gpu.empty(1 << 26)
    there[:], back[:] = 7, 1
    gpu.copy(device, there, side=True)
    arrived = gpu.record(there, side=True)
    watched = weakref.ref(there)
    del there
    assert watched() is not None
    gpu.follow(arrived)
    gpu.zero(device[-5:])
    gpu.copy(back, device)
    gpu.record().wait()
    assert (arrived.done(), watched()) == (True, None)
    assert (back[:-5] == 7).all()
    assert not back[-5:].any()
    with pytest.raises(ValueError, match="cannot copy"):
        gpu.copy(back[1:], device)


def test_a_fault_on_the_device_is_raised_by_every_query():
    code = """
import numpy as np, pytest
from moorage_workers.inference.native.engine import make_backend
gpu = make_backend(True, "f32")
x, out, indices = gpu.pool((4096, 4096)), gpu.pool((4096, 4096)), gpu.pool((2,)).view(np.int32)
gpu.copy(indices, np.int32([0, 1 << 30]))
gpu.embed(x, indices[:1], 1.0, out[:1])
for _ in range(50):  # Loaded kernels and a long queue put the fault after the record.
    gpu.linear(x, x, None, out)
gpu.embed(x, indices[1:], 1.0, out[:1])
completion = gpu.record()
with pytest.raises(RuntimeError, match="(?i)illegal"):
    while not completion.done():
        pass
for query in completion.done, completion.wait:
    with pytest.raises(RuntimeError, match="(?i)illegal"):
        query()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
