"""Payloads and output are kept while work needs them, and for the retention after that."""

import contextlib
import itertools
import shutil

from moorage.log.archive import Archived
from moorage.log.ledger import Ledger
from moorage.log.pins import is_pinned
from moorage_protocol.events import PayloadsExpired
from moorage_protocol.home import Home
from moorage_protocol.payloads import is_file

_AT_ONCE = 2000
_DAY = 86400


def hand_over(ledger: Ledger, entry: Archived, dependents: set[str]) -> None:
    """At a job's finish: its dependents take hold of its result, and a large input is let go."""
    work, ending = entry.job.work, entry.outcome.ending
    if ending and ending.payload and entry.outcome.state == "succeeded":
        for dependent in dependents:
            ledger.holdings.add(dependent, ending.payload, ledger.inline.get(entry.seq))
    if is_file(work.input):
        ledger.holdings.release(work.id, work.input)
    if work.terms:
        for owner in (steps_of(work.id), state_of(work.id)):
            ledger.holdings.release_all(owner)


def steps_of(session: str) -> str:
    """The holder of what a session's steps need to be taken again. It outlasts the calls."""
    return f"{session}/steps"


def state_of(session: str) -> str:
    return f"{session}/state"


def expire(ledger: Ledger, retention_ms: int) -> bool:
    """True if more may be due."""
    state = ledger.cluster.state
    due = ledger.archive.due(state.expired_through, state.time, retention_ms, _AT_ONCE)
    for seq, finished_ms, job, submitted in due:
        ledger.inline.delete(seq, submitted)
        ledger.holdings.release_all(job, (finished_ms + 1) / 1000)
        ledger.output.delete(job)
        ledger.job_keys.delete(job)
    if due:
        ledger.record(PayloadsExpired(due[-1][0]))
    return len(due) == _AT_ONCE


def sweep(ledger: Ledger, home: Home, retention_ms: int) -> None:
    """Delete old files that no job holds: abandoned uploads, and unpacked code.

    A young one may be on its way, in a message that is not here yet.
    """
    if is_pinned(home.payloads):
        return
    oldest = ledger.cluster.state.time / 1000 - max(retention_ms / 1000, _DAY)
    code = (each.code.glob("*") for each in (home, *home.annexes()))
    for path in itertools.chain(home.payloads.iterdir(), *code):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < oldest and not ledger.holdings.is_held(path.name):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                ledger.holdings.on_delete(path.name)
