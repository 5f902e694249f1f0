"""Events of workers."""

from msgspec.structs import replace

from moorage.core.state import worker_faults
from moorage.core.state.apply import pools
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Absent, Inconsistent, Worker
from moorage_protocol.model import events as e


def _replace(cluster: Cluster, worker: Worker) -> None:
    before = cluster.state.workers.get(worker.offer.name)
    known = worker.offer.report in cluster.fleet.classes
    cluster.state.workers[worker.offer.name] = worker
    cluster.fleet.replace(worker, cluster.state.reports[worker.offer.report])
    cluster.granted.clear()
    if not known or (before and before.offer.report != worker.offer.report):
        cluster.queue.wake()  # The classes decide what a job may use.


def on_admitted(cluster: Cluster, event: e.WorkerAdmitted) -> None:
    worker = Worker(event.offer, "present", event.offer.available)
    before = cluster.state.workers.get(event.offer.name)
    if before and before.cached is not None:
        cluster.caches.forget(event.offer.name)
    if before and before.offer.node == event.offer.node:
        worker.drained, worker.quarantine = before.drained, before.quarantine
        worker.faults, worker.strikes, worker.spell = before.faults, before.strikes, before.spell
    worker.quarantine = cluster.state.quarantined.pop(event.offer.name, worker.quarantine)
    cluster.state.absent.pop(event.offer.name, None)
    cluster.known_cache = None
    if event.offer.node in cluster.state.nodes:  # A reader of the fleet alone has none.
        pools.join(cluster, worker)
    _replace(cluster, worker)


def on_drain(cluster: Cluster, event: e.DrainRequested) -> None:
    load = cluster.fleet.loads[event.worker]
    node = cluster.state.nodes.get(load.worker.offer.node)
    is_given_back = bool(load.worker.offer.node) and not (node and node.is_wanted)
    load.worker.drained = not event.undo or is_given_back
    if event.undo:
        load.worker.quarantine = ""
        worker_faults.forgive(load.worker)
    cluster.fleet.changed(load)


def on_quarantined(cluster: Cluster, event: e.Quarantined) -> None:
    load = cluster.fleet.loads[event.worker]
    load.worker.quarantine = event.reason
    cluster.fleet.changed(load)


def on_leaving(cluster: Cluster, event: e.WorkerLeaving | e.WorkerGone) -> None:
    load = cluster.fleet.loads[event.worker]
    load.worker.phase = "away" if isinstance(event, e.WorkerGone) else "leaving"
    cluster.fleet.changed(load)


def on_overdue(cluster: Cluster, event: e.WorkerOverdue) -> None:
    if cluster.state.workers[event.worker].phase != "away":
        raise Inconsistent(f"worker {event.worker} is not away")
    cluster.fleet.remove(event.worker)
    cluster.granted.clear()
    cluster.queue.wake()
    state, worker = cluster.state, cluster.state.workers.pop(event.worker)
    if worker.offer.node:  # Nothing waits for it: its pool can start another.
        cluster.known_cache = None
        state.purged.pop(event.worker, None)
        gangs = (bucket for bucket in cluster.queue.all() if bucket.head.work.gang)
        cluster.review_waiting(job for bucket in gangs for job in bucket.jobs.values())
        return
    if worker.quarantine:
        state.quarantined[event.worker] = worker.quarantine
    state.absent[event.worker], cluster.known_cache = Absent(worker.offer, state.time), None
    if len(state.absent) > state.parameters.absent_kept:
        del state.absent[next(iter(state.absent))]


def on_retired(cluster: Cluster, event: e.WorkersRetired) -> None:
    state, cluster.known_cache = cluster.state, None
    cluster.queue.wake()  # A gang may now take CPU workers.
    for name in event.workers:
        del state.absent[name]
        state.quarantined.pop(name, None)
        state.purged.pop(name, None)
    if event.by:
        cluster.review_waiting()


def on_memory(cluster: Cluster, event: e.MemoryChanged) -> None:
    old = cluster.state.workers[event.worker]
    _replace(cluster, replace(old, available=event.available, residents=event.residents))


def on_cache_changed(cluster: Cluster, event: e.CacheChanged) -> None:
    if cluster.state.workers[event.worker].phase != "present":
        raise Inconsistent(f"worker {event.worker} is not present")
    cluster.caches.change(event)


def on_prefetch_ordered(cluster: Cluster, event: e.PrefetchOrdered) -> None:
    cluster.caches.order(cluster.state.jobs[event.job], event.worker)


def on_purged(cluster: Cluster, event: e.WorkerPurged) -> None:
    cluster.state.purged[event.worker] = event.through
