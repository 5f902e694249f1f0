"""Which outside engine serves a model that the native one does not."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.policy import engine_sizing
from moorage.core.policy.absences import is_here
from moorage.core.policy.eligibility import preference
from moorage.core.state.cluster import Cluster
from moorage.core.state.records import ChatState
from moorage.core.state.worker_index import WorkerClass
from moorage_protocol.capabilities.engine_offers import (
    GANG_PERCENT,
    GPU_COUNTS,
    EngineNeed,
    EngineOffer,
)
from moorage_protocol.capabilities.matching import match
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import Miss
from moorage_protocol.model.inference import NATIVE, GpuRoom, Model, Serving
from moorage_protocol.record import Pairs

_NATIVE_NEEDS = (
    *("weight_residencies", "state_residencies"),
    *("prompt_cache", "persistent_cache", "exact_completion"),
)


def formats(cluster: Cluster) -> tuple[str, ...]:
    reports = (cls.report for cls in cluster.known.classes.values())
    return tuple(sorted({offer.format for report in reports for offer in report.engines}))


def _most_on_a_host(cluster: Cluster, cls: WorkerClass) -> int:
    return max(
        Counter(cluster.known.loads[name].worker.offer.host for name in cls.members).values()
    )


def gpu_room(cluster: Cluster) -> GpuRoom:
    one, several, direct = 0, 0, tuple[str, ...]()
    for cls in cluster.known.classes.values():
        device, offers = cls.report.device, cls.report.engines
        context = engine_sizing.CONTEXT * engine_sizing.is_real_gpu(device)
        if device.gpu and device.memory - context > one:
            one, direct = device.memory - context, engine_sizing.direct_dtypes(device)
        if device.gpu and any(offer.splits and offer.format == "safetensors" for offer in offers):
            most = _most_on_a_host(cluster, cls)
            gpus = max(count for count in GPU_COUNTS if count <= most)
            several = max(several, gpus * (device.memory * GANG_PERCENT // 100 - context))
    return GpuRoom(one, several, direct)


def _fewest_gpus(
    cluster: Cluster, model: Model, serving: Serving, cls: WorkerClass, offer: EngineOffer
) -> tuple[int, tuple[Miss, ...]]:
    """That would hold the model, and what such workers lack even so."""
    for gpus in GPU_COUNTS if offer.splits and cls.report.device.gpu else ():
        if not engine_sizing.shortfalls(model, replace(serving, gpus=gpus), cls.report):
            most = _most_on_a_host(cluster, cls) if gpus > 1 else 1
            return gpus, (Miss("gpus on one host", str(gpus), str(most)),) * (most < gpus)
    return 1, engine_sizing.shortfalls(model, replace(serving, gpus=1), cls.report)


class _Candidate(NamedTuple):
    misses: int
    shortfalls: int
    is_absent: bool
    tier: tuple[bool, bool]
    gpus: int
    need: Needs
    why_not: str


def _rank(found: _Candidate) -> tuple[int, int, bool, tuple[bool, bool], int]:
    return found.misses, found.shortfalls, found.is_absent, found.tier, found.gpus


def choose(cluster: Cluster, needs: Needs, model: Model, text: ChatState) -> tuple[Needs, Pairs]:
    """The needs with the first engine that meets them, and why those before it do not.

    Of those that do, one on a GPU comes first, and then one on fewer. If none does, it is the one
    that lacks least, so that the refusal says what to change.
    """
    needs, pin = needs.replace(**dict.fromkeys(_NATIVE_NEEDS)), model.pin
    features, asked = text.prompt.features if text.prompt else (), text.serving.engine

    def needing(name: str, gpus: int = 1) -> Needs:
        return needs.replace(engine=EngineNeed(name, pin.format, features, gpus))

    def candidate(cls: WorkerClass, offer: EngineOffer) -> _Candidate:
        gpus, short = _fewest_gpus(cluster, model, text.serving, cls, offer)
        need = needing(offer.name, gpus)
        misses, is_absent = (
            match(need, cls.report),
            not any(is_here(cluster, n) for n in cls.members),
        )
        # Another card may compute in another type, and so need more.
        need = need.replace(gpu_model=cls.report.device.model) if gpus > 1 and not misses else need
        where = f"{gpus} GPUs" if gpus > 1 else "a CPU or a simulated GPU"
        other = "its workers are away" if is_absent else f"it would run on {where}"
        why = str(next(iter((*misses, *short)), other))
        return _Candidate(
            len(misses), len(short), is_absent, preference(needs, cls)[:2], gpus, need, why
        )

    best: dict[str, _Candidate] = {}
    for cls in sorted(cluster.known.classes.values(), key=lambda cls: preference(needs, cls)):
        for offer in cls.report.engines:
            if offer.format == pin.format and asked in ("", offer.name):
                found = candidate(cls, offer)
                best[offer.name] = min(best.get(offer.name, found), found, key=_rank)
    chosen = min(best, key=lambda name: _rank(best[name]), default=asked or "any")
    before = list(best)[: list(best).index(chosen)] if best else []
    passed_over = (NATIVE, pin.not_native), *((name, best[name].why_not) for name in before)
    return best[chosen].need if best else needing(chosen), passed_over
