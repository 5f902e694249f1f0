"""The needs of a trace that take their meaning from the fleet's cards."""

import dataclasses
import functools
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from moorage.simulation.inputs.fleets import SimulatedFleet
from moorage.simulation.workload import Workload
from moorage_protocol.capabilities import gpu_shares
from moorage_protocol.capabilities.matching import match
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import show_bytes
from moorage_protocol.model.explanations import plural
from moorage_protocol.record import digest_of

_OTHER_CARD = "Asked for a card that the fleet lacks, so given any"
_SMALLEST = "Asked for a part of a GPU, so given that part of the smallest card that fits its needs"


class _Fitted(NamedTuple):
    static: Needs
    digest: str
    memory: int
    assumed: list[str]


def _fit(reports: list[Report], is_recorded: bool, needs: Needs) -> _Fitted:
    assumed = []

    def sizes() -> list[int]:
        whole = needs.replace(gpu_share=None, gpu=True)
        return [report.device.memory for report in reports if not match(whole, report)]

    # Whoever replays another cluster's work on other cards does not want all of it refused.
    if is_recorded and needs.gpu_models and not sizes():
        needs = needs.replace(gpu_models=None)
        assumed.append(_OTHER_CARD)
    if needs.gpu_share:
        try:
            needs = gpu_shares.on_fleet(needs, reports)
        except InvalidValue:  # Without any such card, the job is refused for its other needs.
            assumed += [_SMALLEST] * bool(sizes())
            needs = gpu_shares.on_card(needs, min(sizes(), default=0))
    return _Fitted(needs.static(), digest_of(needs.static()), needs.memory, assumed)


def on_cards(workload: Workload, fleet: SimulatedFleet) -> Workload:
    """With parts of a GPU in bytes, and notes on what that took."""
    everyone = [each.report for each in fleet.machines] + [each.report for each in fleet.pools]
    reports = list({id(report): report for report in everyone}.values())
    fit = functools.cache(functools.partial(_fit, reports, workload.host is not None))
    tasks, assumed = [], Counter[str]()
    for task in workload.tasks:
        if task.needs.gpu_share or task.needs.gpu_models:
            fitted = fit(task.needs)
            work = replace(task.work, needs=fitted.digest, memory=fitted.memory or task.work.memory)
            task = task._replace(work=work, needs=fitted.static)
            assumed.update(fitted.assumed)
        tasks.append(task)
    notes = [*workload.notes, *(f"{what}: {plural(n, 'job')}." for what, n in assumed.items())]
    if workload.host:
        sizes = sorted({(report.cpus, report.host_memory) for report in reports})
        hosts = ", or ".join(f"{cpus} CPUs and {show_bytes(memory)}" for cpus, memory in sizes)
        notes.append(f"A host has {hosts}. A fleet file sets that with cpus and host_memory.")
    return dataclasses.replace(workload, tasks=tasks, notes=notes)
