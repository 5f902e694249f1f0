"""The worker's end of `transport.worker_requests`. Its threads keep the disk out of the loop."""

import contextlib
import errno
import functools
import socket
import threading
from collections.abc import Sequence

import msgspec

from moorage_protocol.errors import Error
from moorage_protocol.transport.worker_requests import LONGEST, Reply, Request
from moorage_workers.worker.context import WorkerContext
from moorage_workers.worker.requests import files
from moorage_workers.worker.requests.credentials import Credentials

_MOST_AT_ONCE = 512
_PATIENCE_SECONDS = 30.0
_decode = msgspec.msgpack.Decoder(Request).decode


def _answer(connection: socket.socket, reply: Reply, descriptors: Sequence[int] = ()) -> None:
    with connection, contextlib.suppress(OSError):
        socket.send_fds(connection, [msgspec.msgpack.encode(reply)], descriptors)


class RequestServer:
    def __init__(self, worker: WorkerContext, credentials: Credentials) -> None:
        self._worker, self._credentials = worker, credentials
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.bind(f"\0{worker.processes.socket_name}")
        self._socket.listen(1024)
        self._room = threading.Semaphore(_MOST_AT_ONCE)
        self._waiting, self._lock = 0, threading.Lock()
        with self._lock:
            self._start_thread()

    def _start_thread(self) -> None:
        if self._room.acquire(blocking=False):
            self._waiting += 1
            threading.Thread(target=self._run, name="moorage-requests", daemon=True).start()

    def _run(self) -> None:
        """One thread always waits for the next, so that a slow request holds up no other."""
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:  # It has too many files open.
                threading.Event().wait(0.1)
                continue
            with self._lock:
                self._waiting -= 1
                if not self._waiting:
                    self._start_thread()
            try:
                connection.settimeout(_PATIENCE_SECONDS)
                self._serve(connection, _decode(connection.recv(LONGEST)))
            except OSError as error:
                _answer(connection, Reply(error.errno or errno.EIO, error.strerror or str(error)))
            except (Error, ValueError, RecursionError, msgspec.MsgspecError) as error:
                _answer(connection, Reply(errno.EINVAL, str(error)[:256]))
            with self._lock:
                self._waiting += 1

    def _serve(self, connection: socket.socket, request: Request) -> None:
        if not (process := self._worker.processes.by_token.get(request.token)):
            raise OSError(errno.ESRCH, "its job has ended")
        sandbox, store, ref = process.sandbox, self._worker.files, request.ref
        match request.action:
            case "open":
                with files.open_for(sandbox, store, ref) as file:
                    _answer(connection, Reply(), [file.fileno()])
            case "has":
                is_there = ref and ref.digest in sandbox.digests and store.has(ref)
                _answer(connection, Reply(ref=ref if is_there else None))
            case "create":
                draft, file = files.create_for(sandbox, store)
                with file:
                    _answer(connection, Reply(text=draft), [file.fileno()])
            case "buffer":
                name = files.buffer_for(sandbox)
                _answer(connection, Reply(text=name), [sandbox.buffers[name].fileno()])
            case "publish":
                draft = files.claim(sandbox, request.draft)
                _answer(connection, Reply(ref=files.publish(sandbox, store, draft, ref)))
            case "drop":
                store.drop_draft(files.claim(sandbox, request.draft))
                _answer(connection, Reply())
            case "key":
                self._credentials.requests.append((process, functools.partial(_answer, connection)))
                self._worker.children.poller.wake()
