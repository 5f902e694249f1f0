"""`moorage audit jobs` and `state`: what happened, from the log alone."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

from moorage.cli import flags, row_writers
from moorage.cli.commands.events import Since, Tenant, Until, Worker
from moorage.cli.flags import UNSET, ClusterFlags, Json, Log, Option
from moorage.client import display
from moorage_protocol.format.dates import utc
from moorage_protocol.model.explanations import model_text, plural

if TYPE_CHECKING:
    from moorage.audit.reports.attempts import AttemptRow
    from moorage.audit.reports.state_at import Moment

Host = Annotated[str | None, Option(metavar="NAME", help="Only on this host.")]
Gpu = Annotated[str | None, Option(metavar="UUID", help="Only on this GPU; its start will do.")]
PriceList = Annotated[str | None, Option("--prices", metavar="FILE", help="A price list, in TOML.")]

_JOB_COLUMNS = "job name user tenant attempt worker host gpu device start end ending why"
_HELD_COLUMNS = "worker host gpu job name kind state user tenant"


def _job_cells(row: "AttemptRow") -> list[str]:
    attempt = "read" if row.hold == "reader" else str(row.attempt or "")
    attempt += "" if row.rank is None else f" rank {row.rank}"
    device = model_text(row.device, row.simulated)
    device = f"{row.share:.2g} of {device}" if 0 < row.share < 1 else device
    when = utc(row.start), "" if row.end is None else utc(row.end)
    who, where = (row.job, row.name, row.user, row.tenant), (row.worker, row.host, row.gpu, device)
    cost = [] if row.amounts.cost is None else [f"{row.amounts.cost:.6f}"]
    return [*who, attempt, *where, *when, row.ending, row.why, *cost]


def jobs(
    since: Since = None,
    until: Until = None,
    user: flags.UserFilter = None,
    gpu: Gpu = None,
    tenant: Tenant = None,
    worker: Worker = None,
    host: Host = None,
    prices: PriceList = None,
    cluster: ClusterFlags = UNSET,
    log: Log = None,
    json: Json = False,
) -> None:
    """Say who ran what, where, when (UTC) and why there: a row for each attempt and refusal."""
    from moorage.audit.reports.attempts import Selection
    from moorage.audit.time_ranges import Period
    from moorage.cli import reports

    period, selection = Period.parse(since, until), Selection(user, tenant, worker, host, gpu)
    rows = reports.job_rows(cluster, log, reports.query_of(period, selection, (), prices))
    if json:
        row_writers.print_json_array(row.fields() for row in rows)
    else:
        columns = [*_JOB_COLUMNS.split(), *["cost"] * (prices is not None)]
        row_writers.print_rows(columns, map(_job_cells, rows))


def _print_moment(found: "Moment") -> None:
    print(f"at {utc(found.time)}, after event {found.seq}, in epoch {found.epoch}")
    tables: dict[str, display.Table[Any]] = {
        "workers": display.Workers(found.workers),
        "sessions": display.Sessions(found.sessions),
        "tenants": display.Tenants(found.tenants),
    }
    for title, table in tables.items():
        if table:
            print(f"\n{title}")
            row_writers.print_rows(list(table.columns), table.rows())
    running = {job.id: job for job in found.running}
    held = [(worker, running[job]) for worker in found.workers for job in worker.jobs]
    if held:
        print("\nwhat the workers held")
        cells = (
            [w.id, w.host, w.gpu, j.id, j.name, j.kind, j.state, j.user, j.tenant] for w, j in held
        )
        row_writers.print_rows(_HELD_COLUMNS.split(), cells)
    print(f"\n{plural(len(found.queue), 'job')} waiting")
    for place, entry in enumerate(found.queue):
        if entry.reasons is None:
            print(f"and {len(found.queue) - place} more: raise --limit, or use --json")
            break
        job = entry.job
        heading = f"{job.id} ({job.name}) by {job.user} of {job.tenant}: {job.state}"
        print(row_writers.one_line(heading))
        for reason in entry.reasons:
            print(f"  {row_writers.one_line(reason)}")


def state(
    at: Annotated[
        str | None, Option(metavar="TIME|SEQ", help="A time, or an event. Default: the last.")
    ] = None,
    limit: Annotated[int, Option(min=0, help="Give the reasons of this many waiting jobs.")] = 50,
    cluster: ClusterFlags = UNSET,
    log: Log = None,
    json: Json = False,
) -> None:
    """Show the cluster as it was: workers, the queue with its reasons, sessions and tenants."""
    from moorage.audit.reports.state_at import known_until, moment
    from moorage_protocol.format.times import parse_time

    point = {}
    if at is not None:
        is_seq = at.strip().isdecimal() and len(at) < 19
        point = {"seq": int(at)} if is_seq else {"time": parse_time(at, "--at")}
    with cluster.open_log(log) as source:
        found = moment(source, limit=limit, **point)
        if "time" in point and found.time > (end := known_until(source, found)):
            note = f"the log tells nothing after {utc(end)}, so this is the state of then"
            print(f"moorage: {note}", file=sys.stderr)
    if json:
        row_writers.print_json(found)
    else:
        _print_moment(found)
