"""Submitting the jobs that hold the GPUs of split engines, and cancelling those not wanted."""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage.core.policy import engine_gangs
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage_protocol.ids import new_id
from moorage_protocol.model import events as e
from moorage_protocol.payloads.payload_store import PayloadFiles


def concerns(job: Job) -> bool:
    """Whether something may be due, when this job has been queued or has finished."""
    return job.work.kind == "engine" or bool(job.text and job.text.needs_holder)


def due(cluster: Cluster) -> Iterator[tuple[e.Event, bytes | None]]:
    """Each fact with its payload. Record it before taking the next."""
    turns = engine_gangs.waiting_turns(cluster)
    for engine, holder in list(cluster.engine_holders.items()):
        if holder.phase == "queued" and engine not in turns:
            yield e.CancelRequested(holder.work.id, holder.work.submitter), None
    for engine, turn in turns.items():
        if engine not in cluster.engine_holders and turn.phase == "queued":
            ref, data = PayloadFiles.inline([b""])
            work = replace(
                engine_gangs.holder_work(cluster, turn), id=new_id(), input=ref, wait=True
            )
            yield e.JobSubmitted(work), data
