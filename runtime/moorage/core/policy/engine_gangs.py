"""Engines on several GPUs.

A gang of the kind `engine` holds those, and waits, counts and is billed like any other gang. The
coordinator submits it when turns wait for it. They reserve nothing, and go to its first worker.
"""

from moorage.core.policy import absences, engine_sizing
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage_protocol.model.work import Gang, Work, resident_key


def engine_work(cluster: Cluster, turn: Job) -> Work:
    """It has the turn's id and input, for want of its own."""
    text, asked = turn.text, turn.work
    assert text
    model, serving = cluster.state.models[text.model], text.serving
    classes = absences.capable(cluster, turn)
    plans = [engine_sizing.plan_for(model, serving, cls.report) for cls in classes]
    return Work(
        *(asked.id, asked.tenant, asked.submitter, resident_key(model.pin.name), text.engine),
        *(asked.input, asked.needs),
        memory=min((plan.memory for plan in plans), default=0),
        cpus=-(-serving.cpus // serving.gpus),
        host_memory=min((plan.host_memory for plan in plans), default=0) // serving.gpus,
        kind="engine",
        priority=asked.priority,
        wait=asked.wait,
        service=True,
        gang=Gang(serving.gpus, same_host=True, one_process=True, one_model=True),
    )


def standing_in(cluster: Cluster, job: Job) -> Job:
    """What must find room for a job to run: itself, or the gang that its engine would be given."""
    if job.text and job.text.model and job.text.serving.gpus > 1:
        return Job(engine_work(cluster, job), job.seq, job.time, "queued")
    return job


def waiting_turns(cluster: Cluster) -> dict[str, Job]:
    """By engine, the first."""
    heads = sorted((bucket.head for bucket in cluster.queue.all()), key=lambda job: -job.rank)
    return {job.text.engine: job for job in heads if job.text and job.text.is_split}
