"""Waiting, under trio, for a ZeroMQ socket and other descriptors at once."""

import os
import select
import signal
from collections.abc import Callable

import trio
import zmq

from moorage_protocol.sockets import Socket, has_input


class Link:
    """One task does all of a process's socket work, in turns: wait, take what is there, send.

    `zmq.FD` is edge-triggered, and a send can swallow the edge, so a socket is always asked for
    input before it is waited on. Whatever arrives during one turn is the next turn's batch.
    """

    def __init__(self) -> None:
        self._poll = select.epoll()
        self._sockets: list[Socket] = []
        self._handlers: dict[int, Callable[[], None]] = {}
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.watch(self._alarm, self._silence)

    def add_socket(self, socket: Socket) -> None:
        self._sockets.append(socket)
        self._poll.register(socket.getsockopt(zmq.FD), select.EPOLLIN)  # type: ignore[arg-type]

    def watch(self, descriptor: int, handler: Callable[[], None], writable: bool = False) -> None:
        """Call `handler` from `wait` whenever the descriptor is ready."""
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, select.EPOLLOUT if writable else select.EPOLLIN)

    def unwatch(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def wake(self) -> None:
        """End the current wait. Any task or thread may call this."""
        os.eventfd_write(self._alarm, 1)

    def _silence(self) -> None:
        os.eventfd_read(self._alarm)

    async def wait(self, seconds: float) -> None:
        if seconds <= 0 or any(map(has_input, self._sockets)):
            await trio.lowlevel.checkpoint()
        else:
            with trio.move_on_after(seconds):
                await trio.lowlevel.wait_readable(self._poll.fileno())
        for descriptor, _ in self._poll.poll(0):
            if handler := self._handlers.get(descriptor):
                handler()


async def until_told_to_stop(parent: int | None) -> None:
    """Return on SIGTERM, SIGINT or SIGHUP, or once the process `parent` is gone."""
    wanted = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Respect nohup.
        wanted.append(signal.SIGHUP)
    with trio.open_signal_receiver(*wanted) as signals:
        while parent is None or os.getppid() == parent:
            with trio.move_on_after(0.2 if parent else 3600):
                await anext(signals)
                break
    for number in wanted:  # A second signal must not cut the shutdown short.
        signal.signal(number, lambda *_: None)
