"""A provider of nodes that is slow and unreliable, and that outlives each coordinator."""

from collections import deque

from moorage.coordinator.pools.calls import Answer
from moorage_protocol.model.pools import pool_of
from tests.simulation.faults.guarantees import CAPACITY, LOG_FIRST, require
from tests.simulation.faults.machines import Machine

_MISHAPS = [
    "refused",
    "started, yet reported as refused",
    "never boots",
    "lesser cards",
    "taken back",
]


class Provider:
    def __init__(self, world):
        self._world, self._random = world, world.random
        self.nodes, self._ever = {}, set()
        self.can_list = self._random.random() < 0.7
        self.mishaps = self._random.choice([0, 0.2, 0.5])

    def _mishap(self, names):
        if self._random.random() >= self.mishaps:
            return ""
        self._world.tally["nodes", name := self._random.choice(names)] += 1
        return name

    def start(self, call):
        world, node, pool = self._world, call.node, self._world.pools[call.pool]
        require(node in world.oracle.nodes, LOG_FIRST, "{} starts without a live order", node)
        require(node not in self._ever, CAPACITY, "{} is started twice", node)
        self._ever.add(node)
        if (mishap := self._mishap(_MISHAPS)) == "refused":
            return Answer(call, mishap)
        self.nodes[node] = []
        count = sum(pool_of(each) == call.pool for each in self.nodes)
        require(count <= pool.most, CAPACITY, "{} has {} nodes", call.pool, count)
        model = "cpu" if mishap == "lesser cards" else call.pool
        for number in range(pool.workers * (mishap != "never boots")):
            machine = Machine(f"{node}-{number}", node, model, node)
            world.clock.after(self._random.choice([100, 500, 3000]), self._boot, machine)
        if mishap == "taken back":
            world.clock.after(self._random.randrange(6000), self._take_back, node)
        return Answer(call, mishap * ("refused" in mishap))

    def _boot(self, machine):
        if machine.node in self.nodes:
            self.nodes[machine.node].append(machine.name)
            self._world.add_machine(machine)

    def _take_back(self, node):
        for name in self.nodes.pop(node, ()):
            self._world.workers[name].die()

    def stop(self, call):
        phase = self._world.oracle.nodes.get(call.node, "released")
        require(phase == "released", LOG_FIRST, "{} is stopped while {}", call.node, phase)
        if not (mishap := self._mishap(["stop refused"])):
            self._take_back(call.node)
        return Answer(call, mishap)

    def list(self, call):
        return Answer(call, nodes=dict.fromkeys(self.nodes, True) if self.can_list else None)


class Calls:
    """Those of one coordinator. They take effect even if it has crashed meanwhile."""

    def __init__(self, world):
        self._world, self.answers = world, deque()

    def _later(self, action, *args):
        self._world.clock.after(self._world.random.choice([0, 50, 400, 4000]), action, *args)

    def begin(self, call):
        action = getattr(self._world.provider, call.action)
        self._later(lambda: self._later(self.answers.append, action(call)))
