"""What a report offers, need by need, in the words that needs are written in."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from moorage_protocol.capabilities.gpu_shares import on_card
from moorage_protocol.capabilities.matching import match, match_amounts, offered_to
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.rules import RULES
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.format.units import show_bytes


def _half(report: Report) -> str:
    half = on_card(Needs(gpu_share=0.5), report.device.memory)
    return f"0.5 is {show_bytes(half.memory)}" * report.device.gpu


_GANG = "gpus", "same_host", "processes"
_IN_HEADING = "gpu_model", "gpu_models"
"""A column's heading names its card."""
_VALUES: dict[str, Callable[[Report], object]] = {
    "memory": lambda r: show_bytes(r.device.memory),
    "compute_capability": lambda r: "{}.{}".format(*r.device.compute_capability) * r.device.gpu,
    "shared_memory": lambda r: show_bytes(r.device.profile.max_shared_memory_bytes),
    "max_workgroup_size": lambda r: "x".join(map(str, r.device.profile.max_workgroup_size)),
    "gpu_model": lambda r: r.device.model,
    "gpu_models": lambda r: r.device.model,
    "gpu_share": _half,
    "cpus": lambda r: r.cpus,
    "host_memory": lambda r: show_bytes(r.host_memory),
    "python": lambda r: r.python,
    "labels": lambda r: ", ".join("=".join(filter(None, pair)) for pair in r.labels),
    "compile_targets": lambda r: ", ".join(f"sm_{target}" for target in r.targets),
    "weight_residencies": lambda r: ", ".join(r.device.mechanisms.weight_residencies),
    "state_residencies": lambda r: ", ".join(r.device.mechanisms.state_residencies),
    "grouped_operations": lambda r: ", ".join(r.device.mechanisms.grouped_operations),
    "weight_lowerings": lambda r: ", ".join(w.name for w in r.device.mechanisms.weight_lowerings),
    "operators": lambda r: ", ".join(r.device.mechanisms.operators.names),
    "engines": lambda r: ", ".join(f"{each.name} ({each.format})" for each in r.engines),
}
_FLAGS = [need for need in RULES if need == "gpu" or getattr(Needs(), need) is False]


class Cell(NamedTuple):
    met: bool | None
    """None if nothing was asked."""
    text: str = ""


def capabilities(report: Report) -> dict[str, Cell]:
    """Flags go through the rules that placement uses, so the two cannot differ."""
    shown = (need for need in _VALUES if need not in _IN_HEADING)
    values = {need: Cell(None, str(_VALUES[need](report))) for need in shown}
    flags = {need: Cell(not tuple(RULES[need](need, True, report))) for need in _FLAGS}
    first = "memory", "gpu_share", "compute_capability"
    return {need: values.pop(need) for need in first} | flags | values


def against(needs: Needs, reports: list[Report]) -> list[tuple[str, list[Cell]]]:
    """Each need that a single worker can meet, with each report's offer."""
    rows = []
    for need, value in needs.given().items():
        if need in _GANG or value is False:
            continue
        alone, cells = msgspec.structs.replace(Needs(), **{need: value}), []
        for report in (offered_to(needs, report) for report in reports):
            misses = match(alone, report) + match_amounts(alone, report)
            text = "; ".join(map(str, misses)) * (value is not True or need == "cuda")
            names_missing = misses and isinstance(value, tuple) and not misses[0].needed
            if need in _VALUES and not names_missing:
                text = str(_VALUES[need](report)) or "none"
            cells.append(Cell(not misses, text))
        rows.append((str(alone), cells))
    return rows
