"""The device's variables that a kernel uses and its host code, or another kernel, may fill."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from moorage_protocol.nvrtc.dependencies import Dependencies, dependencies_of
from moorage_protocol.nvrtc.outline import Declaration
from moorage_protocol.nvrtc.ptx import Module, demangled
from moorage_protocol.nvrtc.results import HostVariable
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.nvrtc.tokens import Token, words_of

# The host can write a variable that is not managed only through one of these.
_WRITES = re.compile(r"ToSymbol|GetSymbolAddress|cu(Module|Library)GetGlobal")
_ONLY_READS = re.compile(r"cudaMemcpyFromSymbol(Async)?|sizeof|f?printf|assert")
_ASSIGNS = re.compile(r"(?:\[(?:[^][]|\[[^][]*\])*\]|\.\w+)*(?:[-+*/%&|^]?=(?!=)|\+\+|--)")
_SPACES = {"__device__", "__constant__", "__managed__"}

_Mention = tuple[set[str], Declaration, Token]


def set_by_host(source: Source, module: Module, entry: str) -> tuple[HostVariable, ...]:
    texts = [*source.files.values(), *(body for _, body in source.defines)]
    has_others = sum(function.kernel for function in module.functions.values()) > 1
    has_others |= sum(text.count("__global__") for text in texts) > 1
    may_share = has_others and any(v.space == "global" for v in module.variables.values())
    if not may_share and not any(_WRITES.search(text) or "__managed__" in text for text in texts):
        return ()
    code = dependencies_of(tuple(source.files.items()), source.defines)
    spaces = {
        d: code.expanded(d.specifiers) & _SPACES
        for d in code.declarations
        if d.kind in ("variable", "other")
    }
    compiled = {
        symbol: demangled(symbol)[0].rpartition("::")[2]
        for symbol, variable in module.variables.items()
        if variable.space != "shared"
    }
    # The compiler replaces a static variable that no device code writes by its value.
    needed, _ = code.reach((), re.findall(r"\w+", source.name), ())
    used = {name for d in needed if spaces.get(d) for name in d.names} - {*compiled.values()}
    used |= {compiled[symbol] for symbol in module.reach(entry) if symbol in compiled}
    variables = {*compiled.values(), *(name for d in spaces if spaces[d] for name in d.names)}
    managed = {name for d in spaces if "__managed__" in spaces[d] for name in d.names}
    found: dict[str, HostVariable] = {}
    by_host = *_copied_to(code, variables), *_assigned(code, managed)
    for names, d, token in (*by_host, *_left_to_other_kernels(code, used, needed)):
        for name in sorted(names & used):
            line = code.texts[d.file].line_at(token.start)
            found.setdefault(name, HostVariable(name, d.file, line))
    return tuple(found.values())


def _pieces(code: Dependencies) -> list[Declaration]:
    return [d for outer in code.declarations for d in outer.members or [outer]]


def _inside(code: Dependencies, d: Declaration) -> list[Token]:
    return code.texts[d.file].tokens_between(d.body if d.kind == "function" else d.start, d.end)


def _copied_to(code: Dependencies, variables: set[str]) -> Iterator[_Mention]:
    """A function that writes to none of the `variables` by name may be given one by its caller."""
    uses: dict[str, list[tuple[Declaration, list[Token], int]]] = defaultdict(list)
    expanded: dict[str, set[str]] = {}
    for d in _pieces(code):
        for at, token in enumerate(tokens := _inside(code, d)):
            if token.text not in expanded:
                expanded[token.text] = code.expanded(words_of([token.text]))
            for word in expanded[token.text]:
                uses[word].append((d, tokens, at))
    writers = [word for word in uses if _WRITES.search(word)]
    indirect: set[Declaration] = set()
    for writer in writers:
        for d, tokens, at in uses.pop(writer, ()):
            end = "," if tokens[at].text.startswith("cudaMemcpyToSymbol") else ";"
            last = next((i for i in range(at, len(tokens)) if tokens[i].text == end), len(tokens))
            words = code.expanded(token.text.strip('"') for token in _unless_read(tokens[at:last]))
            pastes = any(code.macros[word].pastes for word in words & code.macros.keys())
            if named := variables if pastes else words & variables:
                yield named, d, tokens[at]
            elif d not in indirect:
                indirect.add(d)
                head = code.tokens_in(d.file, d.start, d.parameters)
                writers += [*sorted(d.names), *head[-1:]]
    if indirect:  # It may also come from a pointer, or from a table of them.
        for d in _pieces(code):
            if d in indirect or (d.kind != "function" and not d.members and _is_table(code, d)):
                yield from _mentions(code, d, variables)


def _is_table(code: Dependencies, d: Declaration) -> bool:
    return "=" in code.tokens_in(d.file, d.start, d.end) and not code.is_on_device(d)


def _assigned(code: Dependencies, managed: set[str]) -> Iterator[_Mention]:
    if not managed:
        return
    # NVRTC lets a kernel call a function that does not say where it runs.
    on_device = (_inside(code, d) for d in _pieces(code) if code.is_on_device(d))
    pairs = (pair for tokens in on_device for pair in itertools.pairwise(tokens))
    called = {name.text for name, following in pairs if following.text == "("}
    for d in _pieces(code):
        if d.kind == "function" and not code.is_on_device(d) and d.names.isdisjoint(called):
            yield from _mentions(code, d, managed - {*code.tokens_in(d.file, d.start, d.body)})


def _left_to_other_kernels(
    code: Dependencies, used: set[str], needed: set[Declaration]
) -> Iterator[_Mention]:
    """Each kernel is loaded with its own variables, so it never sees what another has written."""
    own: set[str] = set()
    others: list[tuple[Declaration, Token]] = []
    for outer in code.declarations:
        for d in (d for d in outer.members or [outer] if d.kind == "function"):
            written = _written(_inside(code, d), used) if code.is_on_device(d) else ()
            if outer in needed:
                own.update(token.text for token in written)
            else:
                others += [(d, token) for token in written]
    return (({token.text} - own, d, token) for d, token in others)


def _written(tokens: list[Token], names: set[str]) -> Iterator[Token]:
    """Those that are assigned to, in whole or in part, or whose address is taken."""
    for at, token in enumerate(tokens):
        if token.text in names and tokens[at - 1].text not in (".", "->"):
            before, after = (
                "".join(t.text for t in part)
                for part in (tokens[max(at - 2, 0) : at], tokens[at + 1 : at + 80])
            )
            if re.search(r"[(,=]&$|\+\+$|--$", before) or _ASSIGNS.match(after):
                yield token


def _mentions(code: Dependencies, d: Declaration, names: set[str]) -> Iterator[_Mention]:
    for token in _unless_read(_inside(code, d)):
        yield names & code.expanded([token.text]), d, token


def _unless_read(tokens: list[Token]) -> Iterator[Token]:
    """Without members' names, and the arguments of what cannot write."""
    depth = 0
    for before, token in itertools.pairwise([Token("", 0, 0), *tokens]):
        if depth or _ONLY_READS.fullmatch(before.text):
            depth += (token.text == "(") - (token.text == ")")
        elif before.text not in (".", "->"):
            yield token
