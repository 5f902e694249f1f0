"""What a seed's cluster is made of, and what its users ask of it."""

import functools
from typing import NamedTuple

from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.limits import GIB
from moorage_protocol.model.columns import Payloads
from moorage_protocol.model.id_ranges import LENGTH, ids_of
from moorage_protocol.model.inference import Serving
from moorage_protocol.model.tenants import Allowance
from moorage_protocol.model.work import SessionTerms, Work, gang_of
from moorage_protocol.payloads.payload_store import SALT
from moorage_protocol.record import digest_of
from moorage_protocol.wire import messages as m
from tests.simulation.faults.caches import objects_for
from tests.simulation.faults.machines import Machine
from tests.simulation.faults.values import packed

TENANTS = ("ants", "bees", "crows")
LEASE = 5000
PLAIN = Needs()
_NEEDS = [
    *[PLAIN] * 5,
    *(Needs(memory=gib * GIB) for gib in (4, 4, 7, 12, 20, 40)),
    Needs(gpu=True),
    Needs(bf16=True),
    Needs(bf16=True, memory=10 * GIB),
    Needs(gpu=False, cpus=2),
    Needs(cpus=3),
    Needs(cpus=1),
    Needs(cpus=2, memory=4 * GIB),
    Needs(labels="zone=moon"),
]
_GANGS = [
    Needs(gpus=2),
    Needs(gpus=2, mixed_models=True),
    Needs(gpus=3, mixed_models=True),
    Needs(gpus=2, cpus=3),
    Needs(gpus=2, bf16=True),
    Needs(gpus=2, same_host=True),
    Needs(gpus=2, processes=1),
]
_digest = functools.cache(lambda needs: digest_of(needs.static()))


class Spec(NamedTuple):
    work: Work
    needs: Needs
    data: bytes
    ms: int
    fate: str
    prints: bool = True


def machines(random):
    models = random.choice([["cpu"], ["t4", "h100"], ["cpu", "t4", "a10", "h100"], ["a10"]])
    hosts, count = random.randint(1, 3), random.randint(2, 5)
    return [Machine(f"w{n}", f"host{n % hosts}", random.choice(models)) for n in range(count)]


def allowance(random):
    quotas = [{}, {}, {}, {"gpus": 1}, {"gpus": 2}, {"queued": 4}, {"priority": 1}]
    times = {term: random.choice([None, 200]) for term in ("time_slice_ms", "suspend_idle_ms")}
    return Allowance(random.randint(1, 4), **random.choice([*quotas, {"memory": 90 * GIB}]) | times)


def terms(random):
    tenants = tuple((name, allowance(random)) for name in TENANTS if random.random() < 0.6)
    retention = random.choice([1, 4, 86400])
    return CoordinatorConfig(
        LEASE / 1000, retention, reserve_after=random.choice([0.1, 0.5, 2]), tenants=tenants
    )


def submit(world, client, needs=PLAIN, ms=50, fate="succeeded", **fields):
    job = f"job{len(world.specs):03}"
    ref, data = packed(world, job.encode())
    usual = {"tenant": TENANTS[0], "submitter": "user", "name": "f", "code": f"{ms}", "retries": 2}
    amounts = {"memory": needs.memory, "cpus": needs.cpus, "gang": gang_of(needs)}
    if fields.get("kind", "function") in ("function", "command", "session"):
        usual["uses"] = objects_for(world, job)
    work = Work(id=job, input=ref, needs=_digest(needs), **usual | amounts | fields)
    world.specs[job] = Spec(work, needs, data, ms, fate)
    client.submit(world.specs[job])
    return work


def submit_range(world, client, fates, **fields):
    """`fates` has each job's milliseconds, its status and whether it prints."""
    ids = ids_of(f"job{len(world.specs):03}".ljust(LENGTH, "0"), len(fates))
    usual = {"tenant": TENANTS[0], "submitter": "user", "name": "f", "code": "2", "retries": 2}
    payloads, specs = [packed(world, job.encode()) for job in ids], []
    for job, (ref, data), fate in zip(ids, payloads, fates, strict=True):
        work = Work(id=job, input=ref, needs=_digest(PLAIN), **usual | fields)
        specs.append(world.specs.setdefault(job, Spec(work, PLAIN, data, *fate)))
    # All but the salt and the end of the id is the same in each.
    own = tuple(data[:SALT] + data[-2:] for _, data in payloads)
    client.submit_range(specs, Payloads(own, payloads[0][1][SALT:-2], SALT))
    return ids


class Workload:
    """Each seed leaves some kinds of request out, which lets the others go deeper."""

    def __init__(self, world):
        self._world, self._random = world, world.random
        usual = {
            self._job: 8,
            self._burst: 1,
            self._range: 2,
            self._fan: 1,
            self._gang: 3,
            self._open: 1,
            self._calls: 4,
            self._turn: 2,
            self._cancel: 2,
            self._park_or_close: 1,
            self._suspend: 1.5,
            self._contend: 1.5,
            self._go_unused: 1,
            self._drain: 1,
            self._allow: 0.5,
            self._explain: 3,
        }
        self._actions = list(usual)
        self._weights = [weight * self._random.choice([0, 1, 1, 3]) for weight in usual.values()]
        self._weights[0] += 1
        self._tenants = TENANTS[: self._random.randint(1, 3)]

    def plan(self, duration):
        random = self._random
        count = 50 if random.random() < 0.04 else random.randint(6, 18)
        for action in random.choices(self._actions, self._weights, k=count):
            client = random.choice(self._world.clients)
            self._world.clock.after(random.randrange(duration), action, client)

    def _usual(self):
        pick = self._random.choice
        return {
            "ms": pick([30, 200, 600, 1500, 4000]),
            "fate": pick([*["succeeded"] * 10, "raised", "crashed"]),
            "retries": pick([0, 0, 1, 2, 2, 8]),
            "timeout_ms": pick([*[0] * 5, 80, 1000]),
        }

    def _placed_anew(self):
        pick = self._random.choice
        return {"tenant": pick(self._tenants), "wait": pick([False, False, False, True])}

    def _after(self, client):
        """Its own jobs reach the coordinator in order. Of another's it knows the accepted ones."""
        if self._random.random() > 0.2:
            return ()
        known = [w for c in self._world.clients for w in c.watchers if c is client or w.accepted]
        jobs = [w.id for w in known if not (w.spec.work.terms or w.spec.work.session)][-8:]
        return tuple(self._random.sample(jobs, min(len(jobs), self._random.randint(1, 2))))

    def _job(self, client, needs=_NEEDS):
        pick = self._random.choice
        fields = self._usual() | self._placed_anew() | {"after": self._after(client)}
        fields |= {"priority": pick([0, 0, 1, 2]), "preemptible": pick([False, True])}
        fields["starts_once"] = (
            fields["preemptible"] and not fields["retries"] and pick([False, True])
        )
        submit(self._world, client, pick(needs), kind=pick(["function", "command"]), **fields)

    def _gang(self, client):
        self._job(client, _GANGS)

    def _fan(self, client):
        """Many jobs wait for one, and one for all of those."""
        world, own = self._world, {"tenant": self._random.choice(self._tenants)}
        root = submit(world, client, **self._usual() | own).id
        needs = self._random.choices(_NEEDS[:-1], k=self._random.randint(4, 12))
        middle = [submit(world, client, each, ms=30, after=(root,), **own).id for each in needs]
        submit(world, client, after=tuple(middle), **own)

    def _burst(self, client):
        """Short enough to be queued ahead."""
        tenant = self._random.choice(self._tenants)
        for _ in range(self._random.randint(3, 7)):
            submit(self._world, client, ms=2, tenant=tenant, retries=self._random.choice([0, 2, 2]))

    def _range(self, client):
        """Of jobs or of calls. Some that are expected to be short are not, or fail, or print."""
        world, pick = self._world, self._random.choice
        odd = [(300, "succeeded", False), (2, "raised", False), (2, "crashed", False)]
        kinds = [*[(pick([0, 1, 2]), "succeeded", False)] * pick([12, 60]), (1, "succeeded", True)]
        fates = self._random.choices(kinds + odd * pick([0, 1]), k=self._random.randint(2, 24))
        fields = {"retries": pick([0, 2, 2, 2, 8]), "timeout_ms": pick([0, 0, 0, 80])}
        if self._random.random() < 0.3:
            host = self._open_one(client, "session") or self._open(client)
            fields |= {"kind": "call", "session": host.id, "tenant": host.tenant}
        else:
            fields |= {"tenant": pick(self._tenants), "priority": pick([0, 0, 1])}
        ids = submit_range(world, client, fates, **fields)
        if self._random.random() < 0.3:
            world.clock.after(self._random.randrange(300), client.cancel, pick(ids))

    def _open(self, client):
        pick = self._random.choice
        recovery = pick(["auto", "replay", "checkpoint", "none"])
        steps = 1 if recovery == "checkpoint" else pick([2, 3, 1000])
        fields = {"kind": "session", "terms": SessionTerms(recovery, steps, 60_000)}
        return submit(self._world, client, pick(_NEEDS[:-1]), **fields | self._placed_anew())

    def _open_one(self, client, kind):
        found = [w for w in client.watchers if w.spec.work.kind == kind and not w.finished]
        return self._random.choice(found).spec.work if found else None

    def _calls(self, client):
        host = self._open_one(client, "session") or self._open(client)
        for _ in range(self._random.randint(1, 3)):
            fields = self._usual() | {"ms": self._random.choice([10, 100, 600])}
            if host.terms.recovery != "none":  # It could not make room for what it waits for.
                fields["after"] = self._after(client)
            self.call(client, host, **fields)

    def call(self, client, host, **fields):
        kind = "turn" if host.kind == "chat" else "call"
        submit(self._world, client, kind=kind, session=host.id, tenant=host.tenant, **fields)

    def _turn(self, client):
        fields = {"ms": self._random.choice([50, 1000]), "retries": self._random.choice([0, 2, 2])}
        own = {"serving": Serving(), "tenant": self._random.choice(self._tenants)}
        if self._random.random() < 0.4:
            submit(self._world, client, kind="turn", **fields | own)
            return
        chat = self._open_one(client, "chat") or submit(
            self._world, client, kind="chat", terms=SessionTerms("replay", 1, 1), **own
        )
        self.call(client, chat, **fields)

    def _unfinished(self, client):
        found = [watcher.id for watcher in client.watchers if not watcher.finished]
        return self._random.choice(found) if found else None

    def _cancel(self, client):
        if job := self._unfinished(client):
            client.cancel(job)

    def _explain(self, client):
        if job := self._unfinished(client):
            client.ask(
                m.GetExplanation(job), functools.partial(self._world.oracle.client_is_told_why, job)
            )

    def _park_or_close(self, client):
        if host := self._open_one(client, "session"):
            client.send(
                self._random.choice([m.ParkSession, m.ParkSession, m.CloseSession])(host.id)
            )

    def _suspend(self, client):
        if job := self._unfinished(client):
            client.ask(m.SetSuspended(job, True), lambda _: None)
            if self._random.random() < 0.7:
                again = m.SetSuspended(job, False), lambda _: None
                self._world.clock.after(self._random.randrange(2000), client.ask, *again)

    def _contend(self, client):
        """Long preemptible jobs fill the fleet, and then others come."""
        world, pick = self._world, self._random.choice
        tenant, needs = pick(self._tenants), pick(_NEEDS[:-1])
        for _ in world.machines:
            submit(world, client, needs, ms=pick([1500, 4000]), preemptible=True, tenant=tenant)
        for _ in range(self._random.randint(1, 3)):
            world.clock.after(self._random.randrange(900), self._job, client)

    def _go_unused(self, client):
        for worker in self._world.workers.values():
            worker.later(0, worker.report_unused)

    def _drain(self, client):
        names = (self._random.choice(self._world.machines).name,)
        client.send(m.Drain(names))
        self._world.clock.after(self._random.randrange(4000), client.send, m.Drain(names, True))

    def _allow(self, client):
        client.send(m.SetAllowance(self._random.choice(self._tenants), allowance(self._random)))

    def wind_down(self):
        """A last call reads each session's state, and then the session is closed."""
        for client in self._world.clients:
            for watcher in list(client.watchers):
                if watcher.spec.work.terms and not watcher.finished:
                    self.call(client, watcher.spec.work)
                    client.send(m.CloseSession(watcher.id))

    def unblock(self):
        """Ends only the waits that the users or the operator have asked for."""
        world, record = self._world, self._world.oracle.record
        if held_back := sorted(record.drained | record.quarantined):
            world.clients[0].send(m.Drain(tuple(held_back), undo=True))
        for job in sorted(record.asked):
            world.clients[0].ask(m.SetSuspended(job, False), lambda _: None)
        for job in record.waiting:
            if world.oracle.waits_for_ever(job):
                world.clients[0].cancel(job)
