"""The real coordinator and ledger, in a process that can crash between any two parts of a cycle."""

from moorage.coordinator import cycle
from moorage.store.event_log import Head
from moorage.store.ledger import Ledger
from tests.simulation.faults.clock import Alarm
from tests.support.stores import open_store

IDLE_CYCLE = 500
LOCAL = "host0"
"""The coordinator's own host, where it can tell that a worker has died."""


class Coordinator:
    def __init__(self, world):
        self._world = world
        self._alarm = Alarm(world.clock, self._cycle)
        self.db = self.real = None
        self.doom = None
        """Where in its next cycle with frames it crashes, and how long it then stays down."""
        self.stalled_until = 0
        self.skew = 1_700_000_000_000
        """The time of day, less the monotonic time."""
        self.saw_a_socket_close = False
        self.shortage = 0
        """How many faults have filled its disk."""
        self._inbox = []

    def times(self):
        now = self._world.clock.now
        return now / 1000, now + self.skew

    def start(self):
        world = self._world
        self.db = open_store(world.home, world.store)
        if world.random.random() < 0.1:
            (count,) = self.db.execute("SELECT count(*) FROM snapshot").fetchone()
            world.tally["faults", "snapshot thrown away"] += count
            self.db.execute("DELETE FROM snapshot")
        ledger = Ledger(self.db, world.files)
        if not ledger.head.seq:
            ledger.head = Head(log=f"seed{world.seed}")
        self.real = cycle.Coordinator(
            ledger, world.terms, self._is_dead, *self.times(), calls=world.provider_calls()
        )
        world.oracle.coordinator_started()
        self._alarm.set()

    def stop(self):
        """What was not committed is lost."""
        if self.db:
            self.db.close()
        self.db = self.real = self.doom = None
        self._inbox.clear()

    def _is_dead(self, offer):
        alive = b"w:" + offer.incarnation.encode() in self._world.network.peers
        return offer.host == LOCAL and not alive

    def receive(self, identity, frame):
        if self.real:
            self._inbox.append((identity, frame))
            self._alarm.set()

    def _cycle(self):
        world, coordinator = self._world, self.real
        if not coordinator:
            return
        if world.clock.now < self.stalled_until:
            self._alarm.set(self.stalled_until)
            return
        inbox, self._inbox = self._inbox, []
        coordinator.ledger.shortage = "the disk is nearly full" * bool(self.shortage)
        coordinator.begin(*self.times())
        for identity, frame in inbox:
            coordinator.receive(identity, frame)
        if self.saw_a_socket_close:
            self.saw_a_socket_close = False
            coordinator.workers.bury_dead()
        coordinator.tick()
        # A crash waits for a cycle that has something to lose.
        eventful = coordinator.ledger.cluster.state.seq > coordinator.ledger.head.seq
        point, downtime = self.doom if self.doom and eventful else (None, 0)
        frames = [] if point == "before the commit" else coordinator.commit()
        if point:
            world.tally["faults", f"coordinator crash {point}"] += 1
            del frames[world.random.randint(0, len(frames)) if point == "while sending" else 0 :]
        world.oracle.coordinator_sends(frames)
        for identity, frame in frames:
            world.network.to_peer(identity, frame)
        if point:
            self.stop()
            world.clock.after(downtime, self.start)
        else:
            self._alarm.set(0 if coordinator.is_busy else world.clock.now + IDLE_CYCLE)
