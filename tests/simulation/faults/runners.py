"""Stand-ins for what a worker runs. Each reports in the order that the real one does."""

from collections import deque

from moorage_protocol.model.inference import Prompt
from moorage_protocol.model.work import RETURNED, Ending
from moorage_protocol.wire import messages as m
from tests.simulation.faults.values import FRESH, loaded, packed, saved, stepped, unpacked
from tests.support.fleets import checkpoint

CRASHED = Ending("crashed", 1000, exit_code=-11, detail="SIGSEGV")
STOPPED = Ending("stopped", 1000)
SHUT_DOWN = Ending("lost", 1000, detail="it shut down")
TIMED_OUT = Ending("timed_out", 1000)
MISSING = Ending("unstartable", detail="its checkpoint is gone")
MODEL = checkpoint(1)
REPLY = 5


class Runner:
    def __init__(self, worker, attempt):
        self.worker, self.world = worker, worker.world
        self.attempt, self.order = attempt, attempt.dispatch
        self.spec = self.world.specs[self.order.work.id]
        self.over = self.is_frozen = False
        self._put_off = []
        self.begin()

    def later(self, delay, action, *args):
        self.worker.later(delay, self._act, action, args)

    def _act(self, action, args):
        if self.is_frozen:
            self._put_off.append((action, args))
        elif not self.over:
            action(*args)

    def freeze(self):
        self.is_frozen = True

    def thaw(self):
        self.is_frozen, put_off, self._put_off = False, self._put_off, []
        for action, args in put_off:
            self.later(0, action, *args)

    def end(self, ending, data=None, **found):
        if not self.over:
            self.over = True
            self.worker.driver.report(self.order, ending, data, **found)

    def stop(self, ticket):
        ending = self.attempt.cut_short(self.worker.now)
        # It may still finish within its grace period.
        self.later(self.world.random.choice([0, 0, 100, 700]), self.end, ending)

    def leave(self):
        self.later(50, self.end, SHUT_DOWN)

    def crash(self):
        self.end(CRASHED)


class Process(Runner):
    """A function, a command, or one rank of a gang."""

    def begin(self):
        order, gang = self.order, self.order.work.gang
        if gang and gang.one_process and order.rank.index:
            return  # It holds its device until it is stopped.
        self.attempt.started = self.worker.now
        self.world.oracle.worker_starts(self.worker, order)
        if gang and not gang.one_process and not order.rank.index:
            self.later(30, self.worker.link.listening, order.ticket, 20_000 + order.ticket)
        if not gang and self.spec.prints:
            self.worker.link.output(order.ticket, 1, b"attempt %d" % order.ticket)
        spread = self.world.random.randrange(40, 400) if gang else 0
        self.later(self.spec.ms + spread, self._finish)

    def _finish(self):
        world, order, status = self.world, self.order, self.spec.fate
        if order.rank and order.rank.index != int(order.work.id[3:]) % order.work.gang.size:
            status = "succeeded"
        if status == "crashed" or self.worker.machine.name in world.failing_devices:
            world.tally["faults", "runner crash"] += 1
            self.crash()
            return
        ref, data = packed(world, b"%d on %s" % (order.ticket, self.worker.machine.name.encode()))
        self.end(Ending(status, self.spec.ms * 1000, ref), data)


class Generation(Runner):
    """A session's object, and its calls in order."""

    def begin(self):
        self._calls, self._running = deque(), None
        self._state, self._unsaved, self._parking = None, 0, False
        self.later(self.spec.ms, self._open)

    def _open(self):
        restore = self.order.restore
        state = loaded(self.world, restore.checkpoint) if restore.checkpoint else FRESH
        if state is None:
            self.world.oracle.payload_is_missing(self.worker, self.order)
            self.end(MISSING)
            return
        for step in restore.replay:
            state = stepped(state, unpacked(step.data)[0])
        self.world.tally["sessions", "steps replayed"] += len(restore.replay)
        self.world.tally["sessions", "checkpoints loaded"] += bool(restore.checkpoint)
        self._state, self._unsaved = state, len(restore.replay)
        self._step = restore.step + len(restore.replay)
        first = self.order.work.terms.recovery == "checkpoint" and not restore.checkpoint
        ref = saved(self.world, state) if first else None
        micros = self.world.random.choice([50_000, 50_000, 2_500_000])
        self.worker.link.tell(m.Opened(self.order.work.id, self.order.ticket, micros, ref))
        self._next()

    def call(self, order):
        self._calls.append(order)
        self._next()

    def park(self):
        if not self._parking:
            self._parking = True
            self.call(None)

    def leave(self):
        unstarted = [call for call in self._calls if call]
        if self._state is None or self.order.work.terms.recovery == "none":
            self._abort(SHUT_DOWN)
        else:
            self._calls, self._parking = deque([None, *unstarted]), True
            self._next()

    def _next(self):
        if self._state is None or self._running or not self._calls:
            return
        if self.is_frozen:
            self.later(0, self._next)
            return
        if call := self._calls.popleft():
            self._running = call
            self.world.oracle.worker_starts(self.worker, call)
            if 0 < call.work.timeout_ms < self.world.specs[call.work.id].ms:
                self.later(call.work.timeout_ms, self._abort, TIMED_OUT)
            else:
                self.later(self.world.specs[call.work.id].ms, self._finish, call)
        elif self.order.work.terms.recovery == "none":
            self._parking = False
            self.worker.link.tell(m.Pinned(self.order.work.id, self.order.ticket))
            self._next()
        else:
            self.end(Ending("parked", 1000, checkpoint=saved(self.world, self._state)))

    def _finish(self, call):
        world, terms = self.world, self.order.work.terms
        if (status := world.specs[call.work.id].fate) == "crashed":
            self.crash()
            return
        self._state = stepped(self._state, unpacked(call.data)[0])
        self._running, self._unsaved, kept = None, self._unsaved + 1, None
        if terms.recovery != "none" and self._unsaved >= terms.checkpoint_steps:
            self._unsaved, kept = 0, saved(world, self._state)
        self._step += 1
        if terms.recovery == "auto" and not kept and world.random.random() < 0.5:
            self.later(world.random.choice([0, 200, 900]), self._save, self._step, self._state)
        ref, data = packed(world, self._state)
        self.worker.driver.report(call, Ending(status, 1000, ref, checkpoint=kept), data)
        self._next()

    def _save(self, step, state):
        """In the background, so later steps may have overtaken it."""
        place = self.order.work.id, self.order.ticket, step
        self.worker.link.tell(m.Saved(*place, saved(self.world, state), m.Stored()))

    def _abort(self, ending):
        if call := self._running:
            self._running = None
            self.worker.driver.report(call, ending)
        self.end(STOPPED if call and ending in (CRASHED, TIMED_OUT) else ending)

    def end(self, ending):
        if call := self._running:  # It was suspended in the middle of this.
            self._running = None
            self.worker.driver.report(call, STOPPED)
        super().end(ending)
        while self._calls:
            if call := self._calls.popleft():
                self.worker.driver.report(call, RETURNED)

    def stop(self, ticket):
        if ticket == self.order.ticket or (self._running and self._running.ticket == ticket):
            self._abort(STOPPED)
        elif call := next((call for call in self._calls if call and call.ticket == ticket), None):
            self._calls.remove(call)
            self.worker.driver.report(call, RETURNED)

    def crash(self):
        if not self.over:
            self._abort(CRASHED)


class Turn(Runner):
    """A reader, or a model that never says the same thing twice unless it is forced to."""

    def begin(self):
        self._said = []
        if isinstance(self.order.text, m.Reading):
            self.later(20, self._read)
        else:
            self.world.oracle.worker_starts(self.worker, self.order)
            self.later(20, self._generate)

    def _read(self):
        world, transcript = self.world, self.order.text.transcript
        if self.order.work.kind == "chat":
            self.end(Ending("succeeded", 50, checkpoint=saved(world, FRESH)), model=MODEL)
        elif (state := loaded(world, transcript) if transcript else FRESH) is None:
            world.oracle.payload_is_missing(self.worker, self.order)
            self.end(MISSING)
        else:
            ref, data = packed(world, stepped(state, unpacked(self.order.data)[0]))
            self.end(Ending("succeeded", 50, ref), data, model=MODEL, prompt=Prompt(40, 9, (1, 2)))

    def _generate(self):
        world, order, said = self.world, self.order, self._said
        said.append([*order.text.forced[len(said) :], world.random.randrange(10)][0])
        self.worker.link.token(order.ticket, said[-1], str(said[-1]))
        if len(said) < REPLY:
            self.later(self.spec.ms // REPLY, self._generate)
            return
        self._change_cache(order.text.route.engine)
        state = unpacked(order.text.data)[0]
        ref, data = packed(world, state, "".join(map(str, said)).encode())
        transcript = saved(world, state) if order.work.session else None
        self.end(Ending("succeeded", 50, ref, checkpoint=transcript), data)

    def _change_cache(self, engine):
        engines, block = self.worker.engines, self.world.random.randrange(4)
        blocks = engines.setdefault(engine, set())
        if self.world.random.random() < 0.2:
            del engines[engine]
            change = m.EngineState(engine, ended=True)
        else:
            change = m.EngineState(engine, **{"removed" if block in blocks else "added": (block,)})
            blocks ^= {block}
        self.worker.link.engine(change)
