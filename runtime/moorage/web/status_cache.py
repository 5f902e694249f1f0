"""How the cluster stands, asked rarely enough that pollers cost the coordinator little."""

import math
from typing import NamedTuple

import trio

from moorage.web.cluster_source import ClusterSource
from moorage_protocol.errors import Error
from moorage_protocol.model.views import ActiveJob, Status, TenantInfo, WorkerInfo
from moorage_protocol.wire import messages as m

_FRESH_SECONDS = 1.0
_DUTY = 20
"""An answer is kept this many times as long as it took, up to the next figure's seconds."""
_STALEST_SECONDS = 10.0


class Count(NamedTuple):
    status: Status
    workers: tuple[WorkerInfo, ...]
    tenants: tuple[TenantInfo, ...]
    active: tuple[ActiveJob, ...] = ()


class _Shared:
    """One question at a time, whose answer serves all who ask soon after."""

    def __init__(self, cluster: ClusterSource, question: m.Question) -> None:
        self._cluster, self._question = cluster, question
        self._lock = trio.Lock()
        self._answer: m.Answer | None = None
        self._expires = -math.inf

    async def get(self) -> m.Answer | None:
        async with self._lock:
            if (began := trio.current_time()) >= self._expires:
                try:
                    self._answer = await self._cluster.ask(self._question)
                    keep = min(_DUTY * (trio.current_time() - began), _STALEST_SECONDS)
                except Error:
                    self._answer, keep = None, 0
                self._expires = trio.current_time() + max(keep, _FRESH_SECONDS)
            return self._answer


class StatusCache:
    """Its answers are None while no coordinator answers."""

    def __init__(self, cluster: ClusterSource) -> None:
        self.cluster = cluster
        self._status = _Shared(cluster, m.GetStatus())
        self._workers = _Shared(cluster, m.GetWorkers())
        self._tenants = _Shared(cluster, m.GetTenants())
        self._activity = _Shared(cluster, m.GetActivity())

    async def status(self) -> Status | None:
        answer = await self._status.get() if self.cluster.live else None
        return answer.status if answer else None

    async def active(self) -> tuple[ActiveJob, ...]:
        answer = await self._activity.get() if self.cluster.live else None
        return answer.active if answer else ()

    async def count(self) -> Count | None:
        if (
            (status := await self.status())
            and (workers := await self._workers.get())
            and (tenants := await self._tenants.get())
            and (activity := await self._activity.get())
        ):
            return Count(status, workers.workers, tenants.tenants, activity.active)
        return None
