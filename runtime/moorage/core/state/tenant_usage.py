"""What each tenant holds and has used: how events change that. Fair share goes by it."""

from moorage.core.state.buckets import Queue
from moorage.core.state.records import Attempt, Job, State, TenantUsage
from moorage_protocol.model.events import AllowanceSet
from moorage_protocol.model.tenants import OTHERS, Allowance
from moorage_protocol.model.work import Ending, Hold

WHOLE = 1000
"""A share is counted in thousandths of its device, so a millisecond of one is in microseconds."""
LEAST_COST_US = 100
"""A short job counts as no fewer microseconds than this."""
HALVING_MS = 86_400_000
PAUSE_MS = 1000
"""A tenant that has had nothing to run for longer than this is owed nothing."""
ROUNDS_OWED = 4
_MOST = 1 << 62
_USUAL = Allowance()


def amounts(job: Job, hold: Hold | None, memory: int, device: int) -> tuple[int, int]:
    """The thousandths and the bytes that count against a quota, where the device has `device`."""
    if hold == "whole":
        ranks = job.work.gang.size if job.work.gang else 1
        return ranks * WHOLE, ranks * device
    if hold == "share" or (hold == "engine" and memory):
        return memory * WHOLE // (device or 1) or 1, memory
    return 0, 0


def held(state: State, job: Job, attempt: Attempt) -> tuple[int, int]:
    placed = attempt.placed
    device = state.reports[placed.report].device.memory
    if placed.hold == "whole":
        return WHOLE * len(placed.workers), attempt.devices or device
    memory = placed.route.plan.memory if placed.route else job.work.memory
    return amounts(job, placed.hold, memory, device)


def reserved_by(job: Job) -> tuple[int, int]:
    made = job.reservations[0]
    return amounts(job, made.event.hold, made.event.memory, made.device)


def level(account: TenantUsage, now: int) -> int:
    """Its use so far, and that to be expected of what it holds, over its weight."""
    coming = account.gpus * (account.typical_ms or 1000) // 2
    used = account.used + account.rate * (now - account.since)
    return (used + coming) // account.allowance.weight


class Accounts:
    def __init__(self, state: State, queue: Queue) -> None:
        self._state, self._queue = state, queue
        self.brief = {tenant for tenant, account in state.accounts.items() if account.short}
        """The tenants that have short jobs at workers."""

    def open(self, tenant: str) -> TenantUsage:
        if (account := self._state.accounts.get(tenant)) is None:
            account = self._state.accounts[tenant] = TenantUsage(_USUAL, self._state.time)
            self._allow(tenant, account)
        return account

    def allowance_of(self, tenant: str) -> Allowance:
        given = self._state.allowances
        chosen = given.get(tenant) or given.get(OTHERS)
        return (chosen and chosen.allowance) or _USUAL

    def _allow(self, tenant: str, account: TenantUsage) -> None:
        if (allowance := self.allowance_of(tenant)) != account.allowance:
            # What it used, or could not, under other terms says nothing of its share now.
            self._accrue(account)
            account.allowance = allowance
            account.limited = allowance.gpus is not None or allowance.memory is not None
            account.used = min(self._floor(tenant) * allowance.weight, _MOST)
            self._queue.wake(tenant)

    def set(self, event: AllowanceSet) -> None:
        if event.allowance:
            self._state.allowances[event.tenant] = event
        else:
            self._state.allowances.pop(event.tenant, None)
        for tenant, account in sorted(self._state.accounts.items()):
            self._allow(tenant, account)

    def _accrue(self, account: TenantUsage) -> None:
        state = self._state
        account.used += account.rate * (state.time - account.since)
        account.since = state.time
        if (reached := account.used // account.allowance.weight) > state.highest_level:
            state.highest_level = reached

    def _floor(self, tenant: str) -> int:
        """The level of the tenants that wait. One that a quota holds back may lag far behind."""
        state, free, limited = self._state, list[int](), list[int]()
        for other in self._queue.tenants:
            if other != tenant and (account := state.accounts.get(other)):
                used = account.used + account.rate * (state.time - account.since)
                (limited if account.limited else free).append(used // account.allowance.weight)
        return min(free) if free else max(limited) if limited else state.highest_level

    def join_queue(self, tenant: str, account: TenantUsage) -> None:
        """A tenant earns no credit for the time in which it wanted nothing."""
        state = self._state
        if account.since != state.time:
            self._accrue(account)
        if account.short or (account.active and state.time - account.active < PAUSE_MS):
            return
        floor = self._floor(tenant) if self._queue.tenants else state.highest_level
        if (used := floor * account.allowance.weight) > account.used:
            account.used = min(used, _MOST)

    def halve(self) -> None:
        state = self._state
        for account in state.accounts.values():
            self._accrue(account)
        for account in state.accounts.values():
            account.used //= 2
        state.highest_level //= 2
        state.halving = state.time + HALVING_MS

    def count_reservation(self, job: Job, sign: int) -> None:
        """A reservation counts as held, so that the quota has room when the workers do."""
        account, (gpus, memory) = self._state.accounts[job.work.tenant], reserved_by(job)
        account.gpus += sign * gpus
        account.memory += sign * memory

    def count_claim(self, job: Job, sign: int) -> None:
        """A suspended job's claim counts as a reservation does."""
        account = self._state.accounts[job.work.tenant]
        gpus, memory = held(self._state, job, job.attempts[-1])
        account.gpus += sign * gpus
        account.memory += sign * memory
        if account.limited:
            self._queue.wake(job.work.tenant)

    def spare(self, job: Job) -> None:
        state, account = self._state, self._state.accounts[job.work.tenant]
        recent = state.time - state.reserve_after_ms
        account.spared = {needs: time for needs, time in account.spared.items() if time > recent}
        account.spared[job.work.needs] = state.time

    def begin(self, account: TenantUsage, job: Job, attempt: Attempt) -> None:
        """An attempt, or a tenant's first turn in an engine."""
        state, placed, work = self._state, attempt.placed, job.work
        gpus, memory = held(state, job, attempt)
        if account.since != state.time:
            self._accrue(account)
        if state.time - account.bounded >= PAUSE_MS:
            self._bound_debts(account)
        if placed.rule != "ahead":
            account.gpus += gpus
            account.memory += memory
        else:
            account.ahead += 1
        if placed.cost:  # Short jobs overlap while they are queued ahead, so go by their own time.
            account.used += placed.cost
            account.short += 1
            self.brief.add(work.tenant)
        else:
            account.rate += gpus
        if work.terms or work.service:
            account.lasting = account.lasting[0] + gpus, account.lasting[1] + memory

    def _bound_debts(self, served: TenantUsage) -> None:
        """Tenants that are passed for long cannot use what they are offered, and are owed no more.

        They rise together, since among themselves they may compete for other devices.
        """
        state = self._state
        served.bounded = state.time
        round_us = max(served.gpus, WHOLE) * max(
            served.typical_ms, state.reserve_after_ms, PAUSE_MS
        )
        floor = (served.used - ROUNDS_OWED * round_us) // served.allowance.weight
        waiting = [state.accounts[tenant] for tenant in self._queue.tenants if tenant]
        for account in waiting:
            self._accrue(account)
        if behind := [each for each in waiting if each.used // each.allowance.weight < floor]:
            rise = floor - max(each.used // each.allowance.weight for each in behind)
            for account in behind:
                account.used = min(account.used + rise * account.allowance.weight, _MOST)

    def end(self, job: Job, attempt: Attempt, ending: Ending) -> None:
        state, placed, work = self._state, attempt.placed, job.work
        account, ms = state.accounts[work.tenant], attempt.ms_run(state.time)
        gpus, memory = held(state, job, attempt)
        ran, account.active = ending.status != "returned", state.time
        if placed.rule != "ahead":
            account.gpus -= gpus
            account.memory -= memory
        else:
            account.ahead -= 1
        if placed.cost:
            spent, ms = min(max(ending.micros, LEAST_COST_US), 1 << 40) * ran, ending.micros // 1000
            account.used += spent - placed.cost
            account.short -= 1
            if not account.short:
                self.brief.remove(work.tenant)
        self._accrue(account)
        if not placed.cost:
            account.rate -= gpus
        if work.terms or work.service:
            account.lasting = account.lasting[0] - gpus, account.lasting[1] - memory
        elif ran:
            typical = account.typical_ms or ms
            account.typical_ms = typical + (ms - typical) // 8 or 1
        if account.limited:
            self._queue.wake(work.tenant)
