"""One seed's cluster: the real protocol logic of all three ends, on a virtual clock."""

import random
from collections import Counter

from moorage_protocol.host.state_dir import Home
from moorage_protocol.payloads.payload_store import SALT, PayloadFiles
from tests.simulation.faults import workload
from tests.simulation.faults.client import Client
from tests.simulation.faults.clock import GRAIN, Clock
from tests.simulation.faults.coordinator import Coordinator
from tests.simulation.faults.network import Network
from tests.simulation.faults.oracle import Oracle
from tests.simulation.faults.troubles import Troubles
from tests.simulation.faults.worker import Worker

LONGEST_RECOVERY = 300_000


class _SameSalt(PayloadFiles):
    """The log has the digests of output, and a seed must give the same log."""

    def new_salt(self):
        return bytes(SALT)

    def store(self, parts, salt=None):
        return super().store(parts, salt or self.new_salt())


class World:
    make_oracle, make_workload = Oracle, workload.Workload

    def __init__(self, dir, seed=0, machines=None, terms=None, trace=None, store=None):
        self.seed, self.random, self.trace = seed, random.Random(seed), trace
        self.home, self.store = Home(dir), store
        self.home.payloads.mkdir(parents=True)
        self.files = _SameSalt(self.home.payloads)
        self.machines = machines or workload.machines(self.random)
        self.terms = terms or self.choose_terms()
        self.clock, self.tally = Clock(), Counter()
        self.specs, self.workers, self.failing_devices = {}, {}, []
        self.objects = {}
        self._incarnations = 0
        self.network, self.oracle = Network(self), self.make_oracle(self)
        self.coordinator = Coordinator(self)
        self.coordinator.start()
        self.clients = [Client(self, name) for name in ("laptop0", "laptop1")]
        for machine in self.machines:
            self.start_worker(machine)

    @property
    def db(self):
        return self.coordinator.db

    @property
    def is_settled(self):
        return all(peer.is_settled for peer in (*self.clients, *self.workers.values()))

    def choose_terms(self):
        return workload.terms(self.random)

    def provider_calls(self):
        return None

    def incarnation(self):
        self._incarnations += 1
        return f"{self._incarnations:06}"

    def start_worker(self, machine):
        self.workers[machine.name] = Worker(self, machine, self.incarnation())

    def revive(self, machine):
        if not (worker := self.workers[machine.name]).alive or worker.leaving:
            self.start_worker(machine)

    def submit(self, **fields):
        return workload.submit(self, self.clients[0], **fields)

    def step(self):
        self.clock.run(GRAIN)

    def play(self):
        """Work amid faults, and then calm until all of it is over."""
        users, troubles = self.make_workload(self), Troubles(self)
        duration = self.random.choice([1000, 2500, 5000])
        self.clock.run(self.random.choice([0, 200, 200, 200]))
        users.plan(duration)
        troubles.plan(duration + 1000)
        self.clock.run(duration + 1000)
        troubles.end()
        users.wind_down()
        for _ in range(LONGEST_RECOVERY // 500):
            self.clock.run(500)
            if self.is_settled:
                break
            users.unblock()
        self.oracle.check_the_end()

    def close(self):
        self.oracle.close()
        self.coordinator.stop()
