"""Events of chats, turns and engines."""

from msgspec.structs import replace

from moorage.core.state.cluster import Cluster
from moorage.core.state.records import ChatState, Inconsistent, Job
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.model import events as e
from moorage_protocol.model.inference import ALL_TENANTS, Serving
from moorage_protocol.record import Record, digest_of


class _EngineKey(Record, frozen=True):
    tenant: str
    model: str
    serving: Serving
    is_guest: bool = False
    needs: Needs | None = None
    """Of a split engine, whose one gang must suit all of its turns."""


def _key(job: Job, text: ChatState, outside: str = "", needs: Needs | None = None) -> str:
    serving = replace(text.serving, prompt_cache=True, engine=outside)
    serving = replace(serving, min_replicas=None, max_replicas=0, adds_replica=False)
    tenant = ALL_TENANTS if text.is_shared else job.work.tenant
    return digest_of(_EngineKey(tenant, text.model, serving, text.is_guest, needs))


def begin(cluster: Cluster, job: Job) -> None:
    """It is held back until its needs are negotiated. A turn is served as its chat is."""
    serving = job.work.serving or Serving()
    if (chat := cluster.state.jobs.get(job.work.session)) and chat.text:
        serving, asked = chat.text.serving, chat.work
        job.work = replace(
            job.work, wait=asked.wait, priority=asked.priority, resident=asked.resident
        )
    job.phase, job.text = "blocked", ChatState(replace(serving, gpus=1))


def on_read(cluster: Cluster, event: e.InputRead) -> None:
    state, job = cluster.state, cluster.current(event.job, event.ticket)
    cluster.end_attempt(job, event.ending)
    text, ending = job.text, event.ending
    if not text or job.attempts[-1].placed.hold != "reader" or event.model not in state.models:
        raise Inconsistent(f"job {event.job} was not being read, or its model is not defined")
    text.model = event.model
    if job.session and ending.checkpoint:
        job.session.built, job.session.active = True, state.time
        job.session.save(ending.checkpoint)
    elif not job.session and event.prompt and ending.payload:
        text.prompt, text.prepared = event.prompt, ending.payload
        text.is_shared, text.is_guest = event.is_shared, event.is_guest
        text.engine = _key(job, text)
    else:
        raise Inconsistent(f"the reading of {event.job} lacks its transcript or its prompt")


def on_negotiated(cluster: Cluster, job: Job, event: e.Negotiated) -> None:
    if (text := job.text) and (outside := (needs := cluster.state.needs[event.needs]).engine):
        text.passed_over, text.serving = event.passed_over, replace(text.serving, gpus=outside.gpus)
        of_workers = replace(needs, engine=None, output_observation=False)
        key = _key(job, text, outside.name, of_workers if outside.gpus > 1 else None)
        text.engine = text.engine and key


def on_engine(cluster: Cluster, event: e.EngineReported | e.EngineEnded) -> None:
    load = cluster.fleet.loads[event.worker]
    if isinstance(event, e.EngineEnded):
        del load.worker.engines[event.engine]
    else:
        blocks = load.worker.engines.setdefault(event.engine, set())
        blocks.difference_update(event.removed)
        blocks.update(event.added)
    cluster.fleet.index_engine(load, event.engine)
    load.cls.stale.add(load)
