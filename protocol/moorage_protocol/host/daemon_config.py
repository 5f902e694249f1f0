"""How a coordinator or a worker is started as a process, and how it says that it cannot run."""

import functools
import logging
import os
import resource
import sys
from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from moorage_protocol.errors import Error
from moorage_protocol.host.engine_settings import EngineSettings
from moorage_protocol.host.pool_settings import PoolSettings
from moorage_protocol.limits import ENVIRONMENTS, JOBS, OUTPUT, PROCESSES, PROMPT_CACHE
from moorage_protocol.model.tenants import RESERVE_AFTER_SECONDS, Allowance
from moorage_protocol.record import Pairs, Record

ENGINE_PATIENCE_SECONDS = REPLICA_IDLE_SECONDS = 300.0
SIGN_EVERY_SECONDS = 300.0
FAILOVER_AFTER_SECONDS = 5.0
SEGMENT_EVENTS = 1_000_000
CANNOT_RUN = 3
"""The exit status of a supervised process that it is no use starting again."""


class CoordinatorConfig(Record, frozen=True):
    """Durations are in seconds."""

    lease: float = 60.0
    retention: float = 7 * 86400.0
    expect: int = 0
    """Clients are kept waiting, for a while, until this many workers have joined."""
    reserve_after: float = RESERVE_AFTER_SECONDS
    tenants: tuple[tuple[str, Allowance], ...] = ()
    sign_every: float = SIGN_EVERY_SECONDS
    signing_key: str = ""
    """A path. Without one, the key is in the state directory."""
    listen: str = ""
    advertise: tuple[str, ...] = ()
    """The addresses that new key files name."""
    transfer_port: int | None = 0
    """For large payloads. With 0 it is any free one, and with None there is none."""
    store: str = ""
    """A PostgreSQL URL. Without one, the log is in the state directory."""
    shared: str = ""
    """The directory that all coordinators of that store mount."""
    objects: str = ""
    """The URL of a bucket. Without one, large payloads are files, unless the log names a bucket."""
    failover_after: float = FAILOVER_AFTER_SECONDS
    max_jobs: int = JOBS
    segment_events: int = SEGMENT_EVENTS
    pools: tuple[PoolSettings, ...] = ()
    not_given: tuple[str, ...] = ()
    """The settings that are only defaults here. The log may remember better ones."""


class DaemonArgs(Record, frozen=True):
    dir: str
    parent: int | None = None
    """The supervisor's pid. The process stops when that is gone."""
    quiet: bool = False


class CoordinatorPlan(DaemonArgs, frozen=True):
    config: CoordinatorConfig = CoordinatorConfig()


class WorkerPlan(DaemonArgs, frozen=True):
    gpu: str = ""
    """A UUID. Without one, it is a CPU worker."""
    label: str = "cpu"
    simulate: str = ""
    name: str = ""
    labels: Pairs = ()
    memory_limit: int = 0
    parts: int = 1
    """Without a limit, it takes this fraction of the device's memory."""
    grace: float = 5.0
    cache_limit: int = PROMPT_CACHE
    output_limit: int = OUTPUT
    environment_limit: int = ENVIRONMENTS
    input_cache_limit: int = 0
    """Without one, it takes a share of the disk."""
    key: str = ""
    """A key file. Without one, the coordinator is in the same directory."""
    addresses: tuple[str, ...] = ()
    run_as: str = ""
    """The user that jobs run as, if not the worker's."""
    users: Pairs = ()
    """Tenants whose jobs run as a user of their own."""
    isolation: str = "auto"
    pass_env: tuple[str, ...] = ()
    private: tuple[str, ...] = ()
    """Further paths that no guest's job may see."""
    scratch: str = ""
    scratch_limit: int = 0
    max_processes: int = PROCESSES
    suspension: bool = True
    share_engines: bool = True
    find_engines: bool = True
    engines: tuple[EngineSettings, ...] = ()
    engine_patience: float = ENGINE_PATIENCE_SECONDS
    replica_idle: float = REPLICA_IDLE_SECONDS
    node: str = ""
    on_host: int = 1
    """How many workers share the host's CPUs, memory and scratch."""


class Finding(Record, frozen=True, omit_defaults=False):
    """One line of `moorage doctor`."""

    check: str
    ok: bool
    detail: str


P = TypeVar("P", bound=DaemonArgs)


@functools.cache
def _out_of_sight(secret: str) -> str:
    """Anyone can read a process's arguments, but only its user the files that it has open."""
    descriptor = os.memfd_create("moorage-store")
    os.write(descriptor, os.fsencode(secret))
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _read_back(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def _with_store(plan: P, change: Callable[[str], str]) -> P:
    if not isinstance(plan, CoordinatorPlan) or not plan.config.store:
        return plan
    return replace(plan, config=replace(plan.config, store=change(plan.config.store)))


def command(module: str, plan: DaemonArgs | None = None) -> list[str]:
    # -P: a file in the current directory must not stand in for a module of ours.
    arguments = [msgspec.json.encode(_with_store(plan, _out_of_sight)).decode()] if plan else []
    return [sys.executable, "-P", "-m", module, *arguments]


def allow_many_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))


def start_logging(quiet: bool) -> None:
    logging.basicConfig(format="%(asctime)s moorage: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("moorage").setLevel(logging.WARNING if quiet else logging.INFO)


def first_error(error: BaseException) -> BaseException:
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def run_plan(kind: type[P], main: Callable[[P], None]) -> None:
    """Run `main` on the plan in the arguments. A supervisor reads why it failed from stdout."""
    plan = msgspec.json.decode(os.fsencode(sys.argv[1]), type=kind)
    start_logging(plan.quiet)
    try:
        main(_with_store(plan, _read_back))
    except* Error as errors:
        if plan.parent:
            print(first_error(errors))
        else:
            print(f"moorage: {first_error(errors)}", file=sys.stderr)
        sys.exit(CANNOT_RUN if plan.parent else 1)
