"""The options of a job, checked when they are given."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from moorage.client.code import shipped
from moorage.client.environments.declarations import project_file
from moorage.client.jobs.job import Job
from moorage.client.jobs.terms import read_needs, read_priority
from moorage.settings import read_secret_name
from moorage_protocol import limits
from moorage_protocol.capabilities.kernel_requirements import RequiredCapabilities
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.format.times import parse_start
from moorage_protocol.format.values import read_count, read_flag, read_text, read_title
from moorage_protocol.model.work import Recovery
from moorage_protocol.payloads.file_bundle import is_inside

StrPath = str | os.PathLike[str]
Jobs = Job[Any] | str | Iterable[Job[Any] | str]
Failure = type[BaseException] | int | str


class Given(TypedDict, total=False):
    """What `Client.options` takes. None restores a default."""

    needs: Needs | RequiredCapabilities | Mapping[str, object] | str | None
    retries: int | None
    timeout: float | timedelta | str | None
    priority: int | None
    preemptible: bool | None
    key: str | None
    wait: bool | None
    name: str | None
    tags: Iterable[str] | Mapping[str, object] | None
    cwd: StrPath | None
    env: Mapping[str, object] | None
    secrets: str | Iterable[str] | None
    python: StrPath | None
    requirements: str | Iterable[str] | None
    project: StrPath | None
    image: StrPath | None
    code: StrPath | Iterable[StrPath] | Literal[False] | None
    fresh: bool | None
    after: Jobs | None
    after_any: Jobs | None
    retry_on: Failure | Iterable[Failure] | None
    grace: float | timedelta | str | None
    hold: bool | None
    start_at: datetime | timedelta | str | None
    outputs: StrPath | Iterable[StrPath] | None
    inputs: Jobs | Mapping[str, Job[Any] | str] | None
    detached: bool | None
    resident: str | None
    restart: Literal["always", "never"] | None
    health: str | None
    recovery: Recovery | None
    checkpoint_every: int | None
    checkpoint_after: float | timedelta | str | None
    idle_timeout: float | timedelta | str | None


def several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _key(value: object, option: str) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidValue(f"{option}: {value!r} is not a piece of text")
    return value


def read_tags(value: object, option: str = "tags") -> tuple[str, ...]:
    items = [f"{k}={v}" for k, v in value.items()] if isinstance(value, Mapping) else value
    tags = sorted({read_title(tag, option) for tag in several(items)})
    if len(tags) > limits.TAGS:
        raise InvalidValue(f"{option}: a job takes at most {limits.TAGS}")
    return tuple(tags)


def system_bytes(value: Any, option: str) -> bytes:
    try:
        data = os.fsencode(value)
    except (TypeError, ValueError):
        raise InvalidValue(f"{option}: {value!r} is not text or a path") from None
    if b"\0" in data:
        raise InvalidValue(f"{option}: {value!r} holds a NUL character")
    return data


def _path(value: object, option: str) -> bytes:
    return os.path.abspath(os.path.expanduser(system_bytes(value, option)))


def _python(value: object, option: str) -> bytes:
    if isinstance(value, float):
        raise InvalidValue(f"{option}: give a version as text, since 3.10 would be 3.1")
    name = system_bytes(value, option)
    return _path(name, option) if b"/" in name else name


def _requirements(value: object, option: str) -> tuple[str, ...]:
    lines = []
    for each in several(value):
        text = os.fsdecode(system_bytes(each, option)).strip()
        if text.endswith((".txt", ".toml", ".lock")) and not text.startswith("-"):
            raise InvalidValue(f"{option}: {text} is a file. Give it as project (--project).")
        is_path = text.startswith((".", "~")) or (text.endswith(".whl") and os.path.exists(text))
        lines.append(os.fsdecode(_path(text, option)) if is_path else text)
    return tuple(filter(None, lines))


def _image(value: object, option: str) -> str:
    text = os.fsdecode(system_bytes(value, option)).strip()
    if not (text.startswith((".", "/", "~")) or text.endswith((".tar", ".tar.gz", ".tgz"))):
        return text
    if not os.path.isfile(path := os.fsdecode(_path(text, option))):
        raise InvalidValue(f"{option}: there is no file {path}")
    return path


def _project(value: object, option: str) -> Path:
    return project_file(Path(os.fsdecode(_path(value, option))))


def read_env(value: object, option: str) -> tuple[tuple[bytes, bytes], ...]:
    if not isinstance(value, Mapping):
        raise InvalidValue(f"{option}: expected a mapping of names to values")
    pairs = []
    for name, text in value.items():
        if not (key := system_bytes(name, option)) or b"=" in key:
            raise InvalidValue(f"{option}: {name!r} is not the name of a variable")
        if key == b"CUDA_VISIBLE_DEVICES":
            raise InvalidValue(f"{option}: the worker sets {name}. Choose a device with needs.")
        plain = str(text) if isinstance(text, int | float) else text
        pairs.append((key, system_bytes(plain, f"{option} {name}")))
    return tuple(sorted(pairs))


def _secrets(value: object, option: str) -> tuple[str, ...]:
    """An error does not repeat what it was given, which may be a value."""
    if isinstance(value, Mapping):
        raise InvalidValue(f"{option}: give only names. Values go to client.secrets.set().")
    groups = (each.split(",") if isinstance(each, str) else [each] for each in several(value))
    names = sorted({read_secret_name(name) for group in groups for name in group})
    if len(names) > limits.SECRETS:
        raise InvalidValue(f"{option}: a job takes at most {limits.SECRETS}")
    return tuple(names)


def _code(value: object, option: str) -> tuple[Path, ...] | Literal[False]:
    if value is False:
        return False
    paths = tuple(dict.fromkeys(Path(os.fsdecode(_path(item, option))) for item in several(value)))
    shipped.check(paths)
    return paths


def _after(value: object, option: str) -> tuple[str, ...]:
    return tuple(read_text(getattr(job, "id", job), option) for job in several(value))


def _failure(value: object, option: str) -> str:
    if isinstance(value, type) and issubclass(value, BaseException):
        value = value.__name__
    word = str(value).strip().rpartition(".")[2]
    if word.lower() in ("timeout", "jobtimedout"):
        return "timeout"
    if word.isascii() and word.isdigit() and 0 < int(word[:9]) < 256 and "." not in str(value):
        return str(int(word))
    if not (isinstance(value, str) and word.isidentifier()):
        raise InvalidValue(f'{option}: {value!r} is no exception, exit status or "timeout"')
    return read_text(word, option)


def _failures(value: object, option: str) -> tuple[str, ...]:
    groups = (each.split(",") if isinstance(each, str) else [each] for each in several(value))
    words = sorted({_failure(each, option) for group in groups for each in group})
    if len(words) > limits.TAGS:
        raise InvalidValue(f"{option}: a job takes at most {limits.TAGS}")
    return tuple(words)


def _grace(value: object, option: str) -> float:
    if (seconds := parse_seconds(value, option)) > limits.GRACE_SECONDS:
        raise InvalidValue(f"{option}: the limit is {limits.GRACE_SECONDS} s")
    return seconds


def _outputs(value: object, option: str) -> tuple[bytes, ...]:
    paths = [system_bytes(each, option) for each in several(value)]
    for path in paths:
        if not is_inside(path) or path.startswith(b"~"):
            raise InvalidValue(f"{option}: {os.fsdecode(path)!r} is not within the job's directory")
    return tuple(dict.fromkeys(map(os.path.normpath, paths)))


def _inputs(value: object, option: str) -> tuple[tuple[bytes, str], ...]:
    """An empty name stands for the job's id."""
    if not isinstance(value, Mapping):
        return tuple((b"", job) for job in _after(value, option))
    pairs = [(system_bytes(name, option), _after(job, option)) for name, job in value.items()]
    if not all(len(jobs) == 1 and (is_inside(name) or not name) for name, jobs in pairs):
        raise InvalidValue(f"{option}: give one job for each name, and names of plain folders")
    return tuple((name, jobs[0]) for name, jobs in pairs)


def _health(value: object, option: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"/[!-~]{0,255}", value.strip()):
        raise InvalidValue(f"{option}: {value!r} is not a path on the service's port, like /health")
    return value.strip()


def _restart(value: object, option: str) -> bool:
    if value not in ("always", "never"):
        raise unknown(option, str(value), ("always", "never"))
    return value == "always"


def _recovery(value: object, option: str) -> object:
    if value not in get_args(Recovery):
        raise unknown(option, str(value), get_args(Recovery))
    return value


def _steps(value: object, option: str) -> int:
    if not (count := read_count(value, option)):
        raise InvalidValue(f"{option}: give 1 or more steps")
    return count


_READERS: dict[str, Callable[[Any, str], object]] = {
    "needs": read_needs,
    "retries": read_count,
    "timeout": parse_seconds,
    "priority": read_priority,
    "preemptible": read_flag,
    "key": _key,
    "wait": read_flag,
    "name": read_title,
    "tags": read_tags,
    "cwd": _path,
    "env": read_env,
    "secrets": _secrets,
    "python": _python,
    "requirements": _requirements,
    "project": _project,
    "image": _image,
    "code": _code,
    "fresh": read_flag,
    "after": _after,
    "after_any": _after,
    "retry_on": _failures,
    "grace": _grace,
    "hold": read_flag,
    "start_at": parse_start,
    "outputs": _outputs,
    "inputs": _inputs,
    "detached": read_flag,
    "resident": read_text,
    "restart": _restart,
    "health": _health,
    "recovery": _recovery,
    "checkpoint_every": _steps,
    "checkpoint_after": parse_seconds,
    "idle_timeout": parse_seconds,
}


@dataclasses.dataclass(frozen=True)
class Options:
    needs: Needs = dataclasses.field(default_factory=Needs)
    retries: int | None = None
    timeout: float = 0
    priority: int = 0
    preemptible: bool = False
    key: str = ""
    wait: bool = False
    name: str = ""
    tags: tuple[str, ...] = ()
    cwd: bytes = b""
    env: tuple[tuple[bytes, bytes], ...] = ()
    secrets: tuple[str, ...] = ()
    python: bytes = b""
    requirements: tuple[str, ...] = ()
    project: Path | None = None
    """The file that names its packages."""
    image: str = ""
    code: tuple[Path, ...] | Literal[False] = ()
    """What to send along whole; or False, to pin nothing."""
    fresh: bool = False
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    retry_on: tuple[str, ...] = ()
    grace: float = 0
    hold: bool = False
    start_at: int = 0
    outputs: tuple[bytes, ...] = ()
    inputs: tuple[tuple[bytes, str], ...] = ()
    detached: bool = False
    resident: str = ""
    restart: bool = False
    health: str = ""
    recovery: Recovery = "auto"
    checkpoint_every: int = 1000
    checkpoint_after: float = 60
    idle_timeout: float = 0
    own_code: bool = False
    """Its jobs call Moorage's own functions, so any Python can run them."""
    stdin: Literal["", "input", "terminal"] = ""

    @property
    def series(self) -> str:
        """If `python` names a version, and not a program."""
        return found[1].decode() if (found := re.fullmatch(rb"(3\.\d+)", self.python)) else ""

    @property
    def has_environment(self) -> bool:
        return bool(self.requirements or self.project or self.series or self.image)

    def changed(self, given: Mapping[str, object]) -> "Options":
        changes: dict[str, Any] = {}
        for option, value in given.items():
            if option in Needs.__struct_fields__ and option not in _READERS:
                raise InvalidValue(f"{option} is a need: options(needs=Needs({option}=...))")
            if option not in _READERS:
                raise unknown("option", option, _READERS)
            unset = value is None
            changes[option] = (
                getattr(Options(), option) if unset else _READERS[option](value, option)
            )
        options = dataclasses.replace(self, **changes)
        if options.image and (options.requirements or options.project or options.python):
            raise InvalidValue("image: it has its own packages, so give no others and no python")
        if options.has_environment and options.python and not options.series:
            raise InvalidValue("python: with requirements or a project, give a series such as 3.12")
        is_other = options.python or options.has_environment
        if is_other and (options.needs.python or options.needs.packages):
            raise InvalidValue(
                "python: a worker reports on its own interpreter only, so the needs `python` and "
                "`packages` cannot be checked for another. Select such workers by a label."
            )
        return options
