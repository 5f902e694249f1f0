"""Commands that run a cluster, and the one that checks whether this host can.

A daemon's parameters are named as the settings are, so its `locals()` go to `settings.load`.
"""

import dataclasses
import logging
import os
import platform
import signal
import subprocess
import sys
import time
from typing import Annotated, Any

import msgspec
import typer

from moorage import settings
from moorage.cli.flags import UNSET, ClusterFlags, Config, Connect, Dir, Json, Option
from moorage.cli.following import say
from moorage.cli.printing import plain, print_json, print_table
from moorage.client.connecting import STARTING_SECONDS, open_connection
from moorage.supervisor.liveness import SupervisorHeartbeat
from moorage.supervisor.processes import WORKER, Supervisor, plan_workers
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.host.daemon_config import Finding, WorkerPlan, command, start_logging
from moorage_protocol.host.state_dir import Home, lock_owner, refuse_second_coordinator
from moorage_protocol.limits import RELEASE

log = logging.getLogger("moorage")

Workers = Annotated[
    int | None, Option(help="How many. Default: one per GPU, else one for the CPU.")
]
Simulate = Annotated[
    str | None, Option(metavar="GPUS", help="CPU workers that wear GPUs' profiles: t4,2xh100.")
]
Cpu = Annotated[bool, Option("--cpu", help="Start CPU workers even where there are GPUs.")]
Labels = Annotated[list[str] | None, Option("--label", metavar="KEY=VALUE", help="For needs.")]
MemoryLimit = Annotated[str | None, Option(metavar="SIZE", help="Device memory for each worker.")]
CacheLimit = Annotated[
    str | None, Option(metavar="SIZE", help="Of the prompt cache on disk. Default: 8GiB.")
]
OutputLimit = Annotated[
    str | None, Option(metavar="SIZE", help="Of each attempt's output. Default: 16GiB.")
]
Grace = Annotated[str | None, Option(metavar="TIME", help="From SIGTERM to SIGKILL. Default: 5s.")]
Lease = Annotated[
    str | None, Option(metavar="TIME", help="A worker this long silent is lost. Default: 60s.")
]
Retention = Annotated[
    str | None,
    Option(metavar="TIME", help="How long fetched results stay. Default: as before, or 7d."),
]
ReserveAfter = Annotated[
    str | None, Option(metavar="TIME", help="Until a waiting job may reserve. Default: 30s.")
]
Listen = Annotated[
    str | None, Option(metavar="ADDRESS", help="Also serve keys over TCP: tcp://0.0.0.0:7411.")
]
Advertise = Annotated[
    str | None, Option(metavar="ADDRESSES", help="What new key files name. Default: this host.")
]
Store = Annotated[str | None, Option(metavar="URL", help="Keep the log in postgresql://...")]
Shared = Annotated[
    str | None, Option(metavar="DIR", help="What all coordinators of that store mount.")
]
Objects = Annotated[
    str | None, Option(metavar="URL", help="Keep large payloads in s3://BUCKET/PREFIX.")
]
FailoverAfter = Annotated[
    str | None, Option(metavar="TIME", help="Until a standby takes over. Default: 5s.")
]
RunAs = Annotated[str | None, Option(metavar="USER", help="Run jobs as this user. Needs root.")]
Isolation = Annotated[
    str | None, Option(metavar="LEVEL", help="namespaces, landlock or none. Default: the best.")
]
PassEnv = Annotated[
    list[str] | None, Option(metavar="NAME", help="A variable that all jobs inherit: WANDB_*.")
]
WorkerName = Annotated[str | None, Option("--name", help="Default: the host's and the device's.")]
KeyPath = Annotated[str | None, Option("--key", metavar="FILE", help="A worker's key file.")]


def _settings(flags: dict[str, Any], for_worker: bool = False) -> settings.Settings:
    """A switch that is left out must not override the file or a variable."""
    given = {name: value for name, value in flags.items() if value is not False}
    return settings.load(**given, for_worker=for_worker)


def _coordinator_settings(flags: dict[str, Any]) -> settings.Settings:
    """A coordinator serves its own directory, whichever cluster its host has joined."""
    chosen = _settings(flags)
    if flags["connect"] and chosen.remote:
        raise InvalidValue("a coordinator connects to nothing. Give its address with --listen.")
    return dataclasses.replace(chosen, remote=False)


class _Stop(Exception):
    pass


def _supervise(chosen: settings.Settings, coordinator: bool) -> None:
    """Until a signal comes, or there is nothing left to supervise."""
    start_logging(quiet=False)
    reasons: list[object] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: reasons.append(number))
    heartbeat = SupervisorHeartbeat(chosen.home)
    supervisor = Supervisor(chosen, coordinator=coordinator, quiet=False, heartbeat=heartbeat)
    supervisor.on_over = reasons.append

    def check() -> None:
        supervisor.check()
        if reasons:
            raise _Stop

    try:
        if coordinator and not chosen.store:  # With one, it may stand by for ever.
            open_connection(chosen.home, STARTING_SECONDS, check).close()
            log.info("ready in %s. Ctrl-C stops it.", chosen.home.path)
        supervisor.started = True
        while not reasons:
            time.sleep(0.05)
        if isinstance(reasons[0], str) and supervisor.problem:
            raise typer.Exit(1)
    except _Stop:
        pass
    finally:
        supervisor.stop()
        heartbeat.own.remove()


def up(
    dir: Dir = None,
    workers: Workers = None,
    simulate: Simulate = None,
    cpu: Cpu = False,
    labels: Labels = None,
    memory_limit: MemoryLimit = None,
    cache_limit: CacheLimit = None,
    output_limit: OutputLimit = None,
    grace: Grace = None,
    lease: Lease = None,
    retention: Retention = None,
    reserve_after: ReserveAfter = None,
    listen: Listen = None,
    advertise: Advertise = None,
    store: Store = None,
    shared: Shared = None,
    objects: Objects = None,
    failover_after: FailoverAfter = None,
    run_as: RunAs = None,
    isolation: Isolation = None,
    pass_env: PassEnv = None,
    connect: Connect = None,
    config: Config = None,
) -> None:
    """Run a coordinator and this host's workers, in the foreground."""
    chosen = _coordinator_settings(locals())
    chosen.home.prepare()
    refuse_second_coordinator(chosen.home)
    _supervise(chosen, coordinator=True)


def coordinator(
    dir: Dir = None,
    lease: Lease = None,
    retention: Retention = None,
    reserve_after: ReserveAfter = None,
    listen: Listen = None,
    advertise: Advertise = None,
    store: Store = None,
    shared: Shared = None,
    objects: Objects = None,
    failover_after: FailoverAfter = None,
    rebuild: Annotated[
        bool, Option("--rebuild", help="First derive the snapshot and the index from the log.")
    ] = False,
    connect: Connect = None,
    config: Config = None,
) -> None:
    """Run a coordinator alone."""
    flags = {name: value for name, value in locals().items() if name != "rebuild"}
    from moorage.coordinator.daemon import serve

    chosen = _coordinator_settings(flags)
    start_logging(quiet=False)
    serve(chosen.home, chosen.coordinator_config(), rebuild=rebuild)


def worker(
    dir: Dir = None,
    workers: Workers = None,
    simulate: Simulate = None,
    cpu: Cpu = False,
    worker_name: WorkerName = None,
    name_infix: Annotated[
        str | None, Option(metavar="WORD", help="Goes between those two in the default names.")
    ] = None,
    labels: Labels = None,
    memory_limit: MemoryLimit = None,
    cache_limit: CacheLimit = None,
    output_limit: OutputLimit = None,
    grace: Grace = None,
    run_as: RunAs = None,
    isolation: Isolation = None,
    pass_env: PassEnv = None,
    key: KeyPath = None,
    connect: Connect = None,
    config: Config = None,
) -> None:
    """Run a worker for each visible GPU, or else one for the CPU."""
    chosen = _settings(locals(), for_worker=True)
    if not chosen.remote and settings.load(config, dir=dir, connect=connect).remote:
        print(
            "moorage: this user has joined a cluster, but not with a worker's key, so the worker "
            f"serves {chosen.dir}. An admin makes one with: moorage keys create NAME --role worker",
            file=sys.stderr,
        )
    plans = plan_workers(chosen, parent=None, quiet=False)
    if not plans:
        raise InvalidValue("workers: 0 leaves nothing to run")
    if len(plans) == 1:
        os.execv(sys.executable, command(WORKER, plans[0]))
    _supervise(chosen, coordinator=False)


def drain(
    where: Annotated[str, typer.Argument(metavar="WORKER|HOST")],
    wait: Annotated[bool, Option("--wait", help="Until running jobs have finished too.")] = False,
    undo: Annotated[
        bool, Option("--undo", help="Let it take work again, also after a quarantine.")
    ] = False,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Give a worker no new work, and move its sessions and services."""
    with cluster.client() as client:
        found = client.drain(where, undo=undo)
        held = set() if undo else {job for worker in found for job in worker.jobs}
        for job in client.jobs(state="suspended") if held else ():
            if job.id in held:
                say(f"job {job.id} is suspended there. It stays until it has resumed and ended.")
        found = client.drain(where, wait=True) if wait and not undo else found
    print_json(found) if json else print_table(found)


def retire(
    which: Annotated[str, typer.Argument(metavar="WORKER|HOST|MODEL")],
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Stop waiting for workers that will not come back, and refuse the work that needs them."""
    with cluster.client() as client:
        found = client.retire(which)
    names = ", ".join(plain(worker.id) for worker in found)
    print_json(found) if json else print(f"Retired {names}. Work that no other can run is refused.")


def _directory(home: Home) -> Finding:
    try:
        pid = lock_owner(home.coordinator_lock)
    except OSError as error:
        return Finding("directory", False, f"{home.path}: {error.strerror}. Use one of your own.")
    nearest = next(path for path in (home.path, *home.path.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return Finding("directory", False, f"{nearest} is not a writable directory. Set --dir.")
    running = "no coordinator is running" if pid is None else f"the coordinator has pid {pid}"
    return Finding("directory", True, f"{home.path}; {running}")


def doctor(cluster: ClusterFlags = UNSET, json: Json = False) -> None:
    """Check that workers can run here, and say what to install if not."""
    home = (chosen := cluster.load_settings()).home
    plan = WorkerPlan(str(home.path), find_engines=chosen.find_engines, engines=chosen.engines)
    argv = command("moorage_workers.tools.doctor", plan)
    done = subprocess.run(argv, capture_output=True, check=False)
    if done.returncode:
        raise Error(f"the workers' checks could not run:\n{done.stderr.decode(errors='replace')}")
    findings = [
        Finding("moorage", True, f"{RELEASE} on Python {platform.python_version()}"),
        _directory(home),
        *msgspec.json.decode(done.stdout, type=list[Finding]),
    ]
    ok = all(finding.ok for finding in findings)
    if json:
        print_json({"ok": ok, "findings": findings})
    else:
        for finding in findings:
            print(f"{'ok  ' if finding.ok else 'FAIL'} {finding.check:10} {finding.detail}")
    raise typer.Exit(0 if ok else 1)
