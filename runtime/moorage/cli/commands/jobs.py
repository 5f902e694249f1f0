"""Commands that follow, stop and erase jobs."""

from concurrent.futures import wait as wait_for
from typing import Annotated

import typer

from moorage.cli import flags
from moorage.cli.flags import UNSET, ClusterFlags, Json, Option
from moorage.cli.following import print_output, show_output
from moorage.cli.printing import plain, print_json
from moorage.client.jobs.output import OutputReader
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.model.explanations import plural
from moorage_protocol.model.views import JOB_STATES
from moorage_protocol.wire.messages import GetJob

JobIds = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]


def _logs_offline(path: str, job: str, follow: bool, json: bool) -> bool:
    from moorage.audit.offline import OfflineLog
    from moorage.store.reading.inventory import Inventory
    from moorage.store.reading.source import open_source

    with open_source(path) as source:
        ask = OfflineLog(source).ask
        (info,) = ask(GetJob(job)).jobs
        if not (source.is_directory or Inventory(source).has_payloads()):
            raise Error(
                f"{source.name} has no output. An archive has that if it is made with --payloads."
            )
        return print_output(OutputReader(ask, info.id, follow and not source.is_archive), json)


def logs(
    job: flags.JobId,
    follow: Annotated[bool, Option("--follow", "-f", help="Until the job ends.")] = False,
    cluster: ClusterFlags = UNSET,
    log: flags.Log = None,
    json: Annotated[bool, Option("--json", help="An object a line: stream and text.")] = False,
) -> None:
    """Print a job's output. The status is 1 if some of it was not kept."""
    if log is not None:
        raise typer.Exit(int(not _logs_offline(cluster.log_path(log), job, follow, json)))
    with cluster.client() as client:
        infos, is_whole = flags.named_jobs(client, [job]), True
        for info in infos:
            if len(infos) > 1 and not json:
                print(f"==> [{info.index}] {info.id}", flush=True)
            is_whole &= show_output(client.job(info), follow, json)
    raise typer.Exit(int(not is_whole))


def wait(
    jobs: Annotated[list[str], typer.Argument(metavar="ID...")],
    timeout: Annotated[str | None, Option(metavar="TIME", help="Give up after this.")] = None,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Wait for jobs to finish. The status is 0 if all of them succeeded."""
    seconds = None if timeout is None else parse_seconds(timeout, "--timeout")
    with cluster.client() as client:
        found = [*map(client.job, flags.named_jobs(client, jobs))]
        wait_for(found, seconds)
        explanations = [job.explain() for job in found]
    infos = [explanation.job for explanation in explanations if explanation.job]
    if json:
        print_json(infos[0] if len(infos) == 1 else infos)
    else:
        print(*(plain(explanation.summary) for explanation in explanations), sep="\n")
    raise typer.Exit(0 if all(info.state == "succeeded" for info in infos) else 1)


def cancel(
    jobs: JobIds = None,
    name: flags.NameFilter = None,
    tag: flags.TagFilter = None,
    state: flags.StateFilter = None,
    user: flags.UserFilter = None,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Cancel jobs by id, or all unfinished ones that match the filters."""
    if bool(jobs) == bool(name or tag or state or user):
        raise InvalidValue("give either ids, or some of --name, --tag, --state and --user")
    with cluster.client() as client:
        if jobs:
            named = {job.strip().lower() for job in jobs}
            found = flags.named_jobs(client, jobs)
            infos = [info for info in found if not (info.finished and info.array in named)]
        else:
            states = flags.states_of(state) or JOB_STATES
            infos = client.jobs(name=name, tags=tag, state=states, user=user)
            infos = [info for info in infos if info.finished is None]
        cancelled = [job.id for job in client.cancel(infos)]
    late = sorted({info.id for info in infos}.difference(cancelled))
    if json:
        print_json({"cancelled": cancelled, "finished_first": late})
    else:
        lines = [f"cancelled {job}" for job in cancelled]
        lines += [f"job {job} had already finished" for job in late]
        print(*lines or ["no unfinished job matches"], sep="\n")
    raise typer.Exit(1 if jobs and late else 0)


def erase(
    jobs: JobIds = None,
    tenant: Annotated[str | None, Option(metavar="NAME", help="All of this tenant's jobs.")] = None,
    user: Annotated[str | None, Option(metavar="NAME", help="All of this user's jobs.")] = None,
    wait: Annotated[bool, Option(help="Return only once the bytes are gone.")] = True,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Erase the inputs, results and output of finished jobs, for good. Their events stay."""
    if [bool(jobs), tenant is not None, user is not None].count(True) != 1:
        raise InvalidValue("give either ids, --tenant or --user")
    with cluster.client() as client:
        erasure = client.erase(
            flags.named_jobs(client, jobs or ()), tenant=tenant, user=user, wait=wait
        )
    if user is not None and erasure.done and not erasure.jobs:
        raise InvalidValue(f"no job is of the user {user!r}. `moorage jobs` shows how it is spelt.")
    if json:
        print_json(erasure)
    elif erasure.done:
        count = plural(erasure.jobs, "job")
        print(f"erased the payloads of {count}; the request is event {erasure.event}")
        if erasure.unreached:
            names = plain(", ".join(erasure.unreached))
            print(f"not reached yet: {names}. Each drops its copies when it comes back.")
    else:
        print(f"the request is event {erasure.event}; the coordinator is carrying it out")
