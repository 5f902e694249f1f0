"""A connection together with one set of options: what a client or a session submits through."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from moorage.client.connection.gathering import Repetition
from moorage.client.connection.io_thread import ClientConnection
from moorage.client.jobs.build_request import Packer
from moorage.client.jobs.cluster_needs import sized
from moorage.client.jobs.job import Job
from moorage.client.jobs.launch import Launch
from moorage.client.jobs.options import Options
from moorage.client.jobs.shutdown import Lifetime
from moorage.client.jobs.turn import Turn
from moorage.errors import ClientClosed
from moorage_protocol.errors import KeyConflict
from moorage_protocol.format.values import read_text
from moorage_protocol.model.id_ranges import LENGTH
from moorage_protocol.model.views import JobInfo
from moorage_protocol.wire import messages as m

_CLASSES: dict[str, type[Job[Any]]] = {"turn": Turn, "kernel": Launch}


class Sender:
    def __init__(
        self, connection: ClientConnection, lifetime: Lifetime, tenant: str, options: Options
    ) -> None:
        self.connection, self.options = connection, options
        self._lifetime, self._tenant = lifetime, tenant
        self.packer = Packer(connection, tenant, options)

    def using(self, options: Options) -> "Sender":
        return Sender(self.connection, self._lifetime, self._tenant, options)

    def changed(self, given: Mapping[str, object]) -> "Sender":
        options = self.options.changed(given)
        if options.needs.gpu_share:
            options = dataclasses.replace(options, needs=sized(options.needs, self.connection))
        if {"after", "after_any", "inputs"} & given.keys():
            inputs = [(name, self._whole(job)) for name, job in options.inputs]
            options = dataclasses.replace(
                options,
                after=tuple(map(self._whole, options.after)),
                after_any=tuple(map(self._whole, options.after_any)),
                inputs=tuple((name or job.encode(), job) for name, job in inputs),
            )
        return self.using(options)

    def _whole(self, job_id: str) -> str:
        return job_id if len(job_id) == LENGTH else self.info(job_id).id

    def info(self, job_id: str, session: bool = False) -> JobInfo:
        return self.connection.ask(m.GetJob(read_text(job_id, "job id"), session)).jobs[0]

    def send(self, submit: m.Submit | Repetition) -> Job[Any]:
        if not self._lifetime.accepting:
            raise ClientClosed("cannot submit after the client was shut down")
        if isinstance(submit, Repetition):
            job = self._new_job("", submit.template.work.name, "", True)
            self.connection.post_job(submit, job)
            return job
        work = submit.work
        needs = self.packer.needs_of(work)
        kind = "kernel" if needs.kernel else work.kind
        job = self._new_job(work.id, work.name, kind, not (work.service or work.terms))
        # Only the coordinator knows which job a key names. A `map` need not know yet.
        asks = submit.key is not None and not submit.key.until_success
        self.connection.post(
            self.connection.protocol.submit, submit, needs, job, in_stream=not asks
        )
        if asks and not job.accepted() and isinstance(failure := job.exception(), KeyConflict):
            raise failure
        return job

    def follow(self, info: JobInfo) -> Job[Any]:
        job = self._new_job(info.id, info.name, info.kind, awaited=False)
        job._accepted = info.state != "refused"
        self.connection.post(self.connection.protocol.watch, job)
        return job

    def _new_job(self, job_id: str, name: str, kind: str, awaited: bool) -> Job[Any]:
        job: Job[Any] = _CLASSES.get(kind, Job)(self.connection, job_id, name, awaited)
        if self._lifetime.jobs is not None:
            self._lifetime.jobs.add(job)
        return job
