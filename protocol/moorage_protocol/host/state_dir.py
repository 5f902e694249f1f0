"""The layout of a state directory, and the locks that show who is alive in it."""

import fcntl
import hashlib
import json
import os
import re
import stat
from functools import cached_property
from pathlib import Path

from moorage_protocol.errors import DirectoryError
from moorage_protocol.host import private_paths

TOKEN_SIZE = 32
_SOCKET_PATH_LIMIT = 100
_OWN = (
    *("log.sqlite", "log.sqlite-wal", "log.sqlite-shm", "store.json", "run"),
    *("signing.key", "transport.key", "secrets.key", "checkpoints", "payloads", "fetched"),
    *("code", "cache", "spill", "kernels", "tenants", "jobs", "copies", "history", "bucket.id"),
)
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)


class Home:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.log = self.path / "log.sqlite"
        self.payloads = self.path / "payloads"
        self.code = self.path / "code"
        self.cache = self.path / "cache"
        self.spill = self.path / "spill"
        self.work = self.path / "work"
        """For copies of projects that this host lacks. What jobs write there stays."""
        self.kernels = self.path / "kernels"
        self.tenants = self.path / "tenants"
        self.jobs = self.path / "jobs"
        """A link to the folders of jobs that run as another user, if any have."""
        self.checkpoints = self.path / "checkpoints"
        self.history = self.path / "history"
        self.store = self.path / "store.json"
        self.bucket = self.path / "bucket.id"
        """If this file is there, large payloads are in a bucket."""
        self.run = self.path / "run"
        self.coordinator_lock = self.run / "coordinator.lock"

    @property
    def signing_key(self) -> Path:
        return self._followed("signing.key")

    @property
    def transport_key(self) -> Path:
        return self._followed("transport.key")

    @property
    def secrets_key(self) -> Path:
        return self._followed("secrets.key")

    def environments(self, of_guests: bool) -> Path:
        """In a tenant's folder. A guest's build must not change what the owner's jobs run."""
        return self.path / ("guests-environments" if of_guests else "environments")

    def own_entries(self) -> list[Path]:
        return [self.path / name for name in _OWN]

    def of_tenant(self, tenant: str) -> "Home":
        """Its jobs' code, kernels, spilled state and copies of projects."""
        is_plain = _PLAIN_NAME.fullmatch(tenant)
        return Home(self.tenants / (tenant if is_plain else f"_{self.cache_of(tenant).name}"))

    def token(self) -> bytes:
        """Who can read this owns the cluster. Reaching its socket is not enough."""
        with open(os.open(self.run / "token", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if len(token := file.read()) != TOKEN_SIZE:
                file.seek(0)
                file.write(token := os.urandom(TOKEN_SIZE // 2).hex().encode())
                file.truncate()
            return token

    def _followed(self, name: str) -> Path:
        """A key in a shared directory is made where its link leads, and not over the link."""
        path = self.path / name
        return path.resolve() if os.path.islink(path) else path

    @property
    def has_log(self) -> bool:
        """Its own, or one in a database."""
        return os.path.exists(self.log) or os.path.exists(self.store)

    def prepare(self) -> None:
        """Create what is missing, closed to other users."""
        if not str(self.path).isprintable():
            raise DirectoryError(f"the path of a state directory must be text, not {self.path!r}")
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A directory that also holds other files keeps its mode; what we put in it is closed.
            ours = [] if any(self.path.iterdir()) else [self.path]
            caches = self.code, self.cache, self.spill, self.kernels
            for folder in (*ours, self.run, self.payloads, *caches):
                if folder.is_symlink() and not folder.exists() and self.store.exists():
                    continue  # The shared directory has moved; the coordinator mends the link.
                folder.mkdir(mode=0o700, exist_ok=True)
                status = folder.stat()
                if status.st_uid != os.geteuid():
                    raise DirectoryError(
                        f"{folder} belongs to another user. Choose a directory of your own."
                    )
                if stat.S_IMODE(status.st_mode) != 0o700:
                    folder.chmod(0o700)
        except OSError as error:
            raise DirectoryError(f"cannot use {self.path} as a state directory: {error}") from None
        private_paths.add(self.path)

    @cached_property
    def address(self) -> str:
        path = str(self.run / "socket")
        if len(os.fsencode(path)) > _SOCKET_PATH_LIMIT or not path.isascii():
            # A socket's path is short, so reach it through a descriptor of its directory.
            path = f"/proc/self/fd/{os.open(self.run, os.O_PATH | os.O_DIRECTORY)}/socket"
        return f"ipc://{path}"

    @property
    def jobs_address(self) -> str:
        """Where this host's jobs reach the coordinator, with a key. No sandbox hides it."""
        return f"ipc://@moorage-{hashlib.sha256(self.token()).hexdigest()[:32]}"

    def cache_of(self, tenant: str) -> Path:
        """Where engines keep a tenant's part of the prompt cache."""
        return self.cache / hashlib.sha256(json.dumps(tenant).encode()).hexdigest()[:32]

    def code_folders(self) -> list[Path]:
        """Wherever code is unpacked, or an earlier release did that."""
        homes = [self, *self.annexes()]
        homes += [Home(path) for home in homes for path in home.tenants.glob("*")]
        return [home.code for home in homes]

    def annexes(self) -> list["Home"]:
        """What stands in for it, for each other user that jobs have run as."""
        try:
            root = self.path / self.jobs.readlink()
            status = root.lstat()
        except OSError:
            return []
        # Once a reboot has taken the folder, anyone can put something under its name.
        is_ours = status.st_uid == os.geteuid() and stat.S_ISDIR(status.st_mode)
        return [Home(path) for path in root.glob("user-*")] if is_ours else []

    def worker_lock(self, name: str) -> Path:
        return self.run / f"worker-{name}.lock"


def take_lock(path: Path, owner: str) -> bool:
    """Hold `path` until this process ends, unless another one does."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return False
    os.pwrite(descriptor, owner.ljust(32).encode(), 0)
    return True


def lock_owner(path: Path) -> str | None:
    """Who holds `path`, or None. The holder must not ask: closing the file would release it."""
    try:
        file = path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return None
    with file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return file.read().decode().strip()
    return None


def refuse_second_coordinator(home: Home) -> None:
    if (pid := lock_owner(home.coordinator_lock)) is not None:
        raise DirectoryError(
            f"another coordinator (pid {pid}) is already running in {home.path}. "
            "Connect to it, stop it, or choose another directory."
        )
