"""A kernel's source, with everything that compiling it elsewhere takes."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text_files import decode_text
from moorage_protocol.nvrtc import binding, host_headers, stub_headers
from moorage_protocol.nvrtc.false_branches import without_false_branches
from moorage_protocol.nvrtc.tokens import without_comments
from moorage_protocol.record import Pairs, Record

_INCLUDE = re.compile(
    r"""(?:^[ \t]*\#[ \t]*include|\b__has_include[ \t]*\()[ \t]*("[^"\n]+"|<[^<>\n]+>)""", re.M
)
_PATH = re.compile(r"[^\n;{}#]*\.(?:cu|cuh|cpp|cc|c|h|hpp|ptx)|[\w.~-]*(?:/[\w.-]+)+", re.I)
_MACRO = re.compile(r"[A-Za-z_]\w*(?:\([\w\s,.]*\))?")
_OPTION = re.compile(
    r"""--?(?: use_fast_math | extra-device-vectorization | restrict | device-(?:int|float)128
    | (?:ftz|prec-sqrt|prec-div|fmad)=(?:true|false) | maxrregcount=\d+ | std=c\+\+(?:14|17|20)
    | (?:[DU]|define-macro=|undefine-macro=)\w[^\s\0]* | lineinfo | generate-line-info | w
    | default-device | device-as-default-execution-space | diag-suppress=[\d,]+
    | (?:Xptxas|ptxas-options)=(?:-O[0-3]|-dlcm=\w+) )""",
    re.X,
)

Folders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Source(Record, frozen=True):
    """`name` is the kernel's C++ name, as in `saxpy`, `ns::f` or `gemm<float, 4>`."""

    text: str
    name: str
    file: str = "kernel.cu"
    headers: Pairs = ()
    defines: Pairs = ()
    options: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        code: str | os.PathLike[str],
        name: str,
        *,
        headers: Mapping[str, str] | None = None,
        defines: Mapping[str, object] | None = None,
        options: Iterable[str] = (),
        include_dirs: Folders = (),
        kept: Callable[[str], str] = without_false_branches,
    ) -> Self:
        """Checks CUDA C++ text, or reads a path, together with the headers that it includes."""
        folders = _folders(include_dirs)
        included = {
            _text("a header's name", k): kept(_text(k, v)) for k, v in (headers or {}).items()
        }
        if isinstance(code, os.PathLike):
            path = Path(code)
            gatherer = _Gatherer(path.parent, folders, included, kept)
            file, text = path.name, gatherer.text(_read(path, kept), _Folder("", ""))
        else:
            file, text = "kernel.cu", kept(_text("the kernel's source", code))
            if _PATH.fullmatch(text.strip()):
                raise InvalidValue(
                    f"the kernel's source {text!r} is a file's name, not CUDA C++. "
                    f"To read that file, pass pathlib.Path({text!r})."
                )
            if folders:
                text = _Gatherer(folders[0], folders, included, kept).text(text, None)
        if re.search(r"[\n;{}#\"]|^\s*&", _text("the kernel's name", name)):
            raise InvalidValue(f"{name!r} is not a kernel's name. Write it as in 'gemm<float, 4>'.")
        macros = sorted(_define(*item) for item in (defines or {}).items())
        flags = tuple(map(_option, options.split() if isinstance(options, str) else options))
        return cls(text, name.strip(), file, tuple(sorted(included.items())), tuple(macros), flags)

    @property
    def files(self) -> dict[str, str]:
        """The text of the main file and of each header."""
        return {**dict(self.headers), self.file: self.text}


def _text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidValue(f"{what} is of type {type(value).__name__}. Pass a str.")
    text = re.sub(r"\r\n?", "\n", value.removeprefix("\ufeff"))
    if bad := re.search("[\0\ud800-\udfff]", text):
        line = text.count("\n", 0, bad.start()) + 1
        raise InvalidValue(
            f"{what} has the character {bad[0]!r} in line {line}, so it is not source text. "
            "Remove it, or save the file as UTF-8."
        )
    return text


def _define(name: str, value: object) -> tuple[str, str]:
    if not _MACRO.fullmatch(_text("a define's name", name)):
        raise InvalidValue(f"{name!r} is not a macro's name. Write it as in 'TILE' or 'AT(i, j)'.")
    spelt = str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)
    return name, _text(f"the define {name}", spelt)


def _option(option: str) -> str:
    if _OPTION.fullmatch(_text("a compiler option", option)):
        return option
    if re.match(r"--?(arch|gpu-|gencode|code)", option):
        way_out = "Moorage chooses the architecture, for each worker. Leave it out."
    elif re.match(r"--?(I|include|pre-include)", option):
        way_out = "pass the folders as `include_dirs`, so that their headers reach the worker."
    else:
        way_out = (
            "choose from --use_fast_math, --ftz=, --prec-sqrt=, --prec-div=, --fmad=, --std=, "
            "--maxrregcount=, --restrict, --extra-device-vectorization, --device-int128, -D and -U."
        )
    raise InvalidValue(f"the compiler option {option!r} cannot be used: {way_out}")


def _read(path: Path, kept: Callable[[str], str]) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidValue(f"cannot read {path}: {error.strerror}. Check the path.") from None
    text = kept(_text(str(path), decode_text(data, errors="replace")))
    if (at := without_comments(text).find("\ufffd")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise InvalidValue(f"{path} is not UTF-8 in line {line}. Save it as UTF-8.")
    return text


def _folders(given: Folders) -> list[Path]:
    folders = [given] if isinstance(given, str | os.PathLike) else list(given)
    for folder in folders:
        if not isinstance(folder, str | os.PathLike) or not os.path.isdir(
            os.path.expanduser(folder)
        ):
            raise InvalidValue(
                f"the include folder {str(folder)!r} is not a folder. Check the path."
            )
    return [Path(folder).expanduser() for folder in folders]


class _Folder(NamedTuple):
    """Its paths from the main file's folder, with links followed and as the includes spell it."""

    real: str
    spelt: str


class _Gatherer:
    """Adds to `headers` what a text includes, by its path from `root`.

    The compiler reports the missing ones, as only it knows which #if holds.
    """

    def __init__(
        self,
        root: Path,
        folders: Sequence[Path],
        headers: dict[str, str],
        kept: Callable[[str], str],
    ) -> None:
        self._root, self._headers, self._kept = root.resolve(), headers, kept
        self._given = set(headers)
        self._folders = [folder.resolve() for folder in folders]

    def text(self, text: str, folder: _Folder | None) -> str:
        pieces, at = [], 0
        for match in _INCLUDE.finditer(without_comments(text)):
            written = match[1][1:-1].replace("\\", "/")
            if found := self._find(written, folder if match[1][0] == '"' else None):
                name, spelt = found
                # NVRTC knows a header by its spelling alone, so each file must have exactly one.
                pieces += [text[at : match.start(1)], f'"{name}"']
                at = match.end(1)
                if name not in self._headers:
                    self._headers[name] = ""  # Headers may include each other.
                    its_folder = _Folder(os.path.dirname(name), os.path.dirname(spelt))
                    self._headers[name] = self.text(
                        _read(self._root / name, self._kept), its_folder
                    )
        return "".join([*pieces, text[at:]])

    def _find(self, written: str, beside: _Folder | None) -> tuple[str, str] | None:
        """A header's name, and its path as spelt. The order is a C preprocessor's."""
        spelt = os.path.normpath(os.path.join(beside.spelt if beside else "", written))
        if beside and spelt in self._given:
            return spelt, spelt
        if beside and (name := self._name(self._root / beside.real / written)):
            return name, spelt
        from_root = os.path.normpath(written)
        if from_root in self._given:
            return from_root, from_root
        for folder in self._folders:
            if (name := self._name(folder / written)) and not _is_replaced(folder, written):
                return name, name
        # Where a preprocessor finds nothing, Moorage looks in two more places.
        for path in (spelt, from_root) if beside else ():
            if name := self._name(self._root / path):
                return name, path
        return None

    def _name(self, path: Path) -> str | None:
        if not os.path.isfile(path):
            return None
        # A link to a file includes from the link's folder, so only links to folders are followed.
        name = os.path.relpath(path.parent.resolve() / path.name, self._root)
        # Under its bare name, a project's "math.h" would be taken for <math.h> too.
        return f"./{name}" if name not in self._given and _is_the_systems(name) else name


def _is_the_systems(header: str) -> bool:
    """Whether NVRTC has a header of that name, or is given one."""
    return header in stub_headers.HOST_HEADERS or (
        host_headers.is_the_compilers(header) and binding.has_header(header)
    )


def _is_replaced(folder: Path, header: str) -> bool:
    """Whether it is the system's or a CUDA toolkit's copy of what NVRTC has its own of."""
    if os.path.isfile(folder / "cuda_runtime_api.h") and host_headers.is_the_compilers(header):
        return True
    return os.path.isfile(folder / "stdio.h") and host_headers.is_standard(header)
