"""One worker process: the real link, machine and executor, with runners that are only timers."""

import math

from moorage_protocol.errors import ConnectionRefused
from moorage_protocol.model import events as e
from moorage_protocol.model.usage import Activity, Usage
from moorage_protocol.model.work import TRAITS
from moorage_protocol.wire import messages as m
from moorage_workers.worker.coordinator_link import CoordinatorLink
from moorage_workers.worker.drivers.interface import HOLDER
from moorage_workers.worker.executor import Executor
from moorage_workers.worker.machine import Series
from tests.simulation.faults.caches import StandInCache, has_caches
from tests.simulation.faults.clock import Alarm
from tests.simulation.faults.drivers import StandInDriver
from tests.simulation.faults.suspender import StandInSuspender


class _WatchedLink(CoordinatorLink):
    def __init__(self, worker, offer):
        super().__init__(offer, worker.machine.report)
        self._worker = worker

    def ended(self, ticket, ending, data=None, **found):
        self._worker.world.oracle.worker_ends(self._worker, ticket, ending)
        super().ended(ticket, ending, data, **found)


def _cannot_start(problem):
    raise AssertionError(f"a stand-in could not start: {problem}")


class Worker:
    def __init__(self, world, machine, incarnation):
        self.world, self.machine, self.host = world, machine, machine.host
        self.identity = b"w:" + incarnation.encode()
        offer = e.Offer(
            machine.name, incarnation, machine.host, 1, "", machine.memory, node=machine.node
        )
        self.link, self.driver = _WatchedLink(self, offer), StandInDriver(self)
        drivers = dict.fromkeys([*TRAITS, HOLDER], self.driver)
        self._executor = Executor(self.link, drivers, StandInSuspender(self), _cannot_start)
        self._cache = StandInCache(self.link) if has_caches(world) else None
        self.alive = True
        self.engines = {}
        self._alarm = Alarm(world.clock, self._wake)
        world.network.peers[self.identity] = self
        self._alarm.set()

    @property
    def now(self):
        return (self.world.clock.now + 0.5) / 1000

    @property
    def leaving(self):
        return self.link.machine.is_leaving

    @property
    def is_settled(self):
        connection = self.link.connection
        is_busy = self.link.held or self.driver.running or not self.link.machine.is_empty
        return connection.is_open and connection.is_settled and not is_busy

    def die(self):
        if self.alive:
            self.alive = False
            del self.world.network.peers[self.identity]
            self.world.coordinator.saw_a_socket_close = True

    def leave(self):
        self._executor.leave()
        self._alarm.set()

    def later(self, delay, action, *args):
        self.world.clock.after(delay, self._act, action, args)

    def _act(self, action, args):
        if self.alive:
            action(*args)
            self._alarm.set()

    def receive(self, frame):
        try:
            orders = self.link.receive(frame)
        except ConnectionRefused as refusal:
            self.world.oracle.worker_refused(self, str(refusal))
            self.die()
            return
        for order in orders:
            if isinstance(order, m.Prefetch):
                self._cache.prefetch(order)
                continue
            for each in order.dispatches if isinstance(order, Series) else [order]:
                if isinstance(each, m.Dispatch):
                    self.world.oracle.worker_is_told(self, each)
                    if self._cache:
                        self._cache.dispatch(each)
            self._executor.take(order, self.now)
        connection = self.link.connection
        if orders or self.leaving or not (connection.is_open and connection.is_settled):
            self._alarm.set()

    def crash_a_runner(self):
        if running := list(self.driver.running.values()):
            self.world.tally["faults", "runner crash"] += 1
            self.later(0, self.world.random.choice(running).crash)

    def report_unused(self):
        """As if all that runs here were shells that nobody types into."""
        tickets = (t for t, runner in self.driver.running.items() if not runner.attempt.is_paused)
        unused = (Activity(ticket, Usage(), unused_seconds=60) for ticket in tickets)
        self.link.connection.send(m.Activities(tuple(unused)))

    def _wake(self):
        if not self.alive:
            return
        executor, now = self._executor, self.now
        due = executor.advance(now)
        if executor.has_wound_down and executor.say_goodbye(now, is_uploading=False):
            self.die()
            return
        for frame in self.link.flush(now):
            self.world.network.to_coordinator(self, frame)
        self._alarm.set(max(self.link.connection.due * 1000 - 1, self.world.clock.now + 200))
        if due < math.inf:
            self._alarm.set(due * 1000)
