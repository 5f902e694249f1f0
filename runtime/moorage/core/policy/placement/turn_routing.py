"""Where chats and turns go.

A turn goes where `loading + PREFILL_WEIGHT * prefill + backlog` is least. Each term is an estimate
in microseconds, made from logged facts alone.
"""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from moorage.core.policy import engine_sizing
from moorage.core.policy.eligibility import capable, fits, preference, replicas
from moorage.core.policy.quotas import UNLIMITED, Headroom
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import ChatState, Job
from moorage.core.state.worker_index import Load, WorkerClass
from moorage_protocol.model.events import Placed, Routing
from moorage_protocol.model.inference import ALL_TENANTS, VIRTUAL_DRIVER, Model, Prompt, Route

PREFILL_WEIGHT = 32
"""Prefill in the wrong place also evicts blocks that others would have reused."""
STARTING_US = 1_000_000
LOADING_BYTES = 2_000
"""Per microsecond, as are the next: 2 GB/s."""
CPU_BYTES = 20_000
CPU_BATCH, GPU_BATCH = 16, 128
"""How many tokens of a prompt take as long as one pass over the weights."""
DECODING_BATCH = 8
_LONGEST_US = 1 << 40
"""No estimate is more, so that their sums can be logged."""

_ORDERS: dict[Routing, Callable[[Route, Load], tuple[int, ...]]] = {
    "cost": lambda route, load: (route.cost, load.memory_held, load.vacancy[0]),
    "round_robin": lambda route, load: (),
    "least_loaded": lambda route, load: (load.backlog,),
    "longest_prefix": lambda route, load: (-route.cached, load.backlog),
}
"""Ties go to the worker whose last turn was longest ago, so that new prefixes fill every cache."""


def _cached(load: Load, engine: str, prompt: Prompt) -> int:
    reported = load.worker.engines.get(engine, ())
    coming = load.engines[engine].blocks if engine in load.engines else ()
    for count, block in enumerate(prompt.blocks):
        if block not in reported and block not in coming:
            return min(count * prompt.block_tokens, prompt.tokens)
    return min(len(prompt.blocks) * prompt.block_tokens, prompt.tokens)


def _shared(prompt: Prompt, engine: str, loads: list[Load]) -> list[int]:
    """For each block at the prompt's start, the tokens that are put down to other turns.

    A block that is used by n workers' worth of the running turns needs that many copies anyway, so
    this turn bears 1/(n + 1)**2 of a new one; unsquared, it spreads too slowly under a light load.
    It is their share that counts, not their number: under overload every prefix has many turns,
    and copying them all would empty the caches.
    """
    uses = [load.engines[engine] for load in loads if engine in load.engines]
    running, turns = [use.blocks for use in uses], 1 + sum(use.turns for use in uses)
    shared = []
    for block in prompt.blocks[: prompt.tokens // prompt.block_tokens]:
        if not (running := [blocks for blocks in running if block in blocks]):
            break
        demand = len(loads) * sum(blocks[block] for blocks in running)
        own = prompt.block_tokens * turns**2 // (demand + turns) ** 2
        shared.append(prompt.block_tokens - own)
    return shared


def _route(model: Model, text: ChatState, load: Load, shared: list[int]) -> Route:
    prompt, report = text.prompt, load.cls.report
    assert prompt
    device = report.device
    gpu = engine_sizing.is_real_gpu(device) or device.driver == VIRTUAL_DRIVER
    bandwidth = (gpu and device.profile.mem_bw_gbps * 1000) or CPU_BYTES
    step = engine_sizing.footprint_on(model, text.serving, device).step // bandwidth + 1
    cached = _cached(load, text.engine, prompt)
    warm = text.engine in load.worker.engines or text.engine in load.engines
    loading = 0 if warm else STARTING_US + model.stored // LOADING_BYTES
    missing, batch = prompt.tokens - cached, GPU_BATCH if gpu else CPU_BATCH
    prefill = (missing - sum(shared[cached // prompt.block_tokens :])) * step // batch
    decoding = min(prompt.max_tokens, engine_sizing.EXPECTED_TOKENS) * step // DECODING_BATCH
    charge = missing * step // batch + decoding
    loading, prefill, charge = (min(term, _LONGEST_US) for term in (loading, prefill, charge))
    return Route(
        text.engine,
        engine_sizing.plan_for(model, text.serving, report),
        cached,
        loading,
        prefill,
        load.backlog,
        cost=loading + PREFILL_WEIGHT * prefill + load.backlog,
        charge=charge,
    )


def _cold(cluster: Cluster, job: Job, cls: WorkerClass, warm: set[str]) -> Iterator[Load]:
    """Those with room, the least to evict first, up to one that has nothing else to do."""
    for _, name in cls.vacant if cls.with_room(0) else ():
        load = cluster.fleet.loads[name]
        if name not in warm and load.worker.takes_work and fits(cluster, job, load):
            yield load
            if not load.memory_held:
                return


def _among(cluster: Cluster, names: set[str], classes: list[WorkerClass]) -> list[Load]:
    digests = {cls.digest for cls in classes}
    loads = (cluster.fleet.loads[name] for name in names)
    return [load for load in loads if load.worker.takes_work and load.cls.digest in digests]


def _is_counted(job: Job, text: ChatState, load: Load) -> bool:
    """Whether its tenant's quota already holds its engine there."""
    return text.engine in load.engines and job.work.tenant in load.engines[text.engine].tenants


def _to_engine(
    cluster: Cluster, cause: int, job: Job, text: ChatState, left: Headroom
) -> Placed | None:
    classes, warm = capable(cluster, job), cluster.fleet.engines.get(text.engine, set())
    loads = [load for load in _among(cluster, warm, classes) if fits(cluster, job, load)]
    loads += (load for cls in classes for load in _cold(cluster, job, cls, warm))
    loads = [ld for ld in loads if _is_counted(job, text, ld) or left.admits(cluster, job, ld.cls)]
    if not loads:
        return None
    least, count = text.serving.min_replicas, len(replicas(cluster, text.engine))
    if text.serving.adds_replica and count < (least or 0):
        loads = [load for load in loads if load.name not in warm] or loads
    # As for any job, real devices come before simulated ones, and GPUs before CPUs.
    needs, model = cluster.state.needs[job.work.needs], cluster.state.models[text.model]
    tier = min(preference(needs, load.cls)[:2] for load in loads)
    loads = [load for load in loads if preference(needs, load.cls)[:2] == tier]
    assert text.prompt
    order, shared = _ORDERS[cluster.state.routing], _shared(text.prompt, text.engine, loads)
    offers = sorted(
        ((_route(model, text, load, shared), load) for load in loads),
        key=lambda offer: (order(*offer), offer[1].worker.routed, offer[1].name),
    )
    route, load = offers[0]
    if len(offers) > 1:
        route = replace(route, runner_up=(offers[1][1].name, offers[1][0].cost))
    if least is not None and count >= least and load.name not in warm:
        route = replace(route, is_extra=True)
    where, report, cpus = (load.name,), load.cls.digest, text.serving.cpus
    number = job.counted + 1
    return Placed(cause, job.work.id, number, where, report, "engine", "cost", cpus, route=route)


def _to_gang(cluster: Cluster, cause: int, job: Job, text: ChatState) -> Placed | None:
    if not (holder := cluster.engine_jobs.get(text.engine)) or holder.phase != "running":
        return None
    load = cluster.fleet.loads.get(holder.attempts[-1].placed.workers[0])
    if not (load and fits(cluster, job, load)):
        return None
    route = _route(cluster.state.models[text.model], text, load, [])
    route = replace(
        route, plan=replace(route.plan, memory=0, host_memory=0), engine_job=holder.work.id
    )
    where, number = (load.name,), job.counted + 1
    return Placed(cause, job.work.id, number, where, load.cls.digest, "engine", "cost", route=route)


def _to_reader(cluster: Cluster, cause: int, job: Job) -> Placed | None:
    """To a worker that has the model, whose tokenizer is likely to be loaded too, or else any."""
    work, classes = job.work, capable(cluster, job)
    residents = cluster.fleet.residents
    warm = {
        n for who in (work.tenant, ALL_TENANTS) for n in residents.get((who, work.resident), ())
    }
    loads = _among(cluster, warm, classes) or [
        cluster.fleet.loads[cls.hosts[0][1]] for cls in classes if cls.listed().hosts
    ]
    if not loads:
        return None
    load = min(loads, key=lambda load: (load.readings, load.name))
    where = (load.name,)
    return Placed(cause, work.id, job.counted + 1, where, load.cls.digest, "reader", "reader")


def choose(cluster: Cluster, cause: int, job: Job, left: Headroom = UNLIMITED) -> Placed | None:
    """If the job can be placed now."""
    assert job.text
    if job.text.is_split:
        return _to_gang(cluster, cause, job, job.text)
    if job.text.engine:
        return _to_engine(cluster, cause, job, job.text, left)
    return _to_reader(cluster, cause, job)
