"""Transfers to and from the coordinator's folder. Its threads keep the disk out of a cycle."""

import contextlib
import errno
import functools
import math
import os
import queue
import shutil
import threading
import time
from collections.abc import Callable

import msgspec

from moorage.coordinator.network.transfer_port import TransferPort
from moorage.coordinator.payload_access import note_sender, sender_of
from moorage_protocol import limits
from moorage_protocol.format.units import show_bytes
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.model.keys import Key
from moorage_protocol.model.work import Ref
from moorage_protocol.payloads.file_io import write_back
from moorage_protocol.payloads.payload_store import PayloadFiles, sync_folder
from moorage_protocol.payloads.running_digest import RunningDigest
from moorage_protocol.transport.stream_socket import StreamSocket
from moorage_protocol.wire import transfer_messages
from moorage_protocol.wire.transfer_messages import PIECE, RECORD, Get, Put, Reply, Touch

_MOVERS = 4
_WAITING = 256
"""How many requests, and how many unfinished uploads, one mover holds."""
_ABANDONED_SECONDS = 120.0
_SYNC_EVERY = 64 * limits.MIB
"""So that neither the last piece's answer nor a commit waits for gigabytes to be flushed."""
_WRITE_BACK_EVERY = 4 * limits.MIB
_SPARE = 4 * limits.MIB
_MISSING, _BUSY = Reply("missing"), Reply("busy")
_Task = tuple[bytes, Key, Put | Get | Touch]


class _Draft:
    def __init__(self, files: PayloadFiles) -> None:
        self.path = files.folder / f"draft-{os.urandom(8).hex()}"
        self.file = os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400), "wb")
        self.digest, self.size, self.used = RunningDigest(), 0, time.monotonic()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        with contextlib.suppress(OSError):
            self.path.unlink()


class _Mover:
    def __init__(
        self, files: PayloadFiles, port: TransferPort | None, answer: Callable[[bytes, Reply], None]
    ) -> None:
        self._files, self._port, self._answer = files, port, answer
        self._lock = threading.Lock()
        """For the drafts, to which streams add from their own threads."""
        self._drafts: dict[tuple[str, str, Ref], _Draft] = {}
        self.tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="moorage-transfers", daemon=True).start()

    def _run(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if (task := self.tasks.get(timeout=_ABANDONED_SECONDS)) is None:
                    break
                self._answer(task[0], self._reply(*task[1:]))
            self._discard(time.monotonic() - _ABANDONED_SECONDS)
        self._discard(math.inf)

    def _discard(self, unused_since: float) -> None:
        with self._lock:
            for name in [name for name, draft in self._drafts.items() if draft.used < unused_since]:
                self._drafts.pop(name).discard()

    def _reply(self, key: Key, request: Put | Get | Touch) -> Reply:
        if self._port and isinstance(request, Get) and request.wants_ticket:
            serve = functools.partial(self._send_stream, request)
            if self._files.has(request.ref) and (ticket := self._port.ticket(key, serve)):
                return Reply("ok", request.offset, ticket=ticket)
        reply = self._attempt(key, request)
        if (
            self._port
            and isinstance(request, Put)
            and request.wants_ticket
            and reply.status == "ok"
        ):
            serve = functools.partial(self._take_stream, key, request, reply.offset)
            return Reply("ok", reply.offset, ticket=self._port.ticket(key, serve))
        return reply

    def _send_stream(self, get: Get, stream: StreamSocket) -> None:
        record = memoryview(bytearray(RECORD))
        with self._files.path(get.ref.digest).open("rb", buffering=0) as file:
            file.seek(get.offset)
            while count := file.readinto(record):
                stream.send(record[:count])

    def _take_stream(self, key: Key, put: Put, offset: int, stream: StreamSocket) -> None:
        while data := stream.receive():  # An empty piece could begin a draft, past the quota.
            reply = self._attempt(key, Put(put.ref, put.upload, offset, data))
            stream.send(msgspec.msgpack.encode(reply))
            offset += len(data)
            if reply.status != "ok":
                stream.drain()
                return

    def _attempt(self, key: Key, request: Put | Get | Touch) -> Reply:
        with self._lock:
            return self._carry_out(key, request)

    def _carry_out(self, key: Key, request: Put | Get | Touch) -> Reply:
        ref = request.ref
        try:
            if isinstance(request, Put):
                return self._put(key, request)
            if not self._files.has(ref):
                return _MISSING
            if isinstance(request, Touch):
                note_sender(self._files, key, request)
                return Reply("done") if self._files.touch(ref) else _MISSING
            with self._files.path(ref.digest).open("rb", buffering=0) as file:
                return Reply("ok", request.offset, os.pread(file.fileno(), PIECE, request.offset))
        except OSError as error:
            if isinstance(request, Put) and (draft := self._drafts.pop(_name(key, request), None)):
                draft.discard()
            problem = f"the coordinator cannot handle {show_bytes(ref.size)}: {error.strerror}"
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            return Reply("full" if is_full else "refused", problem=problem)

    def _put(self, key: Key, put: Put) -> Reply:
        files, ref, name = self._files, put.ref, _name(key, put)
        if (draft := self._drafts.get(name)) is None:
            if files.was_sent_by(ref.digest, sender_of(key)) and files.touch(ref):
                files.note_sender(ref.digest, sender_of(key))
                return Reply("done", ref.size)
            if put.offset or put.data:
                return Reply("ok")
            own = sum(public == key.public for public, _, _ in self._drafts)
            if own >= _WAITING - len(self._drafts):  # No key takes more than it leaves to others.
                return _BUSY
            # Finding out by writing would fill the log's disk too, and again at each retry.
            if (disk := shutil.disk_usage(files.folder)).total and disk.free < ref.size + _SPARE:
                raise OSError(errno.ENOSPC, f"its disk has only {show_bytes(disk.free)} free")
            draft = self._drafts[name] = _Draft(files)
        draft.used = time.monotonic()
        if put.offset == draft.size and put.data:
            draft.digest.update(put.data)
            draft.file.write(put.data)
            draft.size += len(put.data)
            if draft.size >= ref.size or draft.size % _SYNC_EVERY < len(put.data):
                draft.file.flush()
                os.fsync(draft.file.fileno())
            elif draft.size % _WRITE_BACK_EVERY < len(put.data):
                write_back()(draft.file.fileno())
        if draft.size < ref.size:
            return Reply("ok", draft.size)
        with contextlib.ExitStack() as stack:
            stack.callback(self._drafts.pop(name).discard)
            if (draft.digest.hexdigest(), draft.size) != (ref.digest, ref.size):
                return Reply(
                    "refused", problem="the payload that arrived does not match its digest"
                )
            draft.path.rename(files.path(ref.digest))
        note_sender(files, key, put)
        sync_folder(files.folder)
        return Reply("done", ref.size)


def _name(key: Key, put: Put) -> tuple[str, str, Ref]:
    return key.public, put.upload, put.ref


class FolderTransfers:
    def __init__(
        self,
        files: PayloadFiles,
        config: CoordinatorConfig,
        wake: Callable[[], None],
        answer: Callable[[bytes, Reply], None],
    ) -> None:
        self._answer, self._port = answer, None
        if config.listen and config.transfer_port is not None:
            self._port = TransferPort(config.listen, config.transfer_port, wake)
        self._movers = [_Mover(files, self._port, answer) for _ in range(_MOVERS)]

    def take(self, route: bytes, key: Key, request: transfer_messages.Request) -> None:
        if not isinstance(request, Put | Get | Touch):
            self._answer(route, _MISSING)
            return
        mover = self._movers[hash(request.upload if isinstance(request, Put) else route) % _MOVERS]
        if mover.tasks.qsize() < _WAITING:
            mover.tasks.put((route, key, request))
        else:
            self._answer(route, _BUSY)

    def review(self, is_valid: Callable[[Key], bool]) -> None:
        if self._port:
            self._port.review(is_valid)

    def close(self) -> None:
        if self._port:
            self._port.close()
        for mover in self._movers:
            mover.tasks.put(None)
