"""A seed's cluster that has one CPU worker, and gets its GPUs from two pools."""

import functools

from msgspec.structs import replace

from moorage_protocol.host.pool_settings import read_pools
from moorage_protocol.model import events as e
from tests.simulation.faults import workload
from tests.simulation.faults.guarantees import CAPACITY, FAIL_CLOSED, REASON, require
from tests.simulation.faults.machines import CPUS, Machine, could_run
from tests.simulation.faults.oracle import Oracle
from tests.simulation.faults.placements import Placements
from tests.simulation.faults.providers import Calls, Provider
from tests.simulation.faults.world import World

_PHASES = {e.NodeOrdered: "ordered", e.NodeDrained: "drained", e.NodeReleased: "released"}


class _Placements(Placements):
    """With pools, a job may wait for workers that do not exist yet."""

    def __init__(self, world, record):
        super().__init__(world, record)
        self._world, self._machines = world, world.ever

    def _could_run(self, needs):
        return any(could_run(fleet, needs) for fleet in self._world.full_pools)

    def check(self, placed):
        super().check(placed)
        nodes = self._world.oracle.nodes
        for node in filter(None, (self._machines[name].node for name in placed.workers)):
            is_allowed = nodes[node] == "ordered" or self._specs[placed.job].work.kind == "call"
            require(is_allowed, FAIL_CLOSED, "{} is placed on a drained node", placed.job)

    def check_refusal(self, job, outcome):
        work, needs = self._specs[self._specs[job].work.session or job][:2]
        if not (outcome.miss and outcome.miss.need.startswith("quota")):
            hopeless = not work.wait and not self._could_run(needs)
            require(hopeless, REASON, "{} is refused, though a pool could run it", job)

    def check_waits(self):
        pass

    def waits_for_ever(self, job):
        work, needs = self._specs[job][:2]
        most = self._record.allowance(work.tenant)
        is_limited = needs.gpus and (most.memory or needs.gpus > (most.gpus or needs.gpus))
        return is_limited or not self._could_run(needs)


class _Oracle(Oracle):
    make_placements = _Placements

    def __init__(self, world):
        super().__init__(world)
        self.nodes = {}

    def note(self, event):
        super().note(event)
        if phase := _PHASES.get(type(event)):
            self.nodes[event.node] = phase
        if isinstance(event, e.NodeReleased):
            busy = [
                n
                for n, load in self.record.loads.items()
                if load and n.startswith(f"{event.node}-")
            ]
            require(not busy, CAPACITY, "{} are released while they run jobs", busy)
        elif isinstance(event, e.NodeEnded):
            del self.nodes[event.node]

    def worker_refused(self, worker, reason):
        if self.nodes.get(worker.machine.node) == "ordered" or not worker.machine.node:
            super().worker_refused(worker, reason)

    def check_the_end(self):
        world = self._world
        world.workers = {name: worker for name, worker in world.workers.items() if worker.alive}
        left = {*self.nodes, *world.provider.nodes}
        waiting = self.record.waiting
        require(waiting or not left, CAPACITY, "nothing waits, yet {} are kept", left)
        super().check_the_end()


class _Workload(workload.Workload):
    def unblock(self):
        self._world.provider.mishaps = 0
        super().unblock()


class PoolWorld(World):
    make_oracle, make_workload = _Oracle, _Workload

    def __init__(self, dir, seed, **how):
        self.ever = {"w0": Machine("w0", "host0", "cpu")}
        super().__init__(dir, seed, list(self.ever.values()), **how)

    def choose_terms(self):
        pick, times = self.random.choice, {"start_timeout": "20s", "cpus": CPUS}
        tables = {
            gpu: {"gpu": gpu, "gpus": pick([1, 2]), "max": pick([1, 2, 3]), "price": price}
            | {"wait": pick([0, 0.5]), "idle": pick([0.1, 2])}
            | times
            for gpu, price in (("t4", 1), ("h100", 8))
        }
        pools = read_pools(tables, "pools", is_real=False)
        self.pools, self.provider = {each.pool.name: each.pool for each in pools}, Provider(self)
        return replace(super().choose_terms(), pools=pools)

    @functools.cached_property
    def full_pools(self):
        return [
            [Machine("", str(n), name) for n in range(pool.most) for _ in range(pool.workers)]
            for name, pool in self.pools.items()
        ]

    def provider_calls(self):
        return Calls(self)

    def add_machine(self, machine):
        self.ever[machine.name] = machine
        self.machines.append(machine)
        self.start_worker(machine)

    def start_worker(self, machine):
        if not machine.node or machine.node in self.provider.nodes:
            super().start_worker(machine)

    @property
    def is_settled(self):
        peers = *self.clients, self.workers["w0"]
        return all(p.is_settled for p in peers) and not (self.provider.nodes or self.oracle.nodes)
