"""Which outside engine serves a model that the native one does not."""

from collections import Counter

from msgspec.structs import replace

from moorage.core.policy import engine_sizing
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
from moorage_protocol.model.inference import NATIVE, Model, Serving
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


def gang_between(cluster: Cluster) -> tuple[int, int]:
    """The room on the largest GPU, and in the largest gang that could serve safetensors."""
    one = several = 0
    for cls in cluster.known.classes.values():
        device, offers = cls.report.device, cls.report.engines
        context = engine_sizing.CONTEXT * engine_sizing.is_real_gpu(device)
        one = max(one, (device.memory - context) * device.gpu)
        if device.gpu and any(offer.splits and offer.format == "safetensors" for offer in offers):
            most = _most_on_a_host(cluster, cls)
            gpus = max(count for count in GPU_COUNTS if count <= most)
            several = max(several, gpus * (device.memory * GANG_PERCENT // 100 - context))
    return one, several


def _fewest_gpus(
    cluster: Cluster, model: Model, serving: Serving, cls: WorkerClass, offer: EngineOffer
) -> tuple[int, tuple[Miss, ...]]:
    """That would hold the model, and what such workers lack even so."""
    for gpus in GPU_COUNTS if offer.splits and cls.report.device.gpu else ():
        if not engine_sizing.shortfalls(model, replace(serving, gpus=gpus), cls.report):
            most = _most_on_a_host(cluster, cls) if gpus > 1 else 1
            return gpus, (Miss("gpus on one host", str(gpus), str(most)),) * (most < gpus)
    return 1, engine_sizing.shortfalls(model, replace(serving, gpus=1), cls.report)


def choose(cluster: Cluster, needs: Needs, model: Model, text: ChatState) -> tuple[Needs, Pairs]:
    """The needs with the first engine that meets them, and why those before it do not.

    Of those that do, one on a GPU comes first, and then one on fewer. If none does, it is the one
    that lacks least, so that the refusal says what to change.
    """
    needs, pin = needs.replace(**dict.fromkeys(_NATIVE_NEEDS)), model.pin
    features, asked = text.prompt.features if text.prompt else (), text.serving.engine

    def needing(name: str, gpus: int = 1) -> Needs:
        return needs.replace(engine=EngineNeed(name, pin.format, features, gpus))

    best: dict[str, tuple[tuple[int, int, bool, bool, int], str]] = {}
    for cls in sorted(cluster.known.classes.values(), key=lambda cls: preference(needs, cls)):
        for offer in cls.report.engines:
            if offer.format == pin.format and asked in ("", offer.name):
                gpus, short = _fewest_gpus(cluster, model, text.serving, cls, offer)
                misses = match(needing(offer.name), cls.report)
                rank = len(misses), len(short), *preference(needs, cls)[:2], gpus
                where = f"{gpus} GPUs" if gpus > 1 else "a CPU or a simulated GPU"
                why = str(next(iter((*misses, *short)), f"it would run on {where}"))
                if offer.name not in best or rank < best[offer.name][0]:
                    best[offer.name] = rank, why
    chosen = min(best, key=lambda name: best[name][0], default=asked or "any")
    before = list(best)[: list(best).index(chosen)] if best else []
    passed_over = (NATIVE, pin.not_native), *((name, best[name][1]) for name in before)
    return needing(chosen, best[chosen][0][-1] if best else 1), passed_over
