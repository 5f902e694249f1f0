"""A binding of NVRTC. ctypes releases the GIL, and each compile has a program of its own."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from moorage_protocol.nvrtc import toolkit
from moorage_protocol.nvrtc.errors import NoCompiler

_FAULTS_OF_THE_SOURCE = (5, 6)  # NVRTC_ERROR_INVALID_OPTION and NVRTC_ERROR_COMPILATION


class NvrtcOutput(NamedTuple):
    """`ptx` is there also when only ptxas failed, and `cubin` only for a real architecture."""

    ok: bool
    log: str
    ptx: str
    cubin: bytes
    lowered: tuple[str, ...]


@functools.cache
def _library() -> ctypes.CDLL | None:
    for path in toolkit.libraries():
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(path)
            library.nvrtcGetErrorString.restype = c_char_p
            return library
    return None


def _loaded() -> ctypes.CDLL:
    if library := _library():
        return library
    if chosen := os.environ.get("MOORAGE_NVRTC"):
        raise NoCompiler(
            f"cannot compile CUDA C++: MOORAGE_NVRTC={chosen} names no NVRTC that can be loaded. "
            "Unset it, and install NVRTC with: pip install 'moorage[scan]'"
        )
    raise NoCompiler


@functools.cache
def version() -> tuple[int, int]:
    """Raises NoCompiler if there is no NVRTC."""
    major, minor = c_int(), c_int()
    _loaded().nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


@functools.cache
def architectures() -> tuple[int, ...]:
    """The targets that can be compiled here, ascending: 90 is sm_90. Empty without NVRTC."""
    if not (library := _library()):
        return ()
    count = c_int()
    library.nvrtcGetNumSupportedArchs(byref(count))
    found = (c_int * count.value)()
    library.nvrtcGetSupportedArchs(found)
    return tuple(sorted(found))


@functools.cache
def include_folders() -> tuple[str, ...]:
    return toolkit.include_folders(_loaded()._name, version())


def has_header(name: str) -> bool:
    """Whether it is among CUDA's headers. False without NVRTC."""
    return bool(_library()) and any(os.path.isfile(Path(f, name)) for f in include_folders())


@functools.cache
def _load_builtins() -> None:
    # NVRTC opens this by its bare name, and some wheels leave the loader no way to find it.
    name = "libnvrtc-builtins.so.{}.{}".format(*version())
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(Path(_loaded()._name).with_name(name)))


def _strings(values: Sequence[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(values))(*(value.encode() for value in values))


def run(
    text: str, file: str, headers: Mapping[str, str], options: Sequence[str], names: Sequence[str]
) -> NvrtcOutput:
    """Compiles `text`, and lowers the name expressions `names`."""
    library, program = _loaded(), c_void_p()
    _load_builtins()
    flags = [*options, *(f"-I{folder}" for folder in include_folders())]
    if version() >= (12, 9):
        # Its own cache would start the driver, and keeps no log of ptxas.
        flags.append("--no-cache")

    def check(status: int) -> bool:
        if status and status not in _FAULTS_OF_THE_SOURCE:
            raise NoCompiler(
                f"{library._name} failed with {library.nvrtcGetErrorString(status).decode()}. "
                "Check the free memory, or install it again: pip install 'moorage[scan]'"
            )
        return not status

    def fetch(what: str) -> bytes:
        size = c_size_t()
        library[f"nvrtcGet{what}Size"](program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            library[f"nvrtcGet{what}"](program, buffer)
        return buffer.raw

    def lower(name: str) -> str:
        lowered = c_char_p()
        check(library.nvrtcGetLoweredName(program, name.encode(), byref(lowered)))
        return (lowered.value or b"").decode()

    included = len(headers), _strings(list(headers.values())), _strings(list(headers))
    check(library.nvrtcCreateProgram(byref(program), text.encode(), file.encode(), *included))
    try:
        for name in names:
            check(library.nvrtcAddNameExpression(program, name.encode()))
        ok = check(library.nvrtcCompileProgram(program, len(flags), _strings(flags)))
        log, ptx = (fetch(x).rstrip(b"\0").decode(errors="replace") for x in ("ProgramLog", "PTX"))
        return NvrtcOutput(ok, log, ptx, fetch("CUBIN"), tuple(map(lower, names)) if ok else ())
    finally:
        library.nvrtcDestroyProgram(byref(program))
