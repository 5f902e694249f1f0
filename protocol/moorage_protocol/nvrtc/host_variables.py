"""The device's variables that a kernel uses and its host code may fill. That code never runs."""

import re
from collections.abc import Iterator

from moorage_protocol.nvrtc.dependencies import Dependencies, dependencies_of
from moorage_protocol.nvrtc.outline import Declaration
from moorage_protocol.nvrtc.ptx import Module, demangled
from moorage_protocol.nvrtc.results import HostVariable
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.nvrtc.tokens import Token

# The host can write a variable that is not managed only through one of these.
_WRITES = re.compile(r"ToSymbol|GetSymbolAddress|cu(Module|Library)GetGlobal")
_ONLY_READS = re.compile(r"cudaMemcpyFromSymbol(Async)?|sizeof")
_SPACES = {"__device__", "__constant__", "__managed__"}


def set_by_host(source: Source, module: Module, entry: str) -> tuple[HostVariable, ...]:
    texts = [*source.files.values(), *(body for _, body in source.defines)]
    has_writes = any(_WRITES.search(text) for text in texts)
    if not has_writes and not any("__managed__" in text for text in texts):
        return ()
    code = dependencies_of(tuple(source.files.items()), source.defines)
    needed, _ = code.reach((), re.findall(r"\w+", source.name), ())
    # The compiler may have replaced a static variable by its value, so the PTX is not enough.
    spaces = _SPACES if has_writes else {"__managed__"}
    declared = (d for d in needed if d.kind in ("variable", "other"))
    names = {n for d in declared if spaces & code.expanded(d.specifiers) for n in d.names}
    for symbol in module.reach(entry) if has_writes else ():
        if symbol in module.variables and module.variables[symbol].space != "shared":
            names.add(demangled(symbol)[0].rpartition("::")[2])
    found: dict[str, HostVariable] = {}
    for d in _host_code(code, needed):
        text = code.texts[d.file]
        for token in _unless_read(text.tokens_between(d.start, d.end)):
            for name in sorted(names & code.expanded([token.text.strip('"')])):
                found.setdefault(name, HostVariable(name, d.file, text.line_at(token.start)))
    return tuple(found.values())


def _host_code(code: Dependencies, needed: set[Declaration]) -> Iterator[Declaration]:
    for outer in code.declarations:
        for d in outer.members or [outer]:
            # NVRTC lets a kernel call a function that does not say where it runs.
            words = code.expanded(code.tokens_in(d.file, d.start, d.end))
            may_be_called = outer in needed and not any(map(_WRITES.search, words))
            if not code.is_on_device(d) and not may_be_called:
                yield d


def _unless_read(tokens: list[Token]) -> Iterator[Token]:
    """Those outside the arguments of what cannot write."""
    depth, before = 0, ""
    for token in tokens:
        if depth or _ONLY_READS.fullmatch(before):
            depth += (token.text == "(") - (token.text == ")")
        else:
            yield token
        before = token.text
