"""What workers last said of their running attempts. None of it is logged."""

from msgspec.structs import replace

from moorage.coordinator.peers.readings import Readings
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job, state_of
from moorage_protocol.model.usage import Activity, total
from moorage_protocol.model.views import ActiveJob, JobDetail, JobInfo

_PLOTTED_RANKS = 8


class Activities:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_worker: dict[str, dict[int, Activity]] = {}
        self._readings = Readings()

    def note(self, worker: str, attempts: tuple[Activity, ...]) -> None:
        self._by_worker[worker] = {each.ticket: each for each in attempts}
        load = self._cluster.fleet.loads.get(worker)
        for ticket, activity in self._by_worker[worker].items():
            if load and (ticket in load.jobs or ticket in load.suspended):
                self._readings.add(worker, self._cluster.state.time, activity)

    def note_use(self, worker: str, ticket: int) -> None:
        """Until its worker's next word, it does not count as unused."""
        if known := self._by_worker.get(worker, {}).get(ticket):
            self._by_worker[worker][ticket] = replace(known, unused_seconds=0)

    def unused(self) -> tuple[str, ...]:
        """The jobs that have been for as long as their tenants' terms allow."""
        found, accounts = set[str](), self._cluster.state.accounts
        for name, activities in self._by_worker.items():
            load = self._cluster.fleet.loads.get(name)
            for ticket, activity in activities.items():
                if load and activity.unused_seconds and (job := load.jobs.get(ticket)):
                    most = accounts[job.work.tenant].allowance.suspend_idle_ms
                    found.update(
                        [job.work.id] * bool(most and activity.unused_seconds >= most / 1e3)
                    )
        return tuple(sorted(found))

    def forget(self, worker: str) -> None:
        self._by_worker.pop(worker, None)

    def of(self, job: Job) -> dict[str, Activity]:
        """By worker."""
        if job.phase != "running":
            return {}
        attempt = job.attempts[-1]
        found = (
            (n, self._by_worker.get(n, {}).get(attempt.ticket)) for n in attempt.placed.workers
        )
        return {name: activity for name, activity in found if activity}

    def added_to(self, info: JobInfo) -> JobInfo:
        job = self._cluster.state.jobs.get(info.id)
        usage = job and total([each.usage for each in self.of(job).values()])
        return replace(info, usage=usage) if usage else info

    def with_readings(self, found: JobDetail) -> JobDetail:
        if not ((why := found.explanation).attempts and why.job):
            return found
        last = why.attempts[-1]
        ranks = (self._readings.of(last.ticket, name) for name in last.workers[:_PLOTTED_RANKS])
        why = replace(why, job=self.added_to(why.job))
        return replace(found, explanation=why, readings=tuple(ranks))

    def rows(self, scope: str) -> tuple[ActiveJob, ...]:
        """Of one tenant, if there is a `scope`."""
        rows, now = [], self._cluster.state.time
        for name, activities in sorted(self._by_worker.items()):
            load = self._cluster.fleet.loads.get(name)
            for ticket, activity in activities.items():
                job = load and (load.jobs.get(ticket) or load.suspended.get(ticket))
                if load and job and scope in ("", job.work.tenant):
                    work, attempt, device = job.work, job.attempts[-1], load.cls.report.device
                    names = work.id, work.name, work.tenant, work.submitter, name
                    has_gpu = device.gpu and attempt.placed.hold != "host"
                    holds = has_gpu and not attempt.is_suspended, device.simulated
                    seconds = attempt.ms_run(now) / 1000
                    rows.append(ActiveJob(*names, *holds, seconds, activity, state_of(job)))
        return tuple(rows)
