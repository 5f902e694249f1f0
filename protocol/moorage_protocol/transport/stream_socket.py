"""A stream: one TCP connection for one payload, in records that AES-GCM seals.

CURVE takes ten times the CPU for each byte. So the coordinator, asked over CURVE, gives out a
ticket with a new secret, which is good for one connection to its transfer port:

    coordinator   GREETING
    peer          the ticket's id, then an empty record, which shows that it has the secret
    coordinator   an empty record, which shows the same
    then          the payload's records; and for an upload, a `Reply` record for each

A record is its length in four bytes, its ciphertext and its tag. Its nonce is its sender and its
number, so one that is changed, repeated, reordered or sent back does not open.
"""

import contextlib
import socket
import struct
import time
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from moorage_protocol.wire.transfer_messages import RECORD, TICKET_ID

GREETING = b"moorage stream 1"
_LENGTH, _NONCE, _TAG = struct.Struct(">I"), struct.Struct(">IQ"), 16
HELLO = TICKET_ID + _LENGTH.size + _TAG
"""How many bytes a peer says first."""
_PEER, _COORDINATOR = 0, 1
_TENTH_OF_A_SECOND = struct.pack("ll", 0, 100_000)


class Broken(Exception):
    """The connection has ended, is silent, or has carried something that was not sent."""


class StreamSocket:
    """Calls block. `check` is called for each record and during each wait, and may raise."""

    def __init__(
        self,
        connection: socket.socket,
        secret: bytes,
        patience_seconds: float,
        check: Callable[[], None],
        is_coordinator: bool = False,
    ) -> None:
        self._socket, self._cipher, self._check = connection, AESGCM(secret), check
        self._key, self.patience_seconds = algorithms.AES(secret), patience_seconds
        self._own, self._other = (_COORDINATOR, _PEER) if is_coordinator else (_PEER, _COORDINATOR)
        self._sent = self._received = 0
        self._buffer = memoryview(b"")
        # With the kernel's timeouts and not Python's, one call moves a whole record. After each
        # call, a thread waits for the interpreter's lock, which a busy coordinator holds.
        connection.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, _TENTH_OF_A_SECOND)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def introduce(self, ticket_id: bytes) -> None:
        """A peer says nothing to a port that does not greet it, which may be another program's."""
        if self._read(len(GREETING)) != GREETING:
            raise Broken("something else answers there")
        self._move(memoryview(ticket_id), self._socket.send)
        self.send(b"")
        self.receive()

    def accept(self, hello: bytes) -> None:
        """Raises unless the sender of `hello` has the secret. It does not block."""
        self._open(hello[-_TAG:])

    def send(self, data: bytes | memoryview) -> None:
        # `AESGCM.encrypt` would take new memory for each record, which costs as much as sealing.
        sealer = Cipher(self._key, modes.GCM(_NONCE.pack(self._own, self._sent))).encryptor()
        self._sent += 1
        record = self._room(_LENGTH.size + len(data) + _TAG)
        _LENGTH.pack_into(record, 0, len(data))
        sealer.update_into(data, record[_LENGTH.size :])
        sealer.finalize()
        record[-_TAG:] = sealer.tag
        self._move(record, self._socket.send)

    def receive(self) -> bytes:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if size > RECORD:
            raise Broken("a record was changed on its way")
        return self._open(self._read(size + _TAG))

    def drain(self) -> None:
        """Until the other end closes. Closing with input unread could destroy the last record."""
        with contextlib.suppress(Broken):
            while True:
                self.receive()

    def close(self) -> None:
        self._socket.close()

    def _open(self, sealed: bytes | memoryview) -> bytes:
        nonce = _NONCE.pack(self._other, self._received)
        self._received += 1
        try:
            return self._cipher.decrypt(nonce, sealed, None)
        except InvalidTag:
            raise Broken("a record was changed on its way") from None

    def _room(self, size: int) -> memoryview:
        """Good until the next call."""
        if len(self._buffer) < size:
            self._buffer = memoryview(bytearray(size))
        return self._buffer[:size]

    def _read(self, size: int) -> memoryview:
        view = self._room(size)
        self._move(view, lambda rest: self._socket.recv_into(rest, 0, socket.MSG_WAITALL))
        return view

    def _move(self, rest: memoryview, call: Callable[[memoryview], int]) -> None:
        moved_at = time.monotonic()
        while rest:
            self._check()
            try:
                count = call(rest)
            except BlockingIOError:
                if time.monotonic() - moved_at > self.patience_seconds:
                    raise Broken("it is silent") from None
                continue
            except OSError as error:
                raise Broken(error.strerror) from None
            if not count:
                raise Broken("it was closed")
            rest, moved_at = rest[count:], time.monotonic()
