"""Reading a kernel's files, with what their host-only parts mean for it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypedDict, Unpack

from msgspec.structs import replace

from moorage_protocol.nvrtc.false_branches import without_dead_branches
from moorage_protocol.nvrtc.results import HostVariable, Scan
from moorage_protocol.nvrtc.source import Folders, Source


class SourceOptions(TypedDict, total=False):
    headers: Mapping[str, str] | None
    defines: Mapping[str, object] | None
    options: Iterable[str]
    include_dirs: Folders


def _with_host_code(text: str) -> str:
    """It is only searched, so it need not be UTF-8."""
    return without_dead_branches(text).replace("\ufffd", "?")


class KernelFiles(NamedTuple):
    source: Source
    hidden_fills: tuple[HostVariable, ...]
    """By the code that does not travel with the source. They stay on this host too."""

    def complete(self, scan: Scan) -> Scan:
        found = {each.name: each for each in (*self.hidden_fills, *scan.set_by_host)}
        return replace(scan, set_by_host=tuple(found.values()))


def read_kernel(
    code: str | os.PathLike[str], name: str, **how: Unpack[SourceOptions]
) -> KernelFiles:
    if isinstance(folders := how.get("include_dirs"), Iterator):
        how["include_dirs"] = list(folders)
    source = Source.of(code, name, **how)
    if not any("__CUDACC_RTC__" in text for text in source.files.values()):
        return KernelFiles(source, ())
    from moorage_protocol.nvrtc import host_variables  # It would slow the start of every command.

    if not (used := host_variables.variables_of(source)):
        return KernelFiles(source, ())
    whole = Source.of(code, name, **how, kept=_with_host_code)
    return KernelFiles(source, host_variables.filled_in(whole, used))
