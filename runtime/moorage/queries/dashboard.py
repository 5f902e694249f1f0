"""Answers for the dashboard. Each is one page or one slice, so that none delays other work."""

import itertools
from collections import Counter

from msgspec.structs import replace

from moorage.core.explain import model_view, queue_view, worker_view
from moorage.core.explain.jobs import job_info, worker_info
from moorage.core.state.cluster import Cluster
from moorage.queries import device_history, event_search, job_contents, job_search
from moorage.store.records import Records
from moorage_protocol.model import views as v
from moorage_protocol.wire import messages as m

_PAGE = 100
_CLASSES = 12
_FEW = 5


def _overview(cluster: Cluster, scope: str) -> v.Overview:
    loads = cluster.fleet.loads.values()
    classes = worker_view.ordered_classes(cluster)
    troubled = (load for load in loads if not load.worker.takes_work)
    restarting = (job for job in worker_view.restarting(cluster) if scope in ("", job.work.tenant))
    sessions = cluster.sessions.live.values()
    return v.Overview(
        jobs=worker_view.counts_of_tenant(cluster, scope)
        if scope
        else worker_view.unfinished_counts(cluster) | cluster.state.finished,
        sessions=sum(job.work.tenant == scope for job in sessions) if scope else len(sessions),
        workers=dict(Counter(map(worker_view.state_of, loads))),
        memory=worker_view.memory_use(loads),
        classes=_classes(cluster, 0),
        simulated=sum(len(cls.members) for cls in classes if cls.report.device.simulated),
        troubled=tuple(worker_view.worker_row(w, scope) for w in itertools.islice(troubled, _FEW)),
        restarting=tuple(job_info(cluster, job) for job in itertools.islice(restarting, _FEW)),
    )


def _classes(cluster: Cluster, offset: int) -> v.Classes:
    classes = worker_view.ordered_classes(cluster)
    shown = classes[offset : offset + _CLASSES]
    return v.Classes(tuple(worker_view.class_row(cluster, cls) for cls in shown), len(classes))


def _fleet(cluster: Cluster, asked: m.SurveyFleet, scope: str) -> v.FleetPage:
    loads, text = cluster.fleet.loads, asked.text.lower()
    names = sorted(
        name
        for name, load in loads.items()
        if asked.report in ("", load.cls.digest)
        and (not asked.state or asked.state == worker_view.state_of(load))
        and (
            not text
            or text in f"{name}\0{load.worker.offer.host}\0{load.cls.report.device.model}".lower()
            or text == load.worker.offer.gpu.lower()
        )
    )
    shown = names[asked.offset : asked.offset + min(asked.limit, _PAGE)]
    rows = tuple(worker_view.worker_row(loads[name], scope) for name in shown)
    return v.FleetPage(rows, tuple(names))


def _worker(cluster: Cluster, name: str, scope: str) -> v.WorkerDetail | None:
    if not (load := cluster.fleet.loads.get(name)):
        return None
    held = (job for job in load.attempts.values() if scope in ("", job.work.tenant))
    jobs = tuple(job_info(cluster, job) for job in itertools.islice(held, _PAGE))
    return v.WorkerDetail(worker_view.worker_row(load, scope), worker_info(load), jobs)


def _queue(cluster: Cluster, asked: m.SurveyQueue) -> v.QueuePage:
    queue = queue_view.SortedQueue(cluster, asked.tenant)
    rows = (
        v.QueueRow(
            job_info(cluster, job),
            job.work.priority,
            str(cluster.state.needs_of(job.work)),
            queue_view.obstacles(cluster, job),
        )
        for job in queue.page(asked.offset, min(asked.limit, _PAGE))
    )
    return v.QueuePage(tuple(rows), len(queue))


def _models(cluster: Cluster, offset: int, scope: str) -> v.Models:
    rows = model_view.loaded(cluster, scope)
    return v.Models(tuple(rows[offset : offset + _PAGE]), len(rows), model_view.engines(cluster))


def survey(records: Records, question: m.Survey, scope: str) -> v.Finding | None:
    """None if what it names does not exist. With a `scope`, no other tenant's job does."""
    cluster, state = records.cluster, records.cluster.state
    match question:
        case m.SurveyHead():
            return v.LogHead(records.head.log, records.head.seq, state.epoch, state.time, scope)
        case m.SurveyCluster():
            return _overview(cluster, scope)
        case m.SurveyFleet():
            return _fleet(cluster, question, scope)
        case m.SurveyWorker(name):
            return _worker(cluster, name, scope)
        case m.SurveyClasses(offset):
            return _classes(cluster, offset)
        case m.SurveyQueue(tenant):
            if scope and tenant not in ("", scope):
                return v.QueuePage((), 0)
            return _queue(cluster, replace(question, tenant=scope or tenant))
        case m.SurveyJobs(tenant=tenant):
            if scope and tenant not in ("", scope):
                return v.JobSlice((), 0)
            return job_search.search(records, replace(question, tenant=scope or tenant))
        case m.SurveyJob(job):
            return job_search.detail(records, job, scope)
        case m.SurveyContents(job):
            return job_contents.contents(records, job, scope)
        case m.SurveyModels(offset):
            return _models(cluster, offset, scope)
        case m.SurveyRunning(names):
            return device_history.running(records, names, scope)
        case m.SurveyHistory():
            return device_history.history(records, question, scope)
        case m.SurveyEvents(before, limit):
            return None if scope else event_search.events(records, before, min(limit, _PAGE))
        case m.SurveyEvent(seq):
            return None if scope else event_search.detail(records, seq)
