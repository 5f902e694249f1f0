"""A runner's loop."""

import contextlib
import faulthandler
import functools
import mmap
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

import msgspec

from moorage_protocol.payloads.file_io import map_privately
from moorage_protocol.record import Record
from moorage_protocol.transport.poller import Waiter
from moorage_workers.ipc import runner_messages
from moorage_workers.ipc.runner_messages import pack
from moorage_workers.runner.execute import Caller
from moorage_workers.runner.import_path import OutdatedModule
from moorage_workers.runner.stdio import Stdio


def _receive(channel: socket.socket, inputs: dict[int, mmap.mmap]) -> bytes:
    """Files that come along are mapped into `inputs`, by their inodes."""
    received, descriptors, _, _ = socket.recv_fds(channel, 1 << 18, runner_messages.MOST_FILES)
    for descriptor in descriptors:
        with contextlib.suppress(OSError), open(descriptor, "rb", buffering=0):
            found = os.fstat(descriptor)
            inputs[found.st_ino] = map_privately(descriptor, found.st_size)
    return received


def _messages(
    channel: socket.socket, inputs: dict[int, mmap.mmap]
) -> Iterator[runner_messages.Setup | runner_messages.Run]:
    kinds = runner_messages.Setup | runner_messages.Run | runner_messages.More
    decode, buffer = msgspec.msgpack.Decoder(kinds).decode, bytearray()
    while received := _receive(channel, inputs):
        buffer += received
        for message in map(decode, runner_messages.take_messages(buffer)):
            if not isinstance(message, runner_messages.More):
                yield (last := message)
                continue
            for ticket, job, ref, data in message.runs:
                yield msgspec.structs.replace(
                    last, ticket=ticket, job=job, input=ref, data=data, inode=0
                )
    os._exit(0)


def serve(channel_fd: int, tickets_fd: int) -> NoReturn:
    faulthandler.enable()
    del sys.argv[1:]  # A job that parses arguments must not find ours.
    channel, tickets = socket.socket(fileno=channel_fd), socket.socket(fileno=tickets_fd)
    channel.set_inheritable(False)
    tickets.set_inheritable(False)
    streams = Stdio()
    inputs: dict[int, mmap.mmap] = {}
    messages = _messages(channel, inputs)
    setup = next(messages)
    assert isinstance(setup, runner_messages.Setup)
    lock, pid = threading.Lock(), os.getpid()

    def tell(message: Record) -> None:
        if os.getpid() == pid:  # A job's threads import too, and so do its forks.
            with lock:
                channel.sendall(pack(message))

    def has_next() -> bool:
        return bool(waiter.poll.poll(0))

    caller = Caller(setup, tell, inputs)
    tell(runner_messages.Ready())
    waiter = Waiter()
    waiter.poll.register(tickets, select.EPOLLIN)
    next_ticket: Callable[[], bytes] = functools.partial(tickets.recv, runner_messages.TICKET.size)
    while token := next_ticket():
        (ticket,) = runner_messages.TICKET.unpack(token)
        while type(run := next(messages)) is not runner_messages.Run or run.ticket != ticket:
            inputs.pop(getattr(run, "inode", 0), None)  # The worker has taken it back.
        if run.action == "run":
            try:
                result = caller.call(run, has_next)
            except OutdatedModule:
                tell(runner_messages.Outdated())
                break
        elif run.action == "open":
            from moorage_workers.runner.sessions.session import SessionObject

            session = SessionObject(caller, run, tickets, tell)
            result, next_ticket = session.open(run), session.next_ticket
        elif run.action == "call":
            result = session.call(run)
        elif run.action == "name_background_work":
            result = session.background_work()
        else:
            result = session.park(only_whole=run.action == "park_if_whole")
        signal.setitimer(signal.ITIMER_REAL, 0)  # An alarm that it left would hit the next job.
        spent = not streams.end_job(setup.marker) or result.spent
        tell(msgspec.structs.replace(result, spent=True) if spent else result)
        if spent:
            break
        if waiter.spins:
            waiter.expect()
            waiter.spin()
    os._exit(0)  # A job's leftover threads and exit handlers must not hold the device.
