"""`moorage audit usage`: what was used, and what it costs."""

from typing import TYPE_CHECKING, Annotated

from moorage.cli import flags, row_writers
from moorage.cli.commands.audit_reports import Gpu, Host, PriceList
from moorage.cli.commands.events import Since, Tenant, Until, Worker
from moorage.cli.flags import UNSET, ClusterFlags, Json, Log, Option

if TYPE_CHECKING:
    from moorage.audit.reports.usage import UsageQuery, UsageRow

Group = Annotated[
    str | None,
    Option(
        "--by",
        metavar="GROUP,...",
        help="Of tenant (the default), user, gpu_model, model, tag, tag:NAME, key, day and month.",
    ),
]


def _print(query: "UsageQuery", rows: "list[UsageRow]") -> None:
    from moorage.audit.reports.usage_columns import shown_columns

    shown = shown_columns(rows, query.prices)
    lines = ([*row.group, *(cell(row) for cell in shown.values())] for row in rows)
    row_writers.print_rows([*query.by, *shown], lines)


def usage(
    since: Since = None,
    until: Until = None,
    by: Group = None,
    prices: PriceList = None,
    user: flags.UserFilter = None,
    gpu: Gpu = None,
    tenant: Tenant = None,
    worker: Worker = None,
    host: Host = None,
    cluster: ClusterFlags = UNSET,
    log: Log = None,
    json: Json = False,
) -> None:
    """Add up the time on devices (hours:minutes:seconds), energy and tokens, and what they cost."""
    from moorage.audit.reports.attempts import Selection
    from moorage.audit.reports.usage import read_groupings
    from moorage.audit.time_ranges import Period
    from moorage.cli import reports

    period, selection = Period.parse(since, until), Selection(user, tenant, worker, host, gpu)
    query = reports.query_of(period, selection, read_groupings(by), prices)
    rows = reports.usage_rows(cluster, log, query)
    if json:
        row_writers.print_json_array(row.fields(query.by) for row in rows)
    else:
        _print(query, rows)
