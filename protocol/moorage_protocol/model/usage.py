"""What an attempt has used of its host and its device."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from moorage_protocol.record import Count, Record

Amount = Annotated[float, Meta(ge=0, le=1e15)]


class Usage(Record, frozen=True):
    """Of all of an attempt's processes together."""

    cpu_seconds: Amount = 0.0
    peak_host_memory: Count = 0
    peak_device_memory: Count = 0
    gpu_utilization: Amount | None = None
    energy_joules: Amount | None = None


class Activity(Record, frozen=True):
    """An attempt that runs, over the last few seconds. It is not logged."""

    ticket: Count
    usage: Usage
    """So far."""
    cpus: Amount = 0.0
    host_memory: Count = 0
    device_memory: Count = 0
    gpu_utilization: Amount | None = None
    idle_seconds: Amount = 0.0
    """For how long it has not used its GPU; or without one, its CPUs."""
    unused_seconds: Amount = 0.0
    """Of a job that waits for a user: for how long it has had no input, and has done nothing."""


class Reading(Record, frozen=True, array_like=True, gc=False):
    """An attempt's use since the reading before: mean rates, and peak memory. It is not logged."""

    time: Count
    cpus: Amount
    host_memory: Count
    device_memory: Count
    gpu_utilization: Amount | None


def total(usages: Sequence[Usage]) -> Usage | None:
    """Of a gang's ranks. Utilisation is their mean."""
    shares = [each.gpu_utilization for each in usages if each.gpu_utilization is not None]
    energies = [each.energy_joules for each in usages if each.energy_joules is not None]
    if len(usages) < 2:
        return usages[0] if usages else None
    return Usage(
        min(sum(each.cpu_seconds for each in usages), 1e15),
        min(sum(each.peak_host_memory for each in usages), 1 << 53),
        min(sum(each.peak_device_memory for each in usages), 1 << 53),
        sum(shares) / len(shares) if shares else None,
        min(sum(energies), 1e15) if energies else None,
    )
