"""What is taken out of an answer before it goes to a key."""

import contextlib
import functools
import re

from msgspec.structs import replace

from moorage.store.errors import MissingSegment
from moorage.store.ledger import Ledger
from moorage_protocol.model.id_ranges import LENGTH
from moorage_protocol.model.keys import Key
from moorage_protocol.model.tenants import OTHERS
from moorage_protocol.model.views import (
    Explanation,
    Finding,
    JobDetail,
    LogHead,
    QueuePage,
    WorkerDetail,
    WorkerInfo,
)
from moorage_protocol.wire import messages as m

HIDDEN = "(another tenant's)"
_ID = re.compile(rf"\b[0-9a-z]{{{LENGTH}}}\b")


class _Hider:
    """Takes the ids of other tenants' jobs out of texts."""

    def __init__(self, ledger: Ledger, tenant: str) -> None:
        self._ledger, self._tenant = ledger, tenant
        self.shown = functools.cache(self._shown)

    def _shown(self, job: str) -> str:
        with contextlib.suppress(MissingSegment):
            return job if self._ledger.tenant_of(job) in (None, self._tenant) else HIDDEN
        return HIDDEN

    def __call__(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(_ID.sub(lambda found: self.shown(found[0]), text) for text in texts)


def explanation(ledger: Ledger, key: Key | None, whole: Explanation | None) -> Explanation | None:
    """Its reasons name the jobs that are in the way."""
    if key is None or whole is None:
        return whole
    if key.role == "auditor":  # An error's text is a payload.
        whole = replace(whole, error="", build=())
    if not (tenant := key.scope):
        return whole
    hide = _Hider(ledger, tenant)
    return replace(
        whole,
        reasons=hide(whole.reasons),
        ahead=tuple(job for job in whole.ahead if hide.shown(job) == job),
        attempts=tuple(replace(each, notes=hide(each.notes)) for each in whole.attempts),
    )


def _worker(ledger: Ledger, tenant: str, worker: WorkerInfo) -> WorkerInfo:
    def shown(job: str) -> str:
        return job if ledger.tenant_of(job) == tenant else HIDDEN

    return replace(
        worker,
        jobs=tuple(map(shown, worker.jobs)),
        residents=tuple(each for each in worker.residents if each.tenant == tenant),
        reserved_for=worker.reserved_for and shown(worker.reserved_for),
    )


def _finding(ledger: Ledger, key: Key, whole: Finding | None) -> Finding | None:
    """It was made for the key's tenant alone, but its reasons may still name others' jobs."""
    match whole:
        case LogHead():
            return replace(whole, is_auditor=key.role == "auditor")
        case JobDetail():
            return replace(whole, explanation=explanation(ledger, key, whole.explanation))
        case WorkerDetail() if key.scope:
            return replace(whole, info=_worker(ledger, key.scope, whole.info))
        case QueuePage() if key.scope:
            hide = _Hider(ledger, key.scope)
            rows = (replace(row, reasons=hide(row.reasons)) for row in whole.rows)
            return replace(whole, rows=tuple(rows))
    return whole


def answer(ledger: Ledger, key: Key | None, whole: m.Answer) -> m.Answer:
    if key is None:
        return whole
    whole = replace(whole, explanation=explanation(ledger, key, whole.explanation))
    whole = replace(whole, finding=_finding(ledger, key, whole.finding))
    if key.role == "worker":
        loads = ledger.cluster.known.loads
        own = tuple(w for w in whole.workers if loads[w.id].worker.offer.key == key.name)
        return replace(whole, workers=own, jobs=())
    if not (tenant := key.scope):
        return whole
    return replace(
        whole,
        workers=tuple(_worker(ledger, tenant, worker) for worker in whole.workers),
        tenants=tuple(each for each in whole.tenants if each.name in (tenant, OTHERS)),
    )
