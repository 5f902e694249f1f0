"""Where a job's packages are named: a project's files, a script's header, and `requirements`."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text_files import decode_text, read_text_file
from moorage_protocol.format.toml_text import parse_toml

OWN_SERIES = "{}.{}".format(*sys.version_info)
LOCKS = "uv.lock", "pylock.toml", "poetry.lock", "pdm.lock"
_HEADER = re.compile(r"(?m)^# /// script[ \t]*\n((?:#.*\n)*?)# ///[ \t]*$")


class Declarations(NamedTuple):
    requirements: tuple[str, ...] = ()
    project: Path | None = None
    """The file that names its packages."""
    script: Path | None = None
    """One with a header that does."""
    python: str = ""
    image: str = ""

    @property
    def folder(self) -> Path:
        return self.project.parent if self.project else Path.cwd()


def table_of(path: Path) -> dict[str, Any]:
    return parse_toml(read_text_file(path), path) if path.is_file() else {}


def header_of(script: Path) -> dict[str, Any] | None:
    """Its inline metadata."""
    try:
        found = _HEADER.search(decode_text(script.read_bytes(), "replace"))
    except OSError:
        return None
    return parse_toml(re.sub(r"(?m)^# ?", "", found[1]), script) if found else None


def project_file(path: Path) -> Path:
    """Of a folder, the most exact that it has. A lock file beside a pyproject.toml is that's."""
    if not path.exists():
        raise InvalidValue(f"project: {path} does not exist")
    if path.name == "pyproject.toml":
        path = path.parent
    if not path.is_dir():
        return path
    described = table_of(path / "pyproject.toml").get("project", {})
    names = [*LOCKS, *["pyproject.toml"] * ("dependencies" in described), "requirements.txt"]
    names += ["pyproject.toml"] * bool(described)
    if not (found := [path / name for name in names if (path / name).is_file()]):
        raise InvalidValue(
            f"project: {path} has no lock file, requirements.txt, or pyproject.toml with [project]"
        )
    return found[0]


def included(listing: Path, depth: int = 8) -> Iterator[Path]:
    """The files that a requirements file names with -r or -c."""
    text = decode_text(listing.read_bytes(), "replace") if depth and listing.is_file() else ""
    for name in re.findall(r"(?m)^[ \t]*(?:-[rc]|--requirement|--constraint)[ =]*(\S+)", text):
        yield listing.parent / name
        yield from included(listing.parent / name, depth - 1)


def locked_versions(lock: Path) -> list[str]:
    """Those of its packages that come from an index, and that it has in only one version."""
    table, versions = table_of(lock), dict[str, set[str]]()
    for package in table.get("packages") or table.get("package") or ():
        if isinstance(package, dict) and "version" in package and "name" in package:
            versions.setdefault(package["name"], set()).add(package["version"])
    return [f"{name}=={min(each)}" for name, each in versions.items() if len(each) == 1]


def python_range(declared: Declarations) -> str:
    ranges = [(header_of(declared.script) or {}).get("requires-python")] if declared.script else []
    if declared.project:
        described = table_of(declared.folder / "pyproject.toml").get("project", {})
        ranges.append(described.get("requires-python"))
    return ",".join(str(each) for each in ranges if each)


def allows(versions: str, series: str) -> bool:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        wanted = SpecifierSet(versions)
    except InvalidSpecifier:
        raise InvalidValue(f"requires-python: {versions!r} is not a range of versions") from None
    return any(f"{series}.{patch}" in wanted for patch in range(40))


def choose_python(declared: Declarations, is_pickled: bool, of_workers: Iterable[str]) -> str:
    """A function's bytecode needs this process's series. Otherwise the workers' is best."""
    versions, choices = python_range(declared), [declared.python]
    if is_pickled:
        if declared.python not in ("", OWN_SERIES) or not allows(versions, OWN_SERIES):
            raise InvalidValue(
                f"a function runs on the Python that submits it, {OWN_SERIES}, and not on "
                f"{declared.python or versions}. Submit it from that, or run it as a command."
            )
        return OWN_SERIES
    if not declared.python:
        chosen = declared.folder / ".python-version"
        named = read_text_file(chosen) if declared.project and chosen.is_file() else ""
        choices = [*re.findall(r"(?m)^[^#\d]*(3\.\d+)", named)[:1], *of_workers, OWN_SERIES]
        choices += (f"3.{minor}" for minor in (*range(11, 20), 10, 9, 8))
    if not (fitting := [series for series in choices if allows(versions, series)]):
        raise InvalidValue(
            f"Python {declared.python or 3} is not within requires-python {versions}"
        )
    return fitting[0]
