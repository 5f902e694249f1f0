"""Who holds what, and each class's workers in the orders that placement asks for."""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field

from moorage.core.state.records import Attempt, Job, Reservation, Worker
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.limits import GIB
from moorage_protocol.model.inference import Route

Entry = tuple[int, str]
_Keys = tuple[int | None, ...]
_NO_PRIORITY = 1 << 40
_MORE_THAN_ANY = 1 << 62
_UNLISTED: _Keys = (None,) * 5


@dataclass(slots=True)
class Host:
    workers: set[str] = field(default_factory=set)
    cpus: int = 0
    memory: int = 0
    reserved_cpus: int = 0
    """This and the next are kept for the jobs that have reservations."""
    reserved_memory: int = 0
    claimed_cpus: int = 0
    """Those of the suspended jobs that are next on their workers."""


@dataclass(slots=True, eq=False)
class WorkerClass:
    """Its lists are sorted, and hold those that take work. Call `listed` before reading them."""

    digest: str
    report: Report
    usable: int
    """How much of a device other programs must leave, for a job that takes it whole."""
    loads: dict[str, "Load"]
    """Those of the whole fleet."""
    members: set[str] = field(default_factory=set)
    """In any phase."""
    idle: list[Entry] = field(default_factory=list)
    """Those whose device nothing holds, the most available memory first."""
    room: list[Entry] = field(default_factory=list)
    """Those that no job holds whole, the least room first. Read it through `with_room`."""
    floor: int = _MORE_THAN_ANY
    """Less room than this has not been asked for, and is left out. In a full cluster that is
    nearly every worker's, so the list is short and seldom changes."""
    brief: list[Entry] = field(default_factory=list)
    """Those that hold only short jobs, the least expected work first."""
    hosts: list[Entry] = field(default_factory=list)
    """All, the fewest CPUs reserved on their host first."""
    yielding: list[Entry] = field(default_factory=list)
    """Those with preemptible jobs or a reservation, the cheapest to take first."""
    vacant: list[Entry] = field(default_factory=list)
    """All, in any phase, the fewest resident bytes first."""
    reserved: int = 0
    single: dict[int, Job] = field(default_factory=dict)
    """The jobs that have reserved one worker, which is of this class, in that order."""
    stale: set["Load"] = field(default_factory=set)

    def listed(self) -> "WorkerClass":
        """A full cluster hands each worker its next job directly, and never pays for this."""
        if self.stale:
            for load in self.stale:
                if (keys := _keys(load)) != load.keys:
                    self.move(load, keys)
            self.stale.clear()  # Popping would search a table that was once large.
        return self

    def with_room(self, least: int) -> list[Entry]:
        """At least those of `room` that have so many bytes. With 0, all of them."""
        if least < self.floor:
            # By powers of two, so that the class is seldom listed anew.
            self.floor = 1 << least.bit_length() - 1 if least else -_MORE_THAN_ANY
            self.stale.update(map(self.loads.__getitem__, self.members))
        return self.listed().room if self.stale else self.room

    def move(self, load: "Load", keys: _Keys) -> None:
        name, before = load.name, load.keys
        load.keys = keys
        for index in (0, 1, 2) if before[3:] == keys[3:] else range(5):
            if (old := before[index]) != (new := keys[index]):
                entries = (self.idle, self.room, self.brief, self.hosts, self.yielding)[index]
                if old is not None:
                    del entries[bisect_left(entries, (old, name))]
                if new is not None:
                    insort(entries, (new, name))


@dataclass(slots=True)
class EngineUse:
    """The turns that run in one engine, which has its reservation for as long as there are any."""

    turns: int = 0
    tenants: dict[str, int] = field(default_factory=dict)
    """Each that has turns in it counts all of it against its quota."""
    blocks: dict[int, int] = field(default_factory=dict)
    """Those of their prompts, which the engine will have before it reports them."""


@dataclass(slots=True)
class WorkerReservation:
    job: Job
    made: Reservation
    filled: int
    """The memory of the shares that have started here since."""


@dataclass(slots=True, eq=False)
class Load:
    """What one worker holds."""

    name: str
    worker: Worker
    cls: WorkerClass
    host: Host
    jobs: dict[int, Job] = field(default_factory=dict)
    """By ticket, as the next two."""
    suspended: dict[int, Job] = field(default_factory=dict)
    """These are not among its `jobs`."""
    claims: dict[int, Job] = field(default_factory=dict)
    """Those of the suspended that are next here."""
    whole: int = 0
    short: int = 0
    cost: int = 0
    memory_held: int = 0
    readings: int = 0
    preemptible: int = 0
    lasting: int = 0
    """How many sessions and services it holds."""
    reservation: WorkerReservation | None = None
    engines: dict[str, EngineUse] = field(default_factory=dict)
    backlog: int = 0
    """The expected microseconds of its turns."""
    keys: _Keys = _UNLISTED

    @property
    def vacancy(self) -> Entry:
        return sum(resident.size for resident in self.worker.residents), self.name

    @property
    def attempts(self) -> dict[int, Job]:
        """The suspended ones too."""
        return self.jobs | self.suspended if self.suspended else self.jobs

    @property
    def is_claimed(self) -> bool:
        claims = self.claims.values()
        return bool(claims) and any(job.attempts[-1].placed.hold != "host" for job in claims)

    @property
    def free(self) -> int:
        return self.worker.available - self.memory_held

    def space(self) -> tuple[int, bool]:
        """The room for a share, and whether it is idle, to a job that it is not reserved for."""
        if self.whole or (self.memory_held and self.cls.report.device.exclusive):
            return 0, False
        if self.claims and self.is_claimed:
            return 0, False
        available, reservation = self.worker.available, self.reservation
        if reservation is None or (wanted := reservation.made.event).hold == "host":
            return available - self.memory_held, not self.memory_held
        if wanted.hold == "whole":
            return 0, False
        return available - max(self.memory_held, wanted.memory + reservation.filled), False

    def is_brief(self) -> bool:
        is_kept = self.reservation or self.claims
        return 0 < self.whole == self.short and not self.worker.stalled and not is_kept

    def cheapest(self) -> int:
        """Of what would give way here: what is stopping, then by priority, then the latest."""
        waiting = [*self.claims.values(), *([self.reservation.job] if self.reservation else ())]
        keys = [(job.work.priority << 54) - (1 << 53) for job in waiting]
        for ticket, job in self.jobs.items() if self.preemptible else ():
            if job.work.preemptible:
                leaving = job.attempts[-1].is_leaving
                keys.append(
                    -(_NO_PRIORITY << 54) if leaving else (job.work.priority << 54) - ticket
                )
        return min(keys)


def _keys(load: Load) -> _Keys:
    worker = load.worker
    if not worker.takes_work:
        return _UNLISTED
    lowest = load.cheapest() if load.preemptible or load.reservation or load.claims else None
    if load.whole:
        return None, None, load.cost if load.is_brief() else None, load.host.cpus, lowest
    room, idle = load.space()
    # A job that takes it whole would evict its engines, so it is the last that is usable.
    usable = min(worker.available, load.cls.usable) if worker.engines else worker.available
    listed = room if room >= load.cls.floor else None
    return -usable if idle else None, listed, None, load.host.cpus, lowest


class Fleet:
    def __init__(self) -> None:
        self.loads: dict[str, Load] = {}
        self.classes: dict[str, WorkerClass] = {}
        self.gpus: dict[str, set[str]] = {}
        self.residents: dict[tuple[str, str], set[str]] = {}
        self.engines: dict[str, set[str]] = {}
        """The workers that have each engine loaded, or turns in it."""
        self.reserved = 0
        self.forming: Job | None = None
        """The gang that has reserved some of its workers."""
        self.freed: set[Load] = set()
        """Those that have changed since the latest fact, other than by taking work."""
        self.shaken = False
        """Since then, fewer workers may be able to come free."""
        self.in_suspension: dict[int, Job] = {}
        """By ticket: the attempts that are at any stage of a suspension."""
        self.unclaimed: dict[int, Job] = {}
        """Those of the suspended that should resume, and have no claim yet."""
        self._hosts: dict[str, Host] = {}
        self._yielding: dict[int, int] = {}
        """How many preemptible attempts, reservations and claims have each priority."""
        self.lowest = _NO_PRIORITY
        """The lowest of those."""
        self.review_cache: Callable[[Load], None] = lambda _: None

    def _count_yielding(self, job: Job, sign: int) -> None:
        counts, priority = self._yielding, job.work.priority
        counts[priority] = counts.get(priority, 0) + sign
        if not counts[priority]:
            del counts[priority]
        self.lowest = min(counts, default=_NO_PRIORITY)

    def add(self, worker: Worker, report: Report) -> None:
        offer = worker.offer
        if offer.report not in self.classes:
            usable = min(GIB, report.device.memory // 2)
            self.classes[offer.report] = WorkerClass(offer.report, report, usable, self.loads)
        host = self._hosts.setdefault(offer.host, Host())
        load = Load(offer.name, worker, self.classes[offer.report], host)
        self.loads[offer.name] = load
        load.cls.members.add(offer.name)
        load.host.workers.add(offer.name)
        self.gpus.setdefault(offer.gpu, set()).add(offer.name)
        for resident in worker.residents:
            self.residents.setdefault((resident.tenant, resident.key), set()).add(offer.name)
        for engine in worker.engines:
            self.index_engine(load, engine)
        insort(load.cls.vacant, load.vacancy)
        self.changed(load)

    def replace(self, worker: Worker, report: Report) -> None:
        """Add a worker, which takes over all that one of its name had."""
        old = self.loads.get(worker.offer.name)
        held, reservation = (list(old.attempts.values()), old.reservation) if old else ([], None)
        if old:
            self.remove(old.name)
        self.add(worker, report)
        load = self.loads[worker.offer.name]
        for job in held:
            self.hold(load, job, job.attempts[-1])
        if reservation:
            self.reserve(load, reservation.job, reservation.made)

    def remove(self, name: str) -> None:
        load = self.loads[name]
        for job in list(load.attempts.values()):
            self.release(load, job, job.attempts[-1])
        if load.reservation:
            self.unreserve(load)
        load.cls.move(load, _UNLISTED)
        load.cls.stale.discard(load)
        self.freed.discard(load)
        del self.loads[name]
        del load.cls.vacant[bisect_left(load.cls.vacant, load.vacancy)]
        for engine in load.worker.engines:
            self.index_engine(load, engine)
        load.host.workers.remove(name)
        self.gpus[load.worker.offer.gpu].remove(name)
        load.cls.members.remove(name)
        if not load.cls.members:
            del self.classes[load.cls.digest]
        for key in {(resident.tenant, resident.key) for resident in load.worker.residents}:
            self.residents[key].remove(name)
            if not self.residents[key]:
                del self.residents[key]

    def changed(self, load: Load) -> None:
        """Something about the worker itself has."""
        load.cls.stale.add(load)
        self.freed.add(load)
        self.shaken = True
        if load.worker.cached is not None:
            self.review_cache(load)

    def _host_changed(self, host: Host, freed: bool) -> None:
        for name in host.workers:
            load = self.loads[name]
            load.cls.stale.add(load)
            if freed:
                self.freed.add(load)

    def reserve(self, load: Load, job: Job, made: Reservation) -> None:
        since = (other for ticket, other in load.jobs.items() if ticket > made.seq)
        filled = sum(j.work.memory for j in since if j.attempts[-1].placed.hold == "share")
        load.reservation, single = WorkerReservation(job, made, filled), load.cls.single
        if len(job.reservations) > 1 and (
            first := self.loads.get(job.reservations[0].event.workers[0])
        ):
            first.cls.single.pop(job.seq, None)
        elif len(job.reservations) == 1 and not job.work.gang:
            late = single and next(reversed(single.values())).reservations[0].seq > made.seq
            single[job.seq] = job
            if late:  # It is being restored, and not made.
                load.cls.single = dict(
                    sorted(single.items(), key=lambda e: e[1].reservations[0].seq)
                )
        self._count_reservation(load, load.reservation, 1)

    def unreserve(self, load: Load) -> None:
        assert load.reservation
        self._count_reservation(load, load.reservation, -1)
        load.cls.single.pop(load.reservation.job.seq, None)
        load.reservation = None

    def _count_reservation(self, load: Load, reservation: WorkerReservation, sign: int) -> None:
        wanted = reservation.made.event
        self._count_yielding(reservation.job, sign)
        self.freed.add(load)
        self.reserved += sign
        load.cls.reserved += sign
        load.cls.stale.add(load)
        if wanted.cpus or wanted.host_memory:
            load.host.reserved_cpus += sign * wanted.cpus
            load.host.reserved_memory += sign * wanted.host_memory
            self._host_changed(load.host, sign < 0)

    def hold(self, load: Load, job: Job, attempt: Attempt) -> bool:
        """False if the attempt reserves nothing of its own."""
        if attempt.suspensions and self._count_suspension(load, job, attempt, 1):
            return False
        load.jobs[attempt.ticket] = job
        return self._count(load, job, attempt, 1)

    def release(self, load: Load, job: Job, attempt: Attempt) -> bool:
        if attempt.suspensions and self._count_suspension(load, job, attempt, -1):
            return False
        del load.jobs[attempt.ticket]
        return self._count(load, job, attempt, -1)

    def _count_suspension(self, load: Load, job: Job, attempt: Attempt, sign: int) -> bool:
        """True if that is all that it holds."""
        if not (current := attempt.suspension):
            return False
        indexes, is_suspended = [self.in_suspension], attempt.is_suspended
        load.host.memory += sign * (current.host_memory + is_suspended * job.work.host_memory)
        if is_suspended:
            indexes.append(load.suspended)
        if current.claims:
            indexes.append(load.claims)
            load.host.claimed_cpus += sign * attempt.placed.cpus
            self._count_yielding(job, sign)
        elif is_suspended and attempt.should_resume:
            indexes.append(self.unclaimed)
        for index in indexes:
            index.update({attempt.ticket: job}) if sign > 0 else index.pop(attempt.ticket)
        self._host_changed(load.host, freed=True)
        self.shaken = True
        return is_suspended

    def _count(self, load: Load, job: Job, attempt: Attempt, sign: int) -> bool:
        placed, work = attempt.placed, job.work
        hold, host_memory = placed.hold, work.host_memory
        if hold == "share":
            load.memory_held += sign * work.memory
            if (reservation := load.reservation) and attempt.ticket > reservation.made.seq:
                reservation.filled += sign * work.memory
        elif hold == "whole":
            load.whole += sign
            if placed.cost:
                load.short += sign
                load.cost += sign * placed.cost
        elif route := placed.route:
            if sign < 0:
                self.freed.add(load)
            is_engines, is_tenants = self._count_turn(load, job, route, sign)
            if not is_engines:
                return is_tenants
            load.memory_held += sign * route.plan.memory
            host_memory = route.plan.host_memory
        elif hold != "host":
            load.readings += sign * (hold == "reader")
            return False
        load.cls.stale.add(load)
        if sign < 0:
            self.freed.add(load)
        if work.preemptible:
            load.preemptible += sign
            self._count_yielding(job, sign)
        if work.service or work.terms:
            load.lasting += sign
            self.shaken = True
        if placed.cpus or host_memory:
            load.host.cpus += sign * placed.cpus
            load.host.memory += sign * host_memory
            self._host_changed(load.host, sign < 0)
        return True

    def _count_turn(self, load: Load, job: Job, route: Route, sign: int) -> tuple[bool, bool]:
        """Whether it is its engine's first or was its last, and whether its tenant's there."""
        use = load.engines.setdefault(route.engine, EngineUse())
        use.turns += sign
        if own := use.tenants.pop(job.work.tenant, 0) + sign:
            use.tenants[job.work.tenant] = own
        load.backlog += sign * route.charge
        for block in job.text.prompt.blocks if job.text and job.text.prompt else ():
            if count := use.blocks.pop(block, 0) + sign:
                use.blocks[block] = count
        if not use.turns:
            del load.engines[route.engine]
        self.index_engine(load, route.engine)
        return use.turns == (sign > 0), own == (sign > 0)

    def index_engine(self, load: Load, engine: str) -> None:
        names = self.engines.setdefault(engine, set())
        if load.name in self.loads and (engine in load.engines or engine in load.worker.engines):
            names.add(load.name)
        else:
            names.discard(load.name)
        if not names:
            del self.engines[engine]
