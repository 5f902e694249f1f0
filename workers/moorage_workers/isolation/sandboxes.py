"""A worker's sandboxes: what each may see, and the folders that it gets."""

import contextlib
import fcntl
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

from moorage_protocol.host import private_paths
from moorage_protocol.host.daemon_config import WorkerPlan
from moorage_protocol.host.state_dir import Home
from moorage_protocol.model.work import Ref
from moorage_workers.isolation import gpu_numbers, landlock, protected
from moorage_workers.isolation.job_dirs import JobDirs
from moorage_workers.isolation.job_user import JobUser
from moorage_workers.isolation.orders import Confinement, Orders
from moorage_workers.isolation.preflight import admit
from moorage_workers.isolation.scratch import HeldFolder, Scratch

_TASKS_PER_PROCESS = 8
_FRESH_SECONDS = 1.0


def _changed_at(folder: bytes) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0


def _out_of_the_way(paths: Sequence[bytes], start: bytes) -> tuple[bytes, ...]:
    """Those that Landlock can protect and still let a job make files where it is used to."""
    folders = {os.path.realpath(each) for each in (start or b"/", b"/tmp", bytes(Path.home()))}
    tops = tuple(folder + b"/" for folder in folders)
    return tuple(path for path in paths if not path.startswith(tops))


def _lock_as_used(mark: Path) -> int:
    """A build that makes room spares what is locked, and takes what was used longest ago."""
    descriptor = os.open(mark, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.utime(descriptor)
    return descriptor


@dataclass(eq=False)
class Sandbox:
    tenant: str
    is_guest: bool
    account: JobUser | None
    home: Home
    """The tenant's folders."""
    confinement: Confinement
    scratch: HeldFolder
    shared_memory: HeldFolder | None = None
    environment_lock: int | None = None
    token: str = field(default_factory=lambda: os.urandom(16).hex())
    """Its processes show this when they ask the worker for something."""
    digests: set[str] = field(default_factory=set)
    """The payload files that it was given, or has written."""
    drafts: set[str] = field(default_factory=set)
    buffers: dict[str, FileIO] = field(default_factory=dict)
    """By name, those through which it leaves results."""
    numbered: Mapping[str, bytes] = field(default_factory=dict)
    """The device files of the host's GPUs, if its processes are given numbers for them."""
    listed: dict[bytes, int] = field(default_factory=dict)
    """The folders whose entries were allowed or hidden one by one, as they were then."""

    @property
    def is_trusted(self) -> bool:
        """Its jobs' submitter could do all that the worker can."""
        return not (self.is_guest or self.account)

    @property
    def is_outdated(self) -> bool:
        """Whether a file may have appeared that a new sandbox would treat otherwise."""
        return any(_changed_at(folder) != time for folder, time in self.listed.items())

    @property
    def own_folders(self) -> tuple[bytes, ...]:
        """Where its runner writes, whatever the job does."""
        return bytes(self.scratch.path), bytes(self.home.kernels), bytes(self.home.spill)

    def give(self, files: Sequence[Ref]) -> None:
        self.digests.update([ref.digest for ref in files])

    def orders(
        self, argv: Sequence[bytes | str], env: Mapping[bytes, bytes], folders: Sequence[bytes]
    ) -> Orders:
        scratch = os.fsencode(self.scratch.path)
        env = {b"TMPDIR": scratch, **env, b"MOORAGE_SCRATCH": scratch}
        if self.numbered:
            numbers = gpu_numbers.numbers_of(self.numbered, self.confinement.closed_devices)
            env |= gpu_numbers.variables(env, numbers)
        user = self.account.ids if self.account else None
        return Orders(self.confinement, env, tuple(folders), tuple(map(os.fsencode, argv)), user)


class Sandboxes:
    def __init__(self, plan: WorkerPlan, state: Home) -> None:
        """Raises if jobs cannot run as one of the plan's users."""
        self._plan, self._state = plan, state
        self._users = dict(plan.users)
        names = sorted({plan.run_as, *self._users.values()} - {""})
        self.job_dirs = {name: admit(plan, state, name) for name in names}
        self.scratch = Scratch(plan.scratch, state)
        self.level = "none"
        """Until a better one is proved."""
        self.device_files: dict[str, bytes] = {}
        """Of the host's GPUs, by the UUID of each card and of its slices."""
        self.numbers_gpus = False
        self._installation = protected.installation()
        self._hidden: dict[bool, tuple[float, tuple[bytes, ...]]] = {}
        self._list, self._listed_at = bytes(private_paths.folder()), 0
        self._homes: dict[str, Home] = {}

    def _job_dirs_of(self, tenant: str) -> JobDirs | None:
        return self.job_dirs.get(self._users.get(tenant, self._plan.run_as))

    def account_of(self, tenant: str) -> JobUser | None:
        return job_dirs.account if (job_dirs := self._job_dirs_of(tenant)) else None

    def base_of(self, tenant: str) -> Home:
        """The state directory, or what stands in for it for the tenant's user."""
        return job_dirs.home if (job_dirs := self._job_dirs_of(tenant)) else self._state

    def home_of(self, tenant: str) -> Home:
        if tenant not in self._homes:
            self._homes[tenant] = Home(self.base_of(tenant).path.resolve()).of_tenant(tenant)
        return self._homes[tenant]

    def make_home(self, tenant: str) -> Home:
        home = self.home_of(tenant)
        if job_dirs := self._job_dirs_of(tenant):
            job_dirs.make_for(home)
        else:
            for folder in (home.code, home.spill, home.kernels, home.work):
                if not os.path.isdir(folder):
                    home.path.parent.mkdir(0o700, exist_ok=True)
                    folder.mkdir(0o700, parents=True, exist_ok=True)
        return home

    def _hidden_from(self, is_guest: bool) -> tuple[bytes, ...]:
        """A coordinator that starts after its worker adds files."""
        until, paths = self._hidden.get(is_guest, (0.0, ()))
        listed_at = _changed_at(self._list) if is_guest else self._listed_at
        if (now := time.monotonic()) > until or listed_at != self._listed_at:
            self._listed_at = listed_at
            state, own = self._state, [*filter(None, [self._plan.key]), str(self.scratch.root)]
            if is_guest:
                paths = protected.real(protected.from_guests(state, [*own, *self._plan.private]))
            else:
                paths = protected.real(protected.from_owner(state, own))
            self._hidden[is_guest] = now + _FRESH_SECONDS, paths
        return paths

    def closed_to_guests(self) -> list[str]:
        """The folders in which this user can make files, and a guest under Landlock cannot."""
        above = landlock.folders_above({*self._hidden_from(is_guest=True), *self._installation})
        return sorted(os.fsdecode(folder) for folder in above if os.access(folder, os.W_OK))

    def open(
        self,
        tenant: str,
        is_guest: bool,
        gpus: Sequence[str] = (),
        start: bytes = b"",
        session: str = "",
        gang: str = "",
        with_cache: bool = False,
        builds: bool = False,
        environment: Path | None = None,
        runs_image: bool = False,
    ) -> Sandbox:
        """For a process that starts in the folder `start`. Raises OSError.

        `gang` names an attempt whose ranks share memory. Engines have the prompt cache. Only
        one that `builds` can change environments. `environment` is the mark of one that it uses.
        """
        account, home = self.account_of(tenant), self.make_home(tenant)
        environments = home.environments(is_guest)
        if builds and (job_dirs := self._job_dirs_of(tenant)):
            job_dirs.make_own(environments)
        elif builds:
            environments.mkdir(0o700, exist_ok=True)
        with contextlib.ExitStack() as undo:
            if lock := _lock_as_used(environment) if environment else None:
                undo.callback(os.close, lock)
            scratch = self.scratch.temporary(account, session)
            undo.pop_all()
        sandbox = Sandbox(tenant, is_guest, account, home, Confinement(), scratch, None, lock)
        sandbox.numbered = self.device_files if self.numbers_gpus else {}
        if self.level == "none":
            return sandbox
        writable = [scratch.path, home.kernels, home.spill, home.work, *[environments] * builds]
        writable += [self.base_of(tenant).cache.resolve()] if with_cache else []
        if account and account.home.is_relative_to(self.base_of(tenant).path):
            writable.append(account.home.resolve())
        hidden, readable = self._hidden_from(is_guest), (*self._installation, bytes(home.code))
        readable += (bytes(environments),) if environment else ()
        sandbox.listed = {self._list: self._listed_at} if is_guest else {}
        if self.level == "landlock":
            if sandbox.is_trusted:
                hidden, readable = (_out_of_the_way(each, start) for each in (hidden, readable))
            above = landlock.folders_above({*hidden, *readable})
            if not account and os.fsencode(Path.home()) in above:
                protected.make_caches()
            sandbox.listed |= {folder: _changed_at(folder) for folder in above}
        elif gang:
            try:
                sandbox.shared_memory = self.scratch.shared_memory(account, gang)
            except OSError:
                self.close(sandbox)
                raise
        own = {self.device_files.get(gpu) for gpu in gpus}
        sandbox.confinement = Confinement(
            self.level,
            hidden,
            readable,
            tuple(map(os.fsencode, writable)),
            () if None in own else tuple(set(self.device_files.values()) - own),
            os.fsencode(sandbox.shared_memory.path) if sandbox.shared_memory else b"",
            self._plan.max_processes * _TASKS_PER_PROCESS,
            runs_image=runs_image,
        )
        return sandbox

    def close(self, sandbox: Sandbox, comes_back: bool = False) -> None:
        """A session that `comes_back` keeps what it has in its scratch."""
        self.scratch.release(sandbox.scratch, comes_back)
        if sandbox.shared_memory:
            self.scratch.release(sandbox.shared_memory)
        if sandbox.environment_lock is not None:
            os.close(sandbox.environment_lock)
            sandbox.environment_lock = None
