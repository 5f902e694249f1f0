"""Moorage's own table of jobs, and the tasks that rows of any trace of jobs become."""

import difflib
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from moorage.simulation.inputs.tables import Sheet, present, whole_number
from moorage.simulation.workload import Task, Workload, made_up_work
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.values import read_flag, read_title
from moorage_protocol.model import work as works
from moorage_protocol.record import digest_of

REQUIRED = ("arrival", "duration")
_OPTIONAL = ("name", "needs", "memory", "gpus", "tenant", "priority", "preemptible")


class JobRow(NamedTuple):
    name: str
    tenant: str
    duration: int
    priority: int
    preemptible: bool
    status: works.Status
    copies: int
    """How many such jobs it stands for."""
    needs: Needs


def in_order(rows: Iterable[tuple[int, JobRow]]) -> list[tuple[int, JobRow]]:
    """Those that arrive together are ordered by their content, so a file's order never matters."""
    shown = functools.cache(repr)
    return sorted(rows, key=lambda each: (each[0], each[1][:-1], shown(each[1].needs)))


def _template(needs: Needs) -> tuple[works.Work, Needs]:
    static = needs.static()
    work = replace(
        made_up_work("", "", digest_of(static)),
        memory=needs.memory,
        cpus=needs.cpus,
        host_memory=needs.host_memory,
        gang=works.gang_of(needs),
    )
    return work, static


def tasks_of(rows: list[tuple[int, JobRow]], limit: int | None) -> list[Task]:
    """The first `limit` of them, from rows that are in order."""
    tasks, template = [], functools.cache(_template)
    jobs = (each for each in rows for _ in range(each[1].copies))
    for number, (arrival, row) in enumerate(itertools.islice(jobs, limit), 1):
        work, static = template(row.needs)
        work = replace(
            work,
            id=f"{number:08}",
            name=row.name,
            tenant=row.tenant,
            priority=row.priority,
            preemptible=row.preemptible,
        )
        tasks.append(Task(arrival - rows[0][0], row.duration, work, static, row.status))
    return tasks


class _Reader:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._spellings: dict[str, str] = {}
        self._parse_needs = functools.cache(Needs.parse)

    def _tenant(self, cell: str) -> str:
        """A slip would make a new tenant, with a fair share of its own."""
        name = read_title(cell, "tenant")
        key = unicodedata.normalize("NFKC", name).casefold().strip(".")
        if (first := self._spellings.setdefault(key, name)) != name:
            raise InvalidValue(f"tenant {name!a} is {first!a} in an earlier row. Spell them alike.")
        return name

    def row(self, cells: dict[str, str]) -> JobRow:
        needs = [cells.get("needs", "")]
        if "memory" in cells and not re.fullmatch(r"0([.,]0*)?", cells["memory"]):
            needs.append(f"memory={self._sheet.decimal(cells['memory'], 'memory')}")
        if gpus := present(cells.get("gpus")):  # Unlike gpus=1, gpu=1 makes no gang of one.
            needs.append(f"gpu={self._sheet.decimal(gpus, 'gpus')}")
        return JobRow(
            read_title(cells.get("name", "job"), "name"),
            self._tenant(cells.get("tenant", "default")),
            self._sheet.micros(cells["duration"], "duration"),
            whole_number(cells.get("priority", 0), "priority", least=-(1 << 31)),
            read_flag(cells.get("preemptible", False), "preemptible"),
            "succeeded",
            1,
            self._parse_needs(",".join(needs)),
        )


def read_jobs(sheet: Sheet, limit: int | None) -> Workload:
    known = (*REQUIRED, *_OPTIONAL)
    ignored = [name for name in sheet.columns if name and name not in known]
    for name in ignored:
        if difflib.get_close_matches(name, set(known) - set(sheet.columns), cutoff=0.7):
            raise unknown("column", name, known)
    tasks = tasks_of(in_order(sheet.timed(REQUIRED, _Reader(sheet).row)), limit)
    unused = [f"Columns not used: {', '.join(ignored)}."] if ignored else []
    return Workload(tasks, notes=unused + sheet.notes)
