"""A worker's end of the socket to one of its runners. It never blocks."""

import contextlib
import socket
from array import array
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeVar

import msgspec

from moorage_protocol.record import Record
from moorage_protocol.transport.trio_poller import TrioPoller
from moorage_workers.ipc import runner_messages

DONTWAIT = int(socket.MSG_DONTWAIT)
T = TypeVar("T")


class Channel:
    def __init__(self, poller: TrioPoller, on_input: Callable[[], None]) -> None:
        self._poller = poller
        self._socket, self.theirs = socket.socketpair()
        self._writer = self._socket.dup()
        self._received, self._unsent = bytearray(), bytearray()
        self._files: list[BinaryIO] = []
        self._awaits_room = False
        poller.watch(self._socket.fileno(), on_input)

    def put(self, message: Record) -> None:
        self._unsent += runner_messages.pack(message)

    def put_file(self, file: BinaryIO) -> None:
        """It arrives no later than the next message, or not at all. It is closed here."""
        if len(self._files) < runner_messages.MOST_FILES:
            self._files.append(file)
        else:
            file.close()

    def _send(self) -> int:
        if not self._files:
            return self._socket.send(self._unsent, DONTWAIT)
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [f.fileno() for f in self._files])
        try:
            return self._socket.sendmsg([self._unsent], [rights], DONTWAIT)
        except OSError:  # As when too many descriptors are on their way.
            return self._socket.send(self._unsent, DONTWAIT)
        finally:
            self._close_files()

    def _close_files(self) -> None:
        while self._files:
            self._files.pop().close()

    def flush(self) -> None:
        """Send what has been put, as far as the runner takes it now, and the rest when it does."""
        try:
            if self._unsent:
                del self._unsent[: self._send()]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        if self._awaits_room != bool(self._unsent):
            self._awaits_room = not self._awaits_room
            if self._awaits_room:
                self._poller.watch(self._writer.fileno(), self.flush, writable=True)
            else:
                self._poller.unwatch(self._writer.fileno())

    def take(self, decode: Callable[[bytearray], T]) -> Iterator[T | None]:
        """None stands for what is no message. A job can write to its runner's socket."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while data := self._socket.recv(1 << 18, DONTWAIT):
                self._received += data
            self._poller.unwatch(self._socket.fileno())
        for body in runner_messages.take_messages(self._received):
            try:
                message = decode(body)
            except (msgspec.DecodeError, ValueError, RecursionError):
                message = None
            yield message

    def close(self) -> None:
        self._close_files()
        for end in (self._socket, self._writer):
            self._poller.unwatch(end.fileno())
            end.close()
