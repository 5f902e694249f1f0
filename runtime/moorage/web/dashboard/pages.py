"""What each page asks of the cluster."""

from msgspec.structs import replace

from moorage.audit.reports.usage import GROUPINGS, read_groupings
from moorage.audit.reports.usage_columns import shown_columns
from moorage.errors import Forbidden
from moorage.web.dashboard import capability_table
from moorage.web.dashboard.request import Context, Missing, PageRequest
from moorage_protocol.model import views as v
from moorage_protocol.wire import messages as m

_PAGE = 50
_CLASSES, _MODELS = 12, 100
_ACRONYMS = {"gpu": "GPU", "cpu": "CPU", "kwh": "kWh"}
_SLICES = 30
"""How many slices of the jobs one page searches, before it offers to go on."""


async def overview(request: PageRequest) -> Context:
    measured = (row.activity.gpu_utilization for row in await request.status_cache.active())
    suspended = await request.find(m.SurveyJobs(state="suspended", limit=5), v.JobSlice)
    return {
        "gpu_use": [share for share in measured if share is not None],
        "suspended": suspended.jobs,
        "cluster": await request.find(m.SurveyCluster(), v.Overview),
        "queue": await request.find(m.SurveyQueue(limit=5), v.QueuePage),
        "running": (await request.find(m.SurveyJobs(state="running", limit=8), v.JobSlice)).jobs,
    }


async def workers(request: PageRequest) -> Context:
    offset = request.number("offset")
    text, state, report = map(request.text, ("text", "state", "class"))
    found = await request.find(m.SurveyFleet(text, state, report, offset, _PAGE), v.FleetPage)
    return {"rows": found.rows, "paging": (offset, _PAGE, len(found.names))}


async def worker(request: PageRequest) -> Context:
    name = request.text("name")
    missing = f"There is no worker {name}. One that has left stays on the timeline."
    found = await request.find(m.SurveyWorker(name), v.WorkerDetail, missing)
    return {"found": found, "offers": capability_table.capabilities(found.info.report)}


async def capabilities(request: PageRequest) -> Context:
    offset = request.number("offset")
    found = await request.find(m.SurveyClasses(offset), v.Classes)
    columns = [capability_table.capabilities(row.report) for row in found.rows]
    return {"classes": found.rows, "columns": columns, "paging": (offset, _CLASSES, found.total)}


async def queue(request: PageRequest) -> Context:
    offset = request.number("offset")
    found = await request.find(m.SurveyQueue(request.text("tenant"), offset, _PAGE), v.QueuePage)
    return {"rows": found.rows, "paging": (offset, _PAGE, found.total)}


async def _search(request: PageRequest, question: m.SurveyJobs) -> Context:
    found: list[v.JobInfo] = []
    before = request.number("before")
    for _ in range(_SLICES):
        question = replace(question, before=before, limit=_PAGE - len(found))
        part = await request.find(question, v.JobSlice)
        found += part.jobs
        if not (before := part.before) or len(found) == _PAGE:
            break
    return {"jobs": found, "before": before}


async def jobs(request: PageRequest) -> Context:
    text, state, tenant, user, tag, name = map(
        request.text, ("text", "state", "tenant", "user", "tag", "worker")
    )
    exact = (await request.cluster.ask(m.SurveyJob(text))).finding if text else None
    if isinstance(exact, v.JobDetail):
        return {"jobs": [exact.explanation.job], "before": 0}
    return await _search(request, m.SurveyJobs(text, state, tenant, user, tag, name))


async def sessions(request: PageRequest) -> Context:
    state = "" if request.text("show") == "all" else "unfinished"
    question = m.SurveyJobs(request.text("text"), state, request.text("tenant"), sessions=True)
    return await _search(request, question)


async def utilisation(request: PageRequest) -> Context:
    offset, tenant = request.number("offset"), request.text("tenant")
    rows = [row for row in await request.status_cache.active() if tenant in ("", row.tenant)]
    rows.sort(key=lambda row: (not row.holds_gpu, -row.activity.idle_seconds))
    return {"rows": rows[offset : offset + _PAGE], "paging": (offset, _PAGE, len(rows))}


async def models(request: PageRequest) -> Context:
    found = await request.find(m.SurveyModels(offset := request.number("offset")), v.Models)
    return {"found": found, "paging": (offset, _MODELS, found.total)}


async def pools(request: PageRequest) -> Context:
    return {"pools": (await request.cluster.ask(m.GetPools())).pools}


async def usage(request: PageRequest) -> Context:
    typed = request.text("since", "7d").strip(), request.text("until").strip()
    by = read_groupings(request.text("by") if request.text("by") in GROUPINGS else "tenant")
    period, offset = request.period(*typed), request.number("offset")
    report = await request.usage_reports.get(typed, period, by, request.now)
    rows = report.rows or []
    columns = shown_columns(rows, None)
    return {
        "report": report,
        "heads": [*map(_heading, by), *(f"#{_heading(name)}" for name in columns)],
        "columns": columns,
        "rows": rows[offset : offset + _PAGE],
        "paging": (offset, _PAGE, len(rows)),
    }


def _heading(name: str) -> str:
    first, *rest = (_ACRONYMS.get(word, word) for word in name.replace("_", " ").split())
    return " ".join((first.capitalize() if first.islower() else first, *rest))


async def tenants(request: PageRequest) -> Context:
    found, offset = (await request.cluster.ask(m.GetTenants())).tenants, request.number("offset")
    return {"rows": found[offset : offset + _PAGE], "paging": (offset, _PAGE, len(found))}


async def events(request: PageRequest) -> Context:
    rows = (await request.find(m.SurveyEvents(request.number("before"), _PAGE), v.EventsPage)).rows
    return {"rows": rows, "before": rows[-1].seq if rows and rows[-1].seq > 1 else 0}


async def event(request: PageRequest) -> Context:
    missing = f"There is no event {request.text('seq')}. The log has {request.head.events:,}."
    found = await request.find(m.SurveyEvent(request.number("seq")), v.EventDetail, missing)
    reports = [offer.report for offer in found.classes]
    needs = capability_table.against(found.needs, reports) if found.needs else []
    return {"found": found, "needs": needs}


async def verification(request: PageRequest) -> Context:
    if tenant := request.head.scope:
        raise Forbidden(f"this key is confined to the tenant {tenant}, and the log shows all")
    return {}


async def unknown(request: PageRequest) -> Context:
    raise Missing("There is no such page.")
