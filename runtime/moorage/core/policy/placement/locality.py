"""Starting a job where its large inputs are. Each choice replaces one that was just as possible."""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage.core.policy.eligibility import could_hold, fits, is_usable, preference
from moorage.core.policy.placement import short_jobs
from moorage.core.state.caches import PASSES
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import Job
from moorage.core.state.worker_index import Load
from moorage_protocol.model import input_names
from moorage_protocol.model.events import Placed

MOST_HOLDERS, MOST_CANDIDATES = 64, 256
"""How many workers are looked at for one input, and for one job."""
_FREE_CHOICES = ("idle", "best_fit", "host")
"""The rules under which nothing ties a job to its worker."""


def cached_bytes(load: Load, names: set[str]) -> int:
    cached = load.worker.cached
    return sum(cached[name] for name in cached.keys() & names) if cached else 0


def holders(cluster: Cluster, job: Job, names: set[str]) -> Iterator[Load]:
    """Some of those that have any of these inputs, beginning with the largest."""
    index, loads, seen = cluster.caches.holders, cluster.fleet.loads, set[str]()

    def size(name: str) -> int:
        return (loads[index[name][0]].worker.cached or {})[name]

    for name in sorted(filter(index.__contains__, names), key=lambda name: (-size(name), name)):
        have = index[name]
        # Each job starts at another one, so that none of many holders is always overlooked.
        first = job.seq * MOST_HOLDERS if len(have) > MOST_HOLDERS else 0
        for at in range(first, first + min(len(have), MOST_HOLDERS)):
            if (worker := have[at % len(have)]) not in seen:
                seen.add(worker)
                yield loads[worker]
        if len(seen) >= MOST_CANDIDATES:
            return


def may_run(cluster: Cluster, job: Job, load: Load) -> bool:
    """Once it has room, as far as the worker goes."""
    if not load.worker.takes_work or load.name == job.avoid:
        return False
    is_granted = cluster.state.verdicts[job.work.needs].get(load.cls.digest) == ()
    return is_granted and could_hold(cluster, job, load.cls)


def _is_as_good(cluster: Cluster, job: Job, placed: Placed, load: Load, usual: Load) -> bool:
    if load.whole and placed.hold != "host":  # As nearly all are, in a busy cluster.
        return False
    if load.reservation or load.claims or not may_run(cluster, job, load):
        return False
    needs = cluster.state.needs[job.work.needs]
    if preference(needs, load.cls)[:-1] != preference(needs, usual.cls)[:-1]:
        return False
    if placed.hold == "whole":
        has_less = load.worker.available * 16 < usual.worker.available * 15
        if has_less or not is_usable(load) or (load.worker.engines and not usual.worker.engines):
            return False
    elif placed.hold == "share" and usual.memory_held and not load.memory_held:
        return False  # An idle device is worth more to a job that needs all of one.
    return fits(cluster, job, load)


def nearest(cluster: Cluster, job: Job, placed: Placed) -> Placed:
    """On the worker with most of its inputs, of those that are as good as the one in `placed`."""
    if placed.rule not in _FREE_CHOICES:
        return placed
    names, usual = input_names.of_work(job.work), cluster.fleet.loads[placed.workers[0]]
    best, most = usual, cached_bytes(usual, names)
    # A job that has been waiting can start only where something has changed.
    is_open = cluster.queue.woken or len(cluster.fleet.freed) > 1
    for load in holders(cluster, job, names) if is_open else ():
        if (size := cached_bytes(load, names)) > most and _is_as_good(
            cluster, job, placed, load, usual
        ):
            best, most = load, size
    if not most:
        return placed
    return replace(placed, workers=(best.name,), report=best.cls.digest, rule="inputs", cached=most)


def are_alike(job: Job, other: Job) -> bool:
    """Whether one can start wherever the other can, and only their age orders them."""
    one, two = job.work, other.work
    return (
        (one.tenant, one.priority, one.needs) == (two.tenant, two.priority, two.needs)
        and (one.memory, one.cpus, one.host_memory) == (two.memory, two.cpus, two.host_memory)
        and job.avoid == other.avoid
    )


def prefetched(cluster: Cluster, job: Job, placed: Placed) -> Placed:
    """A job that the worker has fetched for, in place of a like one that another has fetched for.

    Workers seldom come free in the order of the queue, so nearly all that they fetch would be in
    vain without this.
    """
    own, loads = cluster.state.prefetches.get(job.work.id), cluster.fleet.loads
    load = loads[placed.workers[0]]
    fetching = cluster.caches.fetching.get(load.name, ())
    if not own or own.worker == load.name:
        return placed
    if sum(seq > own.seq for seq in load.worker.passes) >= PASSES * len(fetching):
        return placed
    if placed.rule not in (*_FREE_CHOICES, "inputs") or job.reservations or load.reservation:
        return placed
    if placed.cached and placed.cached >= cached_bytes(
        loads[own.worker], input_names.of_work(job.work)
    ):
        return placed  # As when they share their inputs.
    for other in fetching:
        if are_alike(job, other) and not other.reservations:
            return replace(
                placed,
                job=other.work.id,
                attempt=other.counted + 1,
                rule="prefetched",
                cost=short_jobs.cost(cluster, other) if placed.hold == "whole" else 0,
                cached=cached_bytes(load, input_names.of_work(other.work)),
            )
    return placed
