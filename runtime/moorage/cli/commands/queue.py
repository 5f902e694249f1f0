"""Commands that show, change and repeat a job, and fetch its files."""

import os
import shlex
from collections.abc import Iterator
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from moorage.cli import flags, following, job_flags
from moorage.cli.flags import UNSET, ClusterFlags, Json, Option
from moorage.cli.printing import plain, print_json, print_table
from moorage.client.display import Jobs
from moorage.client.jobs import downloads
from moorage.client.jobs.arrays import summary
from moorage.client.jobs.job import Job
from moorage.client.jobs.terms import update_of
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.format.dates import show_time
from moorage_protocol.format.units import show_bytes, show_seconds
from moorage_protocol.model.process_spec import ProcessSpec
from moorage_protocol.model.views import Submission

_AT_ONCE, _MOST_ROWS = 250, 20
Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="Of jobs or arrays.")]


def _of_launch(launch: ProcessSpec) -> dict[str, Any]:
    return {
        "command": [*map(os.fsdecode, launch.argv_as_typed)],
        "cwd": os.fsdecode(launch.cwd),
        "env": [os.fsdecode(name + b"=" + value) for name, value in launch.env],
        "python": os.fsdecode(launch.python or launch.venv),
        "code": [os.fsdecode(root.path) for root in launch.code],
        "outputs": [*map(os.fsdecode, launch.outputs)],
        "inputs": [f"{os.fsdecode(name)}={job}" for name, job in launch.inputs],
    }


def _time(ms: int) -> str:
    return show_seconds(ms / 1000) if ms else ""


def _described(found: Submission) -> dict[str, Any]:
    """Without what is unset."""
    job, work, member = found.job, found.work, found.work.member
    terms = {"id": job.id, "name": job.name, "kind": job.kind, "state": job.state}
    terms |= {"user": job.user, "tenant": job.tenant, "submitted": show_time(job.submitted)}
    has_none = work.session or work.traits.is_inference or work.traits.is_internal
    absent = {} if has_none else {"input": "no longer stored"}
    launch = _of_launch(found.launch) if found.launch else absent
    image = (packages := dict(found.needs.environment)).pop("image", "")
    options = {
        "needs": str(found.needs),
        "packages": ["==".join(pair) for pair in packages.items()],
        "image": image,
        "priority": work.priority,
        "timeout": _time(work.timeout_ms),
        "retries": work.retries,
        "starts_once": work.starts_once,
        "retry_on": work.retry_on,
        "preemptible": work.preemptible,
        "grace": _time(work.grace_ms),
        "wait": work.wait,
        "start_at": work.start_ms and show_time(work.start_ms),
        "after": work.after[work.any_outcome :],
        "after_any": work.after[: work.any_outcome],
        "array": member and f"{member.array}[{member.index}]",
        "throttle": member and member.throttle,
        "tags": work.tags,
        "secrets": work.secrets,
        "parent": work.parent,
        "checks": work.checks and work.checks.job,
        "files": [f"{show_bytes(ref.size)}, sha256 {ref.digest}" for ref in found.outputs],
    }
    return {name: value for name, value in (terms | launch | options).items() if value}


def _lines(described: dict[str, Any]) -> Iterator[str]:
    for name, value in described.items():
        many = isinstance(value, list | tuple)
        values = [shlex.join(value)] if name == "command" else value if many else [value]
        for number, each in enumerate(values):
            yield f"{'' if number else name:12}{plain(str(each))}"


def show(job: flags.JobId, cluster: ClusterFlags = UNSET, json: Json = False) -> None:
    """Show a job's whole command and options. For an array, those of its first job."""
    with cluster.client() as client:
        infos = flags.named_jobs(client, [job])
        described = _described(client.job(infos[0])._submission())
    described |= {"state": summary(infos)} if len(infos) > 1 else {}
    print(dumps(described, indent=2)) if json else print(*_lines(described), sep="\n")


def _change(cluster: ClusterFlags, names: list[str], json: bool, **terms: object) -> None:
    """Of an array, the jobs that have finished are left out, and those that cannot take it."""
    fits_running = terms.keys() <= {"timeout", "retries", "throttle"} or terms == {"hold": False}
    with cluster.client() as client:
        update, changed = update_of("-", terms, client._connection), Jobs()
        for name in names:
            infos = flags.named_jobs(client, [name])
            if infos[0].array == name.strip().lower():
                started = () if fits_running else ("running", "suspended")
                infos = [i for i in infos if not i.finished and i.state not in started]
            # The last are held first, so that none of them starts in the place of an earlier one.
            ids = [info.id for info in (reversed(infos) if terms.get("hold") else infos)]
            for start in range(0, len(ids), _AT_ONCE):
                some = msgspec.structs.replace(update, jobs=(*ids[start : start + _AT_ONCE],))
                changed += client._connection.ask(some).jobs
    if json:
        print_json(changed)
    else:
        print_table(changed) if len(changed) <= _MOST_ROWS else print(summary(changed))
    has_started = any(info.state in ("running", "suspended") for info in changed)
    if not json and terms.get("hold") and has_started:
        following.say("a job that has started goes on, and is held if it returns to the queue")


def update(
    jobs: Ids,
    priority: Annotated[int | None, Option(help="Higher goes first.")] = None,
    needs: flags.NeedsText = None,
    timeout: Annotated[str | None, Option(metavar="TIME|none", help="For each attempt.")] = None,
    retries: Annotated[int | None, Option(help="After losing its worker.")] = None,
    start_at: job_flags.StartAt = None,
    throttle: Annotated[int | None, Option(help="How many of an array run at once.")] = None,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Change jobs that wait. Of one that runs, only the timeout and the retries can change."""
    given = {"priority": priority, "timeout": timeout, "retries": retries, "start_at": start_at}
    given |= {"throttle": throttle, "needs": ",".join(needs) if needs else None}
    if not (terms := {name: value for name, value in given.items() if value is not None}):
        raise InvalidValue("say what to change, as with --priority or --timeout")
    _change(cluster, jobs, json, **terms)


def hold(jobs: Ids, cluster: ClusterFlags = UNSET, json: Json = False) -> None:
    """Keep jobs from starting until they are released."""
    _change(cluster, jobs, json, hold=True)


def release(jobs: Ids, cluster: ClusterFlags = UNSET, json: Json = False) -> None:
    """Let jobs that are on hold start."""
    _change(cluster, jobs, json, hold=False)


def _check(job: Job[Any], needs: str | None, json: bool) -> None:
    from moorage.client.jobs.reproducing import compare

    again = job._again(needs, check=True)
    following.say(f"running it again as job {again.id}")
    try:
        following.await_start(again)
        found = compare(job, again)
    except KeyboardInterrupt:
        again.cancel()
        raise
    print_json(found) if json else print(found)
    raise typer.Exit(0 if found.ok else 1)


def rerun(
    job: flags.JobId,
    check: Annotated[
        bool, Option("--check", help="Wait, and say what is equal and what differs.")
    ] = False,
    needs: flags.NeedsText = None,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Submit a finished job again, and print the new id. Of an array, all that did not succeed.

    With --check it runs on the same model of device, unless --needs asks for another, and leaves
    the job's files alone. The status is 1 if it does not reproduce.
    """
    other = ",".join(needs) if needs else None
    with cluster.client() as client:
        infos = flags.named_jobs(client, [job])
        is_array = infos[0].array == job.strip().lower()
        if check and is_array:
            raise InvalidValue(f"--check takes one job of an array, as in {infos[0].array}[0]")
        if check:
            _check(client.job(infos[0]), other, json)
        if is_array:
            infos = [info for info in infos if info.finished and info.state != "succeeded"]
        made = [client.job(info).rerun(needs=other).info() for info in infos]
    if json:
        print_json(made)
    else:
        print(*(info.id for info in made), sep="\n") if made else following.say("none has failed")


def get(
    job: flags.JobId,
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where the files go.")] = Path(),
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Download a job's outputs. Those of an array go into a folder for each index."""
    paths: list[Path] = []
    with cluster.client() as client:
        infos = flags.named_jobs(client, [job])
        is_array = infos[0].array == job.strip().lower()
        for info in infos:
            found = client.job(info)._submission()
            if is_array and not found.outputs:
                following.say(f"[{info.index}] {info.id} has no files: it is {info.state}")
                continue
            place = folder.expanduser() / (f"{info.index}" if is_array else "")
            paths += downloads.download(client._connection, found, place, force)
    if not paths:
        raise Error(f"no job of the array {job} has files")
    names = [plain(os.fsencode(path).decode(errors="replace")) for path in paths]
    print_json(names) if json else print(*names, sep="\n")
