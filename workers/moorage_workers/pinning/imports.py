"""Has Python read the user's source files from a code snapshot, under their own paths.

So `__file__` is in the project, and data beside it is live. Importing this module pins what
`MOORAGE_PINNED` says. It runs in any Python from 3.7 on, and needs nothing else of Moorage.
"""

from __future__ import annotations

import _imp
import builtins
import io
import linecache
import os
import sys
from importlib import machinery

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python in a job.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import CodeType
    from typing import Any

VARIABLE = "MOORAGE_PINNED"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_LOADERS: Any = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)

_snapshot = ""
_roots: list[tuple[str, str]] = []
"""Each as it is on this host, and in the snapshot."""
_lines: set[str] = set()
used: set[str] = set()
"""The files of the snapshot that were run, by their paths in it."""


def encode(snapshot: str, roots: Sequence[tuple[str, str]]) -> str:
    """The value of `VARIABLE`."""
    paths = [snapshot, *(path for root in roots for path in root)]
    return ":".join(os.fsencode(path).hex() for path in paths)


def _translations(path: str, source: int) -> list[str]:
    return [
        root[1 - source] + path[len(root[source]) :]
        for root in _roots
        if (path + "/").startswith(root[source] + "/")
    ]


def _stored(path: object, exists: Callable[[str], bool]) -> str | None:
    if not isinstance(path, str):
        return None
    try:
        found = _translations(os.path.abspath(path), 0)
        if not found and "-packages/" not in path and not path.startswith(_STANDARD_LIBRARY):
            found = _translations(os.path.realpath(path), 0)
    except (OSError, ValueError):  # The current directory is gone, or it is no path.
        return None
    return next(filter(exists, found), None)


def stored_file(path: object) -> str | None:
    """Where the snapshot has this file, if it does."""
    return _stored(path, os.path.isfile)


def _live(stored: str) -> str:
    return (*_translations(stored, 1), stored)[0]


def _from_snapshot(method: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    def read(loader: Any, name: str) -> Any:
        stored = stored_file(loader.path)
        if not stored:
            if name == "_pytest.debugging":  # By now it has imported its rewriter.
                _pin_pytest(sys.modules.get("_pytest.assertion.rewrite"))
            return method(loader, name)
        used.add(stored[len(_snapshot) :])
        twin = object.__new__(type(loader))
        vars(twin).update(vars(loader), path=stored)
        found = method(twin, name)
        if not isinstance(found, str):
            _imp._fix_co_filename(found, loader.path)  # type: ignore[attr-defined]
        return found

    return read


def _pin_pytest(rewriter: Any) -> None:
    """It reads tests and `conftest.py` by itself, and keeps their bytecode."""
    if not (hasattr(rewriter, "_rewrite_test") and hasattr(rewriter, "_read_pyc")):
        return
    rewrite, read_cached = rewriter._rewrite_test, rewriter._read_pyc

    def rewrite_pinned(path: Any, *rest: Any) -> Any:
        status, code = rewrite(type(path)(stored_file(str(path)) or path), *rest)
        _imp._fix_co_filename(code, str(path))  # type: ignore[attr-defined]
        return status, code

    def read_unless_pinned(path: Any, *rest: Any) -> Any:
        return None if stored_file(str(path)) else read_cached(path, *rest)

    rewriter._rewrite_test, rewriter._read_pyc = rewrite_pinned, read_unless_pinned


class _Open:
    """For `exec(open("config.py").read())`. Other readers, such as formatters, get the live file.

    It is no function, since that would become a method where a class keeps `open`.
    """

    def __init__(self, real: Any) -> None:
        self.__wrapped__, self.__name__, self.__qualname__ = real, "open", "open"
        self.__module__, self.__doc__ = "io", real.__doc__

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, file: Any, mode: str = "r", *rest: Any, **more: Any) -> Any:
        path = os.fspath(file) if isinstance(file, os.PathLike) else file
        if isinstance(path, str) and path.endswith(".py") and mode in ("r", "rb", "rt"):
            frame = sys._getframe().f_back
            while frame and frame.f_globals.get("__name__", "").startswith("pathlib"):
                frame = frame.f_back
            if not frame or "exec" in frame.f_code.co_names:  # Tracebacks are printed from C.
                file = stored_file(path) or file
        return self.__wrapped__(file, mode, *rest, **more)


class _Finder(machinery.FileFinder):
    """Also finds what has been deleted or moved since the submission."""

    def __init__(self, path: str, stored: str) -> None:
        super().__init__(path, *_LOADERS)
        self._stored = stored

    def find_spec(self, name: str, target: Any = None) -> machinery.ModuleSpec | None:
        tail = name.rpartition(".")[2]
        stem, found = os.path.join(self._stored, tail), super().find_spec(name, target)
        is_top = self._stored == _snapshot
        folder = _live(stem) if is_top else os.path.join(self.path, tail)
        if os.path.isfile(f"{stem}/__init__.py"):
            return _spec(name, f"{folder}/__init__.py", folder)
        is_compiled = found and isinstance(found.loader, machinery.ExtensionFileLoader)
        if os.path.isfile(f"{stem}.py") and not is_compiled:
            return _spec(name, _live(f"{stem}.py") if is_top else f"{folder}.py", None)
        if os.path.isdir(stem) and not (found and found.loader):
            found = machinery.ModuleSpec(name, None)
            found.submodule_search_locations = [folder]
        return found


def _spec(name: str, path: str, package: str | None) -> machinery.ModuleSpec:
    spec = machinery.ModuleSpec(name, machinery.SourceFileLoader(name, path), origin=path)
    spec.has_location, spec.submodule_search_locations = True, [package] if package else None
    return spec


class _Script:
    """Python asks the path hooks about its script, in case that is an archive with a `__main__`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, target: Any = None) -> machinery.ModuleSpec | None:
        if name != "__main__":
            return None
        spec = machinery.ModuleSpec(name, self, origin=self._path)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", "<pinned script>", "exec")

    def run(self, names: dict[str, Any]) -> None:
        is_program = sys._getframe(3).f_code.co_name == "_run_module_as_main"
        sys.path.remove(self._path)
        if is_program and not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._path)))
        loader = machinery.SourceFileLoader("__main__", self._path)
        names.update(__loader__=loader, __spec__=None, __package__=None, __cached__=None)
        try:
            exec(compile(_read(stored_file(self._path)) or b"", self._path, "exec"), names)
        except Exception as error:
            if not is_program or sys.excepthook is not sys.__excepthook__:
                raise
            import traceback  # Python's own printer would show the live file's lines.

            trace = error.__traceback__
            traceback.print_exception(type(error), error, trace and trace.tb_next)
            sys.exit(1)

    def exec_module(self, module: object) -> None:
        raise ImportError(f"{self._path} is a script")


def _read(path: str | None) -> bytes | None:
    try:
        with open(path or "", "rb") as file:
            return file.read()
    except OSError:
        return None


def _path_hook(path: str) -> Any:
    folder = _snapshot if path == _snapshot else _stored(path, os.path.isdir)
    if folder:
        return _Finder(path, folder)
    stored = None if path.endswith((".zip", ".egg", ".whl", ".pyz")) else stored_file(path)
    if stored and _read(stored) != _read(path):
        return _Script(path)
    raise ImportError


def _install() -> None:
    loader: Any = machinery.SourceFileLoader
    loader.get_code = _from_snapshot(loader.get_code)
    loader.get_source = _from_snapshot(loader.get_source)
    sys.path_hooks.insert(0, _path_hook)
    if hasattr(io, "open_code"):  # For runpy, pdb and the profilers.
        open_code = io.open_code
        io.open_code = lambda path: open_code(stored_file(path) or path)
    builtins.open = io.open = _Open(io.open)
    update = linecache.updatecache

    def pinned_lines(filename: str, module_globals: Any = None) -> list[str]:
        """For tracebacks, and for compilers that go by `inspect.getsource`."""
        stored = stored_file(filename)
        if not stored:
            return update(filename, module_globals)
        lines = update(stored)
        linecache.cache[filename] = len(lines), None, lines, filename
        _lines.add(filename)
        return lines

    linecache.updatecache = pinned_lines


def pin(value: str) -> None:
    """Pin these files, and no longer any others. `value` is from `encode`."""
    global _snapshot
    _snapshot, *paths = (os.fsdecode(bytes.fromhex(path)) for path in value.split(":"))
    roots = [(paths[at], paths[at + 1]) for at in range(0, len(paths), 2)]
    _roots[:] = dict.fromkeys([*roots, *((os.path.realpath(live), at) for live, at in roots)])
    if _path_hook not in sys.path_hooks:
        _install()
    while _lines:
        linecache.cache.pop(_lines.pop(), None)
    sys.path_importer_cache.clear()


if os.environ.get(VARIABLE):
    pin(os.environ[VARIABLE])
