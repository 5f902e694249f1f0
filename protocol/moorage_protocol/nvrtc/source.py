"""A kernel's source, with everything that compiling it elsewhere takes."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text_files import decode_text
from moorage_protocol.nvrtc import host_headers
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
    ) -> Self:
        """Checks CUDA C++ text, or reads a path, together with the headers that it includes."""
        folders = _folders(include_dirs)
        included = {_text("a header's name", k): _text(k, v) for k, v in (headers or {}).items()}
        if isinstance(code, os.PathLike):
            path = Path(code)
            file, text = (
                path.name,
                _Gatherer(path.parent, folders, included).text(_read(path), path.parent.resolve()),
            )
        else:
            file, text = "kernel.cu", _text("the kernel's source", code)
            if _PATH.fullmatch(text.strip()):
                raise InvalidValue(
                    f"the kernel's source {text!r} is a file's name, not CUDA C++. "
                    f"To read that file, pass pathlib.Path({text!r})."
                )
            if folders:
                text = _Gatherer(folders[0], folders, included).text(text, None)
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


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidValue(f"cannot read {path}: {error.strerror}. Check the path.") from None
    text = _text(str(path), decode_text(data, errors="replace"))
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


class _Gatherer:
    """Adds to `headers` what a text includes, by its path from `root`.

    The compiler reports the missing ones, as only it knows which #if holds.
    """

    def __init__(self, root: Path, folders: Sequence[Path], headers: dict[str, str]) -> None:
        self._root, self._headers = root.resolve(), headers
        self._folders = [folder.resolve() for folder in folders]

    def text(self, text: str, folder: Path | None) -> str:
        pieces, at = [], 0
        for match in _INCLUDE.finditer(without_comments(text)):
            written = match[1][1:-1].replace("\\", "/")
            if name := self._find(written, folder, quoted=match[1][0] == '"'):
                # NVRTC knows a header by its spelling alone, so each file must have exactly one.
                pieces += [text[at : match.start(1)], f'"{name}"']
                at = match.end(1)
                if name not in self._headers:
                    self._headers[name] = ""  # Headers may include each other.
                    path = self._root / name
                    self._headers[name] = self.text(_read(path), path.parent)
        return "".join([*pieces, text[at:]])

    def _find(self, written: str, folder: Path | None, quoted: bool) -> str | None:
        near = [folder, self._root] if quoted and folder else []
        if not near and written in self._headers:
            return None
        for base in (*near, *self._folders):
            name = os.path.relpath(base / written, self._root)
            if name in self._headers and base in near:
                return name
            if os.path.isfile(base / written) and (base in near or not _is_replaced(base, written)):
                return name
        return None


def _is_replaced(folder: Path, header: str) -> bool:
    """Whether it is the system's or a CUDA toolkit's copy of what NVRTC has its own of."""
    if os.path.isfile(folder / "cuda_runtime_api.h") and host_headers.is_the_compilers(header):
        return True
    return os.path.isfile(folder / "stdio.h") and host_headers.is_standard(header)
