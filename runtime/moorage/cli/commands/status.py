"""Commands that show how things stand."""

import sys
from typing import Annotated, Any

import msgspec
import typer
from msgspec.structs import replace

from moorage.cli import flags, row_writers
from moorage.cli.flags import UNSET, ClusterFlags, Json, Option
from moorage.cli.printing import plain, print_json, print_table
from moorage.client.client import Client
from moorage.client.display import Jobs
from moorage.client.jobs.arrays import summary
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import show_bytes, show_seconds
from moorage_protocol.host.state_dir import Home, lock_owner
from moorage_protocol.model.views import Explanation, JobInfo
from moorage_protocol.model.work import array_tag
from moorage_protocol.wire.messages import GetExplanation

_TABLE_ROWS = 50


def status(cluster: ClusterFlags = UNSET, json: Json = False) -> None:
    """Show the coordinator, and count its workers and jobs."""
    with cluster.client() as client:
        now = client.status()
    if json:
        print_json(now)
        return
    simulated = f" ({now.simulated_workers} simulated)" if now.simulated_workers else ""
    counts = ", ".join(f"{count} {state}" for state, count in now.jobs.items() if count)
    print(f"coordinator  {now.release}, pid {now.pid}, {client._connection.endpoint}")
    print(f"log          {now.log}, epoch {now.epoch}, {now.events} events")
    absent = f", and {now.absent_workers} absent" if now.absent_workers else ""
    print(f"workers      {now.workers}{simulated}{absent}")
    print(f"jobs         {counts or 'none'}")
    retention = show_seconds(now.retention_ms / 1e3)
    print(f"results      {now.results} within the retention of {retention}")
    print(f"unfetched    {now.unfetched}, of {show_bytes(now.unfetched_bytes)}")
    if now.bucket_problem:
        print(f"bucket       {now.bucket_problem}. What needs it waits.")
    elif now.bucket:
        print(f"bucket       {now.bucket}")


def workers(
    absent: Annotated[bool, Option("--all", help="Also the absent ones.")] = False,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """List the workers. With --json, each one's whole report."""
    with cluster.client() as client:
        found = client.workers(absent=absent)
    print_json(found) if json else print_table(found)


def _array_row(members: list[JobInfo]) -> JobInfo:
    """The oldest stands for all."""
    states, first = {info.state for info in members}, members[-1]
    state = next(
        (s for s in ("running", "suspended", "queued", "failed") if s in states), first.state
    )
    blank = {"index": None, "worker": None, "seconds": None, "expires": None, "unfetched": False}
    name, tags = f"{first.name}[{len(members)} jobs]", first.tags[:-1]
    shown = {"id": first.array, "name": name, "state": state, "tags": tags}
    return replace(first, **shown, **blank, cause=summary(members))


def _rows(client: Client, filters: dict[str, Any], most: int | None) -> Jobs:
    """An array has one row."""
    rows: dict[str, list[JobInfo]] = {}
    for info in client._matching(**filters, page=most):
        if (key := f"{info.tenant} {info.array or info.id}") not in rows and len(rows) == most:
            break
        rows.setdefault(key, []).append(info)
    return Jobs(_array_row(each) if each[0].array else each[0] for each in rows.values())


def jobs(
    name: flags.NameFilter = None,
    tag: flags.TagFilter = None,
    state: flags.StateFilter = None,
    user: flags.UserFilter = None,
    limit: Annotated[int | None, Option(help="Default: 50, or with --json, all.")] = None,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """List jobs, the newest first."""
    most = _TABLE_ROWS + 1 if limit is None and not json else limit
    with cluster.client() as client:
        states = flags.states_of(state)
        filters: dict[str, Any] = {"name": name, "tags": tag, "state": states, "user": user}
        is_whole = json or any(each.startswith(array_tag("")) for each in tag or ())
        found = client.jobs(**filters, limit=most) if is_whole else _rows(client, filters, most)
    if json:
        print_json(found)
        return
    shown = _TABLE_ROWS if limit is None else limit
    print_table(found, shown)
    if len(found) > shown:
        print("There are older ones: raise --limit, or filter.")


def sessions(
    ended: Annotated[bool, Option("--all", help="Also those that have ended.")] = False,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """List the open sessions, the newest first."""
    with cluster.client() as client:
        found = client.sessions(ended=ended)
    print_json(found) if json else print_table(found)


def _explain_offline(path: str, asked: bool, question: GetExplanation) -> Explanation | None:
    """None if it is for a coordinator to answer."""
    home = Home(path)
    if not asked:
        # A dry run is about the workers of now, which the log of a stopped cluster does not know.
        running = lock_owner(home.coordinator_lock) is not None
        if running or question.job is None or not home.has_log:
            return None
        print(f"No coordinator is running in {home.path}; this is from its log.", file=sys.stderr)
    from moorage.audit.offline import OfflineLog
    from moorage.store.reading.source import open_source

    with open_source(path) as source:
        return OfflineLog(source).ask(question).explanation


def _explain_one(client: Client, name: str) -> Explanation:
    """Of an array, the first job that has not succeeded."""
    infos = flags.named_jobs(client, [name])
    return client.job(next((i for i in infos if i.state != "succeeded"), infos[0])).explain()


def explain(
    job: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    needs: flags.NeedsText = None,
    cluster: ClusterFlags = UNSET,
    log: flags.Log = None,
    json: Json = False,
) -> None:
    """Say why a job waits, ran where it did, or cannot run. With --needs, make a dry run."""
    if (job is None) == (needs is None):
        raise InvalidValue("give a job's id, or --needs for a dry run")
    wanted = flags.needs_of(needs)
    question = GetExplanation(needs=wanted) if job is None else GetExplanation(job)
    found = None
    if log is not None or not cluster.load_settings().remote:
        found = _explain_offline(cluster.log_path(log), log is not None, question)
    if found is None:
        with cluster.client() as client:
            found = client.explain(wanted) if job is None else _explain_one(client, job)
    if json:
        row_writers.print_json(msgspec.structs.asdict(found) | {"text": str(found)})
    else:
        print(plain(str(found)))
    raise typer.Exit(0 if job or found.satisfiable else 1)


def tenants(
    name: Annotated[
        str | None, typer.Argument(help="One to show or change, or * for all others.")
    ] = None,
    weight: Annotated[str | None, Option(metavar="N", help="Its fair share.")] = None,
    gpus: Annotated[str | None, Option(metavar="N|none", help="A quota.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE|none", help="A quota.")] = None,
    queued: Annotated[str | None, Option(metavar="N|none", help="A quota.")] = None,
    priority: Annotated[
        str | None, Option(metavar="N|none", help="The highest it may ask.")
    ] = None,
    max_time: Annotated[
        str | None, Option(metavar="TIME|none", help="The longest that an attempt may run.")
    ] = None,
    storage: Annotated[
        str | None, Option(metavar="SIZE|none", help="A quota of inputs, results and output.")
    ] = None,
    time_slice: Annotated[
        str | None, Option(metavar="TIME|none", help="Its preemptible jobs take turns this long.")
    ] = None,
    suspend_idle: Annotated[
        str | None, Option(metavar="TIME|none", help="Lend the GPU of a shell that is so idle.")
    ] = None,
    reset: Annotated[bool, Option("--reset", help="Give it the terms of all others.")] = False,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """List the tenants with what they hold, or change one's weight and quotas."""
    given = {"weight": weight, "gpus": gpus, "memory": memory, "queued": queued}
    given |= {"priority": priority, "max_time": max_time, "storage": storage}
    given |= {"time_slice": time_slice, "suspend_idle": suspend_idle}
    edits = {field: value for field, value in given.items() if value is not None}
    if (edits or reset) and (name is None or (edits and reset)):
        raise InvalidValue("to change a tenant, give its name and either its terms or --reset")
    with cluster.client() as client:
        if name and edits:
            flags.note_if_misspelt(client, name)
        found = client.set_tenant(name, **edits) if name and (edits or reset) else client.tenants()
    found[:] = [tenant for tenant in found if name in (None, tenant.name)]
    print_json(found) if json else print_table(found)


def pools(cluster: ClusterFlags = UNSET, json: Json = False) -> None:
    """List the pools that start workers when work waits, with their nodes and what those cost."""
    with cluster.client() as client:
        found = client.pools()
    print_json(found) if json else print_table(found)
