"""The SHA-256 of bytes as they arrive. It takes longer than receiving them, so it runs beside."""

import functools
import hashlib
import threading
from collections import deque

from moorage_protocol.limits import MIB

_START_AT, _MOST_WAITING = 2 * MIB, 8 * MIB


@functools.cache
def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block that was ever freed, and returns the rest to the kernel.

    Faulting in the waiting pieces' memory anew would take a tenth of a transfer's time.
    """
    bytes(_MOST_WAITING)


class RunningDigest:
    """For one thread at a time. Its own thread ends when it has no work, so it needs no closing."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._pieces: deque[bytes] = deque()
        self._waiting, self._is_running = 0, False
        self._changed = threading.Condition()

    def update(self, piece: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting < _MOST_WAITING)
            self._pieces.append(piece)
            self._waiting += len(piece)
            if self._is_running or self._waiting < _START_AT:
                return
            self._is_running = True
        _keep_freed_memory()
        try:
            threading.Thread(target=self._catch_up, name="moorage-digest", daemon=True).start()
        except RuntimeError:  # No thread can be had while the interpreter shuts down.
            self._catch_up()

    def _catch_up(self) -> None:
        piece = b""
        while True:
            with self._changed:
                self._waiting -= len(piece)
                self._is_running = bool(self._pieces)
                self._changed.notify()
                if not self._pieces:
                    return
                piece = self._pieces.popleft()
            self._hash.update(piece)

    def hexdigest(self) -> str:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_running)
        self._catch_up()
        return self._hash.hexdigest()
