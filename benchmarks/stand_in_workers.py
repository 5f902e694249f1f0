"""Many stand-in workers in one process, for `fleet.py`.

A stand-in has a real worker's socket and its end of the protocol, so it connects, repeats itself
and reconnects as one does. It has no device and starts no process: its jobs are calls of
`time.sleep`, and it reports each as done when that time has passed.
"""

import functools
import gc
import heapq
import math
import platform
import random
import select
import time
from collections import Counter
from dataclasses import dataclass
from multiprocessing.connection import Connection

import zmq

from moorage_protocol import codec
from moorage_protocol.capabilities.gpu_catalog import simulated_device
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.host.daemon_config import allow_many_files
from moorage_protocol.ids import new_id
from moorage_protocol.limits import GIB, PROTOCOL
from moorage_protocol.model.events import Offer
from moorage_protocol.model.usage import Activity, Usage
from moorage_protocol.model.work import RETURNED, Ending
from moorage_protocol.payloads.payload_store import PayloadFiles, split
from moorage_protocol.record import digest_of
from moorage_protocol.transport.endpoint import Endpoint
from moorage_protocol.transport.peer_sockets import TcpSocket
from moorage_protocol.transport.sockets import Socket
from moorage_protocol.wire import frames
from moorage_protocol.wire import messages as m
from moorage_workers.worker import coordinator_link
from moorage_workers.worker.coordinator_link import CoordinatorLink
from moorage_workers.worker.device.software import installed_packages
from moorage_workers.worker.machine import Series

LABEL = "stand-in"
FILES_EACH = 5
"""Its connection, its epoll, and one for each of its three ZeroMQ sockets."""
_USAGE_SECONDS = 2.0
"""A real worker looks each second whether 1.9 s have passed since its last usage report."""
_GPUS_PER_HOST = 8


@dataclass
class Counts:
    """What one process answers when it is asked."""

    joined: Counter[int]
    """By epoch, how many stand-ins the coordinator has welcomed."""
    busy: int
    late_seconds: float
    """The longest that a stand-in has waited for this process, since the last answer."""


class StandIn:
    def __init__(
        self, context: zmq.Context[Socket], endpoint: Endpoint, report: Report, number: int
    ) -> None:
        incarnation, host = new_id(), f"{LABEL}-{number // _GPUS_PER_HOST}"
        name, memory = f"{host}-gpu{number % _GPUS_PER_HOST}", report.device.memory
        offer = Offer(name, incarnation, host, 1, "", memory, gpu=f"{LABEL}-gpu-{number}")
        self._link = CoordinatorLink(offer, report)
        self.socket = TcpSocket(context, endpoint, frames.WORKER + incarnation.encode())
        self.epoch = 0
        """That of the last coordinator that welcomed it."""
        self.ticket = 0
        """That of the attempt that it runs, if any."""
        self._began = self._ends = math.inf
        self._usage_at = time.monotonic() + random.uniform(0, _USAGE_SECONDS)

    def attend(self) -> float:
        """Do what is due. Returns when to call this again, unless a frame arrives before."""
        link, connection = self._link, self._link.connection
        while True:
            now = time.monotonic()
            while (frame := self.socket.receive()) is not None:
                was_open = connection.is_open
                for order in link.receive(frame):
                    for each in order.dispatches if isinstance(order, Series) else [order]:
                        self._take(each, now)
                if connection.is_open and not was_open:
                    self.epoch = frames.unpack(frame)[0].epoch
            if now >= self._ends:
                ref, data = PayloadFiles.inline(codec.dumps(None))
                micros = int((now - self._began) * 1e6)
                self._end(Ending("succeeded", micros, ref, usage=self._usage(now)), data)
            if now >= self._usage_at:
                self._usage_at = now + _USAGE_SECONDS
                if self.ticket and connection.is_answered(now):
                    activity = Activity(self.ticket, self._usage(now), 1.0, 8 * GIB, 60 * GIB, 0.9)
                    connection.send(m.Activities((activity,)))
            outgoing = link.flush(now)
            for frame in outgoing:
                self.socket.send(frame)
            if not (outgoing and self.socket.has_input()):  # A send can swallow the wake-up.
                return min(connection.due, self._ends, self._usage_at)

    def _take(self, order: m.Message, now: float) -> None:
        if isinstance(order, m.Dispatch) and self.ticket:
            self._link.ended(order.ticket, RETURNED)
        elif isinstance(order, m.Dispatch):
            assert order.data
            (seconds,), _ = codec.loads(split(order.data)[3:])
            self.ticket, self._began, self._ends = order.ticket, now, now + seconds
        elif isinstance(order, m.Stop) and order.ticket == self.ticket:
            self._end(Ending("stopped"))

    def _usage(self, now: float) -> Usage:
        seconds = round(now - self._began, 3)
        return Usage(seconds, 8 * GIB, 60 * GIB, 0.9, 500 * seconds)

    def _end(self, ending: Ending, data: bytes | None = None) -> None:
        self._link.ended(self.ticket, ending, data)
        self.ticket, self._ends = 0, math.inf


def serve(endpoint: Endpoint, numbers: range, pipe: Connection) -> None:
    """Say that it is ready, start at the first word on `pipe`, and answer each further one."""
    allow_many_files()
    context: zmq.Context[Socket] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 4 * len(numbers) + 16)  # Closed ones linger after a redial.
    # The packages are most of a hello's size, and the coordinator hashes them.
    device, python, packages = (
        simulated_device("h100"),
        platform.python_version(),
        installed_packages(),
    )
    labels = (("role", LABEL),)
    report = Report(
        device, python, packages, labels, 128, 1024 * GIB, protocol=PROTOCOL, isolation="namespaces"
    )
    # Each real worker hashes its report for every hello on a CPU of its own. Here that would slow
    # the hellos down, and so spare the coordinator.
    vars(coordinator_link)["digest_of"] = functools.cache(digest_of)
    pipe.send(None)
    pipe.recv()
    gc.disable()  # A collection would pause thousands of workers at once, as none does in a fleet.
    workers = [StandIn(context, endpoint, report, number) for number in numbers]
    poll, index_of = select.epoll(), {w.socket.descriptor: i for i, w in enumerate(workers)}
    for descriptor in (pipe.fileno(), *index_of):
        poll.register(descriptor, select.EPOLLIN)
    due = [time.monotonic()] * len(workers)
    timers, late = [(at, index) for index, at in enumerate(due)], 0.0

    def attend(index: int) -> None:
        if (at := workers[index].attend()) != due[index]:
            due[index] = at
            heapq.heappush(timers, (at, index))

    while True:
        for descriptor, _ in poll.poll(max(timers[0][0] - time.monotonic(), 0)):
            if descriptor in index_of:
                attend(index_of[descriptor])
                continue
            pipe.recv()
            busy = sum(bool(worker.ticket) for worker in workers)
            pipe.send(Counts(Counter(worker.epoch for worker in workers), busy, late))
            late = 0.0
        now = time.monotonic()
        while timers[0][0] <= now:
            at, index = heapq.heappop(timers)
            if at == due[index]:
                late = max(late, time.monotonic() - at)
                attend(index)
