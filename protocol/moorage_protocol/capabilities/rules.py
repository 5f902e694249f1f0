"""One rule for each need, which fails closed.

The wording of a miss is logged and derived again by the audit, so a released rule's text is fixed.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from moorage_protocol.capabilities.card_names import words_naming
from moorage_protocol.capabilities.engine_features import BackendMechanismCapabilities
from moorage_protocol.capabilities.engine_offers import EngineNeed
from moorage_protocol.capabilities.kernel_program import target_of
from moorage_protocol.capabilities.worker_report import ISOLATION_LEVELS, Device, Report
from moorage_protocol.format.units import show_bytes
from moorage_protocol.record import Pairs, Record


class Miss(Record, frozen=True):
    """One need that a worker does not meet. A plain capability has no values."""

    need: str
    needed: str = ""
    offered: str = ""

    def __str__(self) -> str:
        if not self.needed:
            return f"{self.need}: needed, not offered"
        return f"{self.need}: needs {self.needed}, has {self.offered}"


Rule = Callable[[str, Any, Report], Iterable[Miss]]


def _flag(offered: Callable[[Device], bool]) -> Rule:
    return lambda need, _, report: () if offered(report.device) else (Miss(need),)


def _among(offered: Callable[[BackendMechanismCapabilities], Iterable[str]]) -> Rule:
    def rule(need: str, names: tuple[str, ...], report: Report) -> Iterator[Miss]:
        have = set(offered(report.device.mechanisms))
        return (Miss(f"{need} {name}") for name in names if name not in have)

    return rule


def too_few_bytes(need: str, needed: int, offered: int) -> Iterator[Miss]:
    if needed > offered:
        if (shown := show_bytes(needed)) == show_bytes(offered):
            yield Miss(need, f"{needed} B", f"{offered} B")
        else:
            yield Miss(need, shown, show_bytes(offered) if offered else "none known")


def _bytes(offered: Callable[[Device], int]) -> Rule:
    return lambda need, size, report: too_few_bytes(need, size, offered(report.device))


def _workgroup(need: str, axes: tuple[int, ...], report: Report) -> Iterator[Miss]:
    most = report.device.profile.max_workgroup_size
    if any(axis > limit for axis, limit in zip(axes, most, strict=True)):
        yield Miss(need, "x".join(map(str, axes)), "x".join(map(str, most)))
    threads = math.prod(max(axis, 1) for axis in axes)
    if threads > (limit := report.device.profile.max_invocations_per_workgroup):
        yield Miss("threads per workgroup", str(threads), str(limit))


def _compute_capability(need: str, least: tuple[int, int], report: Report) -> Iterator[Miss]:
    if (have := report.device.compute_capability) < least:
        yield Miss(need, "{}.{}".format(*least), "{}.{}".format(*have) if any(have) else "none")


def _gpu_model(need: str, model: str, report: Report) -> Iterator[Miss]:
    if not (report.device.gpu and words_naming(model, report.device.model)):
        yield Miss(need, model, report.device.model)


def _gpu_models(_: str, models: tuple[str, ...], report: Report) -> Iterator[Miss]:
    if not (report.device.gpu and any(words_naming(each, report.device.model) for each in models)):
        yield Miss("gpu_model", " or ".join(models), report.device.model)


def _labels(_: str, labels: Pairs, report: Report) -> Iterator[Miss]:
    have = dict(report.labels)
    for key, value in labels:
        if key not in have or value not in ("", have[key]):
            yield Miss(f"label {key}", value, have.get(key) or "none")


def _within(version: str, versions: str) -> bool:
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:
        return not versions or SpecifierSet(versions).contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def _python(need: str, versions: str, report: Report) -> Iterator[Miss]:
    if not _within(report.python, versions):
        yield Miss(need, versions, report.python)


def _packages(_: str, packages: Pairs, report: Report) -> Iterator[Miss]:
    have = dict(report.packages)
    for name, versions in packages:
        if name not in have or not _within(have[name], versions):
            yield Miss(f"package {name}", versions, have.get(name, "none"))


def _cuda(need: str, _: bool, report: Report) -> Iterator[Miss]:
    device = report.device
    if device.simulated or not device.gpu:
        yield Miss(need, "a real GPU", "a simulated one" if device.gpu else "none")
    else:
        yield from _compile_targets(need, (target_of(device).architecture,), report)


def _compile_targets(_: str, targets: tuple[int, ...], report: Report) -> Iterator[Miss]:
    return (Miss(f"a compiler for sm_{each}") for each in targets if each not in report.targets)


def _isolation(need: str, level: str, report: Report) -> Iterator[Miss]:
    if (
        level not in ISOLATION_LEVELS
        or report.isolation not in (ISOLATION_LEVELS[ISOLATION_LEVELS.index(level) :])
    ):
        yield Miss(need, level, report.isolation)


def _guest(_: str, __: bool, report: Report) -> Iterator[Miss]:
    if report.owner_only:
        yield Miss("isolation", "some, since it came with a key", "none")


def _environment(need: str, pairs: Any, report: Report) -> Iterator[Miss]:
    if pairs[0][0] == "image":
        if not report.runs_images:
            yield Miss("image", "skopeo, umoci and bubblewrap, with namespaces", "not all of them")
    elif not report.builds_environments:
        yield Miss(need, "uv", "none that runs")


IN_ENGINE = " in the engine "
"""What a miss has between an option and the engine that would ignore it."""


def _engine(_: str, wanted: EngineNeed, report: Report) -> Iterator[Miss]:
    if (offer := wanted.among(report.engines)) is None:
        others = ", ".join(each.name for each in report.engines if each.format == wanted.format)
        yield Miss(f"an engine for {wanted.format}", wanted.name, others or "none")
    else:
        lacking = [feature for feature in wanted.features if feature not in offer.features]
        lacking += ["several GPUs"] * (wanted.gpus > 1 and not offer.splits)
        yield from (Miss(f"{feature}{IN_ENGINE}{wanted.name}") for feature in lacking)


RULES: dict[str, Rule] = {
    "gpu": _flag(lambda d: d.gpu),
    "subgroup_ops": _flag(lambda d: d.profile.supports_subgroup_ops),
    "f16": _flag(lambda d: d.profile.supports_f16),
    "bf16": _flag(lambda d: d.profile.supports_bf16),
    "f64": _flag(lambda d: d.f64),
    "async_dispatch": _flag(lambda d: d.async_dispatch),
    "indirect_dispatch": _flag(lambda d: d.profile.supports_indirect_dispatch),
    "tensor_ops": _flag(lambda d: d.profile.supports_tensor_cores),
    "trap": _flag(lambda d: d.profile.supports_trap_propagation),
    "distributed_collectives": _flag(lambda d: d.profile.supports_distributed_collectives),
    "max_workgroup_size": _workgroup,
    "static_storage_bytes": _bytes(
        lambda d: min(d.memory, d.profile.max_storage_buffer_binding_size)
    ),
    "operators": _among(lambda m: m.operators.names),
    "grouped_operations": _among(lambda m: m.grouped_operations),
    "weight_residencies": _among(lambda m: m.weight_residencies),
    "state_residencies": _among(lambda m: m.state_residencies),
    "weight_lowerings": _among(lambda m: (lowering.name for lowering in m.weight_lowerings)),
    "persistent_cache": _flag(lambda d: d.mechanisms.session.persistent_cache),
    "output_observation": _flag(lambda d: d.mechanisms.session.output_observation),
    "activation_inspection": _flag(lambda d: d.mechanisms.session.activation_inspection),
    "prompt_cache": _flag(lambda d: d.mechanisms.prompt_cache),
    "exact_completion": _flag(lambda d: d.mechanisms.exact_completion),
    "compute_capability": _compute_capability,
    "shared_memory": _bytes(lambda d: d.profile.max_shared_memory_bytes),
    "gpu_model": _gpu_model,
    "gpu_models": _gpu_models,
    # A client turns it into `memory` before it sends anything.
    "gpu_share": lambda *_: (Miss("a part of a GPU that is not in bytes"),),
    "labels": _labels,
    "python": _python,
    "packages": _packages,
    "cuda": _cuda,
    "compile_targets": _compile_targets,
    "isolation": _isolation,
    "guest": _guest,
    "environment": _environment,
    "engine": _engine,
}


def too_old(feature: str, report: Report) -> tuple[Miss, ...]:
    """For what came with protocol 2."""
    return (Miss(f"Moorage for {feature}", "0.2.0", "0.1.0"),) if report.protocol < 2 else ()
