"""Simulated fleets, from a list of GPUs or from a TOML file."""

import itertools
import platform
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage import settings
from moorage.simulation.inputs.pools import SimulatedPool, read_pool
from moorage.simulation.workload import USUAL_HOST, HostSize
from moorage_protocol.capabilities import BackendMechanismCapabilities, SessionCapabilities
from moorage_protocol.capabilities.engine_features import (
    StateResidencyMechanism,
    WeightResidencyMechanism,
)
from moorage_protocol.capabilities.gpu_catalog import MAX_FLEET, simulated_device
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.text_files import at_line, read_text_file
from moorage_protocol.format.toml_text import parse_toml
from moorage_protocol.format.units import parse_bytes, show_bytes
from moorage_protocol.format.values import read_count, read_labels, read_text
from moorage_protocol.model.inference import VIRTUAL_DRIVER
from moorage_protocol.model.tenants import Allowance
from moorage_protocol.record import Pairs

_TEXT_ENGINE = BackendMechanismCapabilities(
    weight_residencies=(WeightResidencyMechanism.RESIDENT,),
    state_residencies=(StateResidencyMechanism.DEVICE,),
    session=SessionCapabilities(persistent_cache=True),
    prompt_cache=True,
    exact_completion=True,
)


class Machine(NamedTuple):
    name: str
    host: str
    report: Report


@dataclass(frozen=True)
class SimulatedFleet:
    machines: list[Machine]
    allowances: dict[str, Allowance] = field(default_factory=dict)
    pools: list[SimulatedPool] = field(default_factory=list)
    keeps_workers: bool = False
    """Its file says nothing of workers, so a log's own are kept."""

    def __str__(self) -> str:
        models = Counter(machine.report.device.model for machine in self.machines)
        counts = (f"{count} x {model}" for model, count in models.items())
        return ", ".join([*counts, *map(str, self.pools)])


class _Group(NamedTuple):
    gpu: str
    size: int = 1
    gpus_per_host: int = 8
    labels: Pairs = ()
    memory_limit: int = 0
    cpus: int = 0
    host_memory: int = 0


def _machines(groups: list[_Group], size: HostSize) -> Iterator[Machine]:
    """Named so that they sort as they are given, because names break ties."""
    digits = len(str(sum(group.size for group in groups) - 1))
    numbers, hosts = itertools.count(), itertools.count()
    for group in groups:
        device = simulated_device(group.gpu)
        device = replace(
            device,
            profile=replace(device.profile, supports_distributed_collectives=True),
            mechanisms=_TEXT_ENGINE,
            memory=group.memory_limit or device.memory,
            driver=VIRTUAL_DRIVER,
        )
        python = platform.python_version()
        amounts = group.cpus or size.cpus, group.host_memory or size.memory
        report = Report(device, python, (), group.labels, *amounts, suspends=True)
        for index in range(group.size):
            if index % group.gpus_per_host == 0:
                host = f"host-{next(hosts):0{digits}}"
            yield Machine(f"sim-{next(numbers):0{digits}}-{group.gpu}", host, report)


def _gpu(value: object, name: str) -> str:
    if len(names := settings.read_gpus(read_text(value, name), name)) > 1:
        raise InvalidValue(f"{name}: {value!r} must name one GPU. Give their number as count.")
    return names[0]


def _positive(value: object, name: str) -> int:
    if not 1 <= (number := read_count(value, name)) <= MAX_FLEET:
        raise InvalidValue(f"{name}: {value!r} is not from 1 to {MAX_FLEET:,}")
    return number


_READERS = {
    "gpu": _gpu,
    "count": _positive,
    "gpus_per_host": _positive,
    "labels": read_labels,
    "memory_limit": parse_bytes,
    "cpus": _positive,
    "host_memory": parse_bytes,
}


def _spelt(key: str) -> str:
    return key.lower().replace("-", "_")


class _FleetFile:
    """tomllib keeps no positions, so the line of a faulty value is found by searching the text."""

    def __init__(self, path: Path, host: HostSize) -> None:
        self._path, self._text, self._host = path, read_text_file(path), host
        self._line = 0

    def _seek(self, word: str, start: int, skip: int = 0) -> int:
        pattern = re.compile(rf"""(^\s*|[\[{{,.]\s*)["']?{re.escape(word)}["']?\s*[=.\]]""")
        lines = list(enumerate(self._text.split("\n")))[start:]
        found = [n for n, line in lines if pattern.search(line.partition("#")[0])]
        self._line = found[min(skip, len(found) - 1)] if found else start
        return self._line

    def _entries(self, table: object, known: Any, start: int) -> Iterator[tuple[str, str, Any]]:
        if not isinstance(table, dict):
            raise InvalidValue(f"expected a table of {', '.join(known)}, not {table!r}")
        seen = set()
        for key, value in table.items():
            self._seek(key, start)
            if _spelt(key) not in known:
                raise unknown("key", key, known)
            if _spelt(key) in seen:
                raise InvalidValue(f"{_spelt(key)} is given twice")
            seen.add(_spelt(key))
            yield _spelt(key), key, value

    def _group(self, table: object, start: int) -> _Group:
        given: dict[str, Any] = {
            key.replace("count", "size"): _READERS[key](value, key)
            for key, _, value in self._entries(table, _READERS, start)
        }
        self._line = start
        if "gpu" not in given:
            raise InvalidValue('these workers have no GPU. Add one, as in gpu = "h100".')
        group = _Group(**given)
        if group.memory_limit > (memory := simulated_device(group.gpu).memory):
            raise InvalidValue(f"memory_limit is more than the {show_bytes(memory)} of {group.gpu}")
        return group

    def _tenants(self, table: object, start: int) -> Iterator[tuple[str, Allowance]]:
        if not isinstance(table, dict):
            raise InvalidValue("give each tenant a table, as in [tenants.research]")
        for name, allowance in table.items():
            entries = self._entries(allowance, Allowance.__struct_fields__, self._seek(name, start))
            given = {}
            for key, _, value in entries:  # One at a time, so that an error has its own line.
                given[key] = value
                settings.read_tenants({name: given}, "tenants")
            yield from settings.read_tenants({name: given}, "tenants")

    def _pools(self, table: object, start: int) -> Iterator[SimulatedPool]:
        if not isinstance(table, dict):
            raise InvalidValue("give each pool a table, as in [pools.h100]")
        for name, given in sorted(table.items()):
            self._seek(name, start)
            yield read_pool(name, given, self._host)

    def read(self) -> SimulatedFleet:
        table = parse_toml(self._text, self._path)
        groups: list[_Group] = []
        allowances: dict[str, Allowance] = {}
        pools: list[SimulatedPool] = []
        try:
            for key, written, value in self._entries(table, ("workers", "pools", "tenants"), 0):
                if key == "tenants":
                    allowances.update(self._tenants(value, self._line))
                    continue
                if key == "pools":
                    pools += self._pools(value, self._line)
                    continue
                for index, entry in enumerate(value if isinstance(value, list) else [value]):
                    groups.append(self._group(entry, self._seek(written, 0, index)))
                    if sum(group.size for group in groups) > MAX_FLEET:
                        raise InvalidValue(f"a fleet has at most {MAX_FLEET:,} GPUs")
        except InvalidValue as error:
            raise at_line(self._path, self._line + 1, error) from None
        keeps_workers = "workers" not in map(_spelt, table)
        return SimulatedFleet(list(_machines(groups, self._host)), allowances, pools, keeps_workers)


def read_fleet(given: str, host: HostSize = USUAL_HOST) -> SimulatedFleet:
    """From a list like 8xh100,4xt4, or from a file, which may have only pools or tenants.

    `host` is the size of those that are given none.
    """
    if "." in given or "/" in given or Path(given[:200]).is_file():
        return _FleetFile(Path(given).expanduser(), host).read()
    counts = Counter(settings.read_gpus(given, "--fleet"))
    groups = [_Group(gpu, count) for gpu, count in counts.items()]
    return SimulatedFleet(list(_machines(groups, host)))
