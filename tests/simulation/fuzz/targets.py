"""What is fuzzed. Each target takes any bytes and a folder, and raises only if it finds a bug."""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sqlite3
import time

import msgspec
import numpy as np

from moorage import Error, InvalidReceipt
from moorage.audit import verify
from moorage.audit.reports.prices import read_prices
from moorage.client.jobs.arrays import read_indices
from moorage.client.jobs.options import Options
from moorage.coordinator.network.folder_transfers import FolderTransfers
from moorage.coordinator.network.transfer_server import TransferServer
from moorage.core.state.records import Job, State
from moorage.receipts import Receipt, asking, values
from moorage.receipts.layout import ProvenJob, ReceiptFile, Shown
from moorage.receipts.leaves import Leaves
from moorage.simulation.inputs.fleets import read_fleet
from moorage.simulation.inputs.traces.formats import read_trace
from moorage.simulation.run import simulate
from moorage.simulation.settings import SimulationSettings
from moorage.store.errors import DamagedIndex, LogError
from moorage.store.event_log import Head
from moorage.store.ledger import Ledger
from moorage.store.signing import signed_heads
from moorage.store.tables.finished_records import FinishedJob
from moorage_protocol.capabilities.gpu_catalog import simulated_device
from moorage_protocol.capabilities.matching import match, match_amounts
from moorage_protocol.capabilities.need_spellings import OTHER_NAMES
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import ConnectionRefused, InvalidValue, PayloadError
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.format.times import parse_start, parse_time
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.model.keys import Key
from moorage_protocol.model.ranges import Entry
from moorage_protocol.model.work import Outcome, Ref, Work
from moorage_protocol.nvrtc import kernel_names
from moorage_protocol.nvrtc.device_code import DeviceCode
from moorage_protocol.nvrtc.errors import CompileError
from moorage_protocol.nvrtc.false_branches import without_false_branches
from moorage_protocol.nvrtc.host_variables import filled_in, set_by_host
from moorage_protocol.nvrtc.ptx import Module, SourceLine
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.payloads import file_bundle, payload_store
from moorage_protocol.wire import frames, safe_decode, transfer_messages
from moorage_protocol.wire import messages as m
from moorage_protocol.wire.connection import PeerConnection
from tests.simulation.fuzz.bench import Bench
from tests.simulation.fuzz.choices import TEXTS, Choices
from tests.simulation.fuzz.conversation import Conversation
from tests.support.fleets import report
from tests.support.traces import TRACES

encode = msgspec.msgpack.encode
_WORDS = (
    *Needs.__struct_fields__,
    *OTHER_NAMES,
    "gres",
    "h100",
    "gpu:",
    "package",
    "torch",
    "sm_",
    "bf16:dense",
)
_SIGNS = ("=", ",", ">=", "==", "~=", "<", "!", "|", ".", "x", "*", " ", ":", "e", "-")
_AMOUNTS = ("0", "1", "3", "8", "90", "9" * 30, "9" * 5000, "GiB", "G", "inf", "nan", "²", "٣")
_OF_TIMES = (
    "2026-1-5",
    "9999-12-31",
    "0001",
    "12",
    "00",
    ":30",
    "h",
    "M",
    "T",
    "P",
    "pm",
    "Z",
    "+",
)
_OF_TIMES += (" ago", "months", "now", "today", "may ", "W01", "y")
_H100 = report("h100", text=True, packages=(("torch", "2.4"),))


_PICKLE = pickle.dumps({"loss": [np.float32(1), np.arange(3)], "steps": (1, {2})}, 5)


def coordinator(data, dir):
    """Workers and clients say anything. The coordinator goes on, and its log verifies."""
    with Bench(dir) as bench:
        Conversation(bench, Choices(data)).hold()
        bench.snapshot()
        bench.save()
        found = verify(dir)
        assert found.ok, found.problem
        bench.db.execute("DELETE FROM snapshot")
        replayed = Ledger(bench.db, bench.files).cluster.state
        replayed.time = bench.state.time
        assert replayed == bench.state


def connection(data, dir):
    choices = Choices(data)
    incoming = choices.pick((m.ToClient, m.ToWorker))
    line = PeerConnection(
        msgspec.msgpack.Decoder(list[incoming]), lambda log: m.ClientHello(log, "")
    )
    with contextlib.suppress(ConnectionRefused):
        for now in range(20):
            line.send(m.Watch(()))
            assert len(line.flush(now)) <= 16
            header = frames.Header(*(choices.below(3) for _ in range(6)))
            frame = frames.pack(header, "") + encode([choices.value(incoming)])
            line.receive(choices.damage(frame) if choices.one_in(3) else frame)


def folder(files):
    return functools.partial(FolderTransfers, files, CoordinatorConfig())


def transfers(data, dir):
    """Each request gets one reply, and only what matches its name is stored."""
    choices, content = Choices(data), b"content"
    ref = {"digest": hashlib.sha256(content).hexdigest(), "size": len(content)}
    choices.likely = {"ref": lambda: ref, "data": lambda: content[: choices.below(8)]}
    with (
        Bench(dir) as bench,
        contextlib.closing(TransferServer(folder(bench.files), lambda: None)) as handler,
    ):
        for _ in range(10):
            key = Key("k", choices.pick(("admin", "client", "worker", "auditor")), "0" * 64, "t")
            frame = encode(choices.value(transfer_messages.Request))
            frame = choices.damage(frame) if choices.one_in(4) else frame
            handler.receive(bench.coordinator, key, b"route", frame)
            deadline = time.monotonic() + 60
            while not handler.replies:
                assert time.monotonic() < deadline, "a request was never answered"
                time.sleep(0)
            msgspec.msgpack.decode(handler.replies.pop()[1], type=transfer_messages.Reply)
        for path in bench.home.payloads.glob("?" * 64):
            assert hashlib.sha256(path.read_bytes()).hexdigest() == path.name
            path.unlink()


@functools.cache
def _sound_log(dir):
    with Bench(dir) as bench:
        Conversation(bench, Choices(hashlib.shake_128(b"log").digest(1500))).hold()
        bench.snapshot()
        return bench.db.serialize(), bench.files


def _forge(db, choices):
    """Change one batch, and make every hash agree with that."""
    rows = db.execute("SELECT first, body FROM batches ORDER BY first").fetchall()
    victim, previous = choices.pick(rows)[0], ""
    for first, body in rows:
        batch = msgspec.msgpack.decode(body) | {"previous": previous}
        if first == victim and choices.one_in(2):
            events = batch["events"]
            donor = choices.pick(msgspec.msgpack.decode(choices.pick(rows)[1])["events"])
            events[choices.below(len(events))] = choices.pick((donor, choices.value(Entry)))
            body = encode(batch)
        else:
            body = choices.damage(encode(batch)) if first == victim else encode(batch)
        previous = hashlib.sha256(body).hexdigest()
        db.execute("UPDATE batches SET hash = ?, body = ? WHERE first = ?", (previous, body, first))
    db.execute("UPDATE head SET hash = ?", (previous,))


def log(data, dir):
    """The audit gives a verdict on any log, and a coordinator opens it or says why not."""
    choices, (sound, files) = Choices(data), _sound_log(dir)
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.deserialize(sound)
        if choices.one_in(4):
            body = choices.damage(db.execute("SELECT body FROM snapshot").fetchone()[0])
            digest = choices.pick((hashlib.sha256(body).hexdigest(), ""))
            db.execute("UPDATE snapshot SET hash = ?, body = ?", (digest, body))
        else:
            _forge(db, choices)
        (dir / "log.sqlite").write_bytes(db.serialize())
        found = verify(dir)
        try:
            Ledger(db, files)
        except (LogError, DamagedIndex):
            assert not found.ok


def checkpoint(data, dir):
    choices, head = Choices(data), Head("log", 1, "0" * 64)
    sound = signed_heads.Checkpoint(
        head.log, 1, head.hash, "2026-01-01T00:00:00.000Z", "1" * 64, "2" * 128
    )
    sound = choices.pick((sound, msgspec.structs.replace(sound, jobs=3, root=bytes(32))))
    forms = sound.text().encode(), msgspec.json.encode(sound), sound.text().encode("utf-16")
    (path := dir / "given").write_bytes(choices.pick((*map(choices.damage, forms), data)))
    with contextlib.suppress(LogError):
        for found in signed_heads.parse(signed_heads.read_text(path), "it"):
            assert not found.is_genuine()
    with contextlib.suppress(Error):
        proof = choices.damage(b"old 3\n\n" + forms[0]).decode(errors="replace")
        asking.check_consistency(proof, "it", sound, sound)


def receipt(data, dir):
    choices, signed = (
        Choices(data),
        signed_heads.Checkpoint("log", 1, "0" * 64, "0" * 24, "1" * 64, "2" * 128, 1, bytes(32)),
    )
    job = Job(Work("a", "t", "u", "f", "code", Ref("0" * 64, 1), "n"), 1, 0, "queued")
    leaf = Leaves(State(needs={"n": Needs()})).of(FinishedJob(2, 0, job, Outcome("cancelled")))
    lines = (*signed.text().splitlines(),)
    sound = Receipt(ReceiptFile("moorage receipt 1", lines, (ProvenJob(leaf, Shown(), 0, ()),)))
    (path := dir / "given").write_bytes(choices.pick((choices.damage(sound.to_json()), data)))
    with contextlib.suppress(InvalidReceipt):
        Receipt.load(path).verify("1" * 64)
        raise AssertionError("nobody has signed it")
    with contextlib.suppress(PayloadError):
        value = values.load([choices.damage(_PICKLE)])
        values.show(value), values.difference(value, values.load([_PICKLE]))


def prices(data, dir):
    sound = (
        b'kwh = 0.3\n[gpu_hour]\nH100 = 2\n"*" = 1\n[million_tokens.a]\nprompt = 1\ncompletion = 2'
    )
    (path := dir / "given").write_bytes(Choices(data).damage(sound))
    with contextlib.suppress(InvalidValue):
        assert read_prices(str(path)).of_hour(simulated_device("h100")) >= 0


_CUDA = (
    *"{}()[]<>;:,=*\"'\\\n#",
    *("::", "/*", "*/", "//", 'R"(', "k", "M", "f()", "void k() {}", "__global__", "__device__"),
    *("struct", "enum", "template", "operator", "namespace", 'extern "C"', "using", "try"),
    *("\n#if CUDNN_A\n", "\n#if 0\n", "\n#else\n", "\n#endif\n", "\n#define M", "__align__"),
    *("\n#include <cudnn.h>\n", '\n#include "kernel.cu"\n'),
    *("\n#ifdef __CUDACC_RTC__\n", "\n#elif A\n", "cudaMemcpyToSymbol", "sizeof"),
)


def cuda_source(data, dir):
    """Whatever is left out of a source, the rest keeps its place."""
    choices = Choices(data)
    text = " ".join(choices.pick(_CUDA) for _ in range(choices.below(40)))
    source = Source(text, choices.pick(("k", "")))
    assert without_false_branches(text).count("\n") == text.count("\n")
    set_by_host(source, Module("", ()), "k")
    body = f"__device__ int M[2]; __global__ void k() {{ M[0]; }} __global__ void f() {{ {text} }}"
    assert {each.name for each in filled_in(Source(body, "k"), {"M"})} <= {"M"}
    kernel_names.templates(source)
    assert all(line <= text.count("\n") + 1 for _, line in kernel_names.unlisted(source, ()))
    code = DeviceCode(source, lambda header: False)
    while code.leave_out(SourceLine(source.file, line) for line in range(1, 9)):
        assert [*map(len, code.source().text.split("\n"))] == [*map(len, text.split("\n"))]
    code.stand_ins()
    with contextlib.suppress(CompileError):
        code.check_macros(())


def traces(data, dir):
    """What is accepted can be simulated, and every job is accounted for."""
    choices = Choices(data)
    text = choices.pick(TRACES)
    words = re.split(rb"([\w.:-]+)", text)
    words[choices.below(256) * len(words) // 256] = choices.pick((*_AMOUNTS, "", "|")).encode()
    (path := dir / "given").write_bytes(choices.pick((choices.damage(text), b"".join(words))))
    with contextlib.suppress(InvalidValue):
        workload = read_trace(path, limit=20)
        assert all(task.arrival >= 0 <= task.duration for task in workload.tasks)
        result, _ = simulate(workload, read_fleet("4xh100,t4"), SimulationSettings())
        assert sum(result.outcomes.values()) == len(workload)


def payload(data, dir):
    with contextlib.suppress(PayloadError):
        assert sum(map(len, payload_store.split(data))) <= len(data)
    listing = Choices(data).damage(encode([{"path": data[:9], "sha256": "", "changed_ns": 0}]))
    with contextlib.suppress(PayloadError):
        for file, _ in file_bundle.files_in([memoryview(listing), memoryview(b"")]):
            assert (b"/top/" + os.path.normpath(file.path)).count(b"/../") == 0
    assert not safe_decode.is_too_deep(data) or len(data) > 32


def needs(data, dir):
    """What is accepted is canonical, survives the wire, and can be matched and shown."""
    choices = Choices(data)
    try:
        if choices.one_in(3):
            given = Needs(**msgspec.convert(choices.value(Needs), Needs).given())
        elif choices.one_in(3):
            given = Needs.parse(data.decode(errors="replace"))
        else:
            pools = (_WORDS, _SIGNS, _AMOUNTS, _SIGNS + _AMOUNTS + TEXTS)
            words = [choices.pick(pools[min(at, 3)]) for at in range(1 + choices.below(6))]
            given = Needs.parse("".join(words))
    except (InvalidValue, msgspec.ValidationError):
        return
    assert msgspec.msgpack.decode(encode(given), type=Needs) == given, repr(given)
    assert given == Needs(**given.given()), repr(given)
    assert all(map(str, (given, *match(given, _H100), *match_amounts(given, _H100))))


def times(data, dir):
    """A value is read as a finite number, or refused in words."""
    choices = Choices(data)
    pieces = (*_AMOUNTS, *_SIGNS, *_OF_TIMES, *_OF_TIMES)
    text = "".join(choices.pick(pieces) for _ in range(choices.below(8)))
    for read in (parse_seconds, parse_time, parse_start):
        with contextlib.suppress(InvalidValue):
            assert 0 <= read(text, "it") < 1 << 53


def options(data, dir):
    """What people type for an array, a start time and `retry_on`."""
    choices = Choices(data)
    pool = (*_SIGNS, *_AMOUNTS, *TEXTS, "%", "18:30", "2027-01-31", "T", "now", "+", "in ", "h")
    text = "".join(choices.pick(pool) for _ in range(1 + choices.below(6)))
    with contextlib.suppress(InvalidValue):
        indices, throttle = read_indices(text)
        assert len({*indices}) == len(indices) > 0 <= throttle
    for option in ("start_at", "retry_on", "grace", "outputs"):
        with contextlib.suppress(InvalidValue):
            assert 0 <= Options().changed({option: text}).start_at < 1 << 63


_ALL = coordinator, connection, transfers, log, checkpoint, receipt, prices, payload, needs, options
TARGETS = {f.__name__: f for f in (*_ALL, times, cuda_source, traces)}
