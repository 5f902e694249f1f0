"""The device's variables that a kernel uses and its host code, or another kernel, may fill."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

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
_Spaces = dict[Declaration, set[str]]


def set_by_host(source: Source, module: Module, entry: str) -> tuple[HostVariable, ...]:
    kernels = sum(function.kernel for function in module.functions.values())
    may_share = any(variable.space == "global" for variable in module.variables.values())
    if not (source.hidden_fills or _may_fill(source, may_share, kernels)):
        return ()
    code, spaces, needed = _read(source)
    compiled = {
        symbol: demangled(symbol)[0].rpartition("::")[2]
        for symbol, variable in module.variables.items()
        if variable.space != "shared"
    }
    # The compiler replaces a static variable that no device code writes by its value.
    used = {name for d in needed & spaces.keys() for name in d.names} - {*compiled.values()}
    used |= {compiled[symbol] for symbol in module.reach(entry) if symbol in compiled}
    found = *_fills(code, spaces, needed, {*compiled.values()}), *source.hidden_fills
    return _first_of_each(variable for variable in found if variable.name in used)


def all_fills(source: Source) -> tuple[HostVariable, ...]:
    """Without a compiler, so also of the variables that the kernel does not use."""
    if not _may_fill(source, True, 1):
        return ()
    return _first_of_each(_fills(*_read(source), set()))


def _may_fill(source: Source, may_share: bool, kernels: int) -> bool:
    texts = [*source.files.values(), *(body for _, body in source.defines)]
    has_others = max(kernels, sum(text.count("__global__") for text in texts)) > 1
    is_copied = any(_WRITES.search(text) or "__managed__" in text for text in texts)
    return is_copied or (may_share and has_others)


def _read(source: Source) -> tuple[Dependencies, _Spaces, set[Declaration]]:
    """Its code, its variables on the device, and all that the kernel may need."""
    code = dependencies_of(tuple(source.files.items()), source.defines)
    spaces = {}
    for d in (d for d in code.declarations if d.kind in ("variable", "other")):
        # The space may follow the definition of a type.
        last = itertools.takewhile("}".__ne__, reversed(code.tokens_in(d.file, d.start, d.end)))
        if found := code.expanded([*d.specifiers, *last]) & _SPACES:
            spaces[d] = found
    return code, spaces, code.reach((), re.findall(r"\w+", source.name), ())[0]


def _fills(
    code: Dependencies, spaces: _Spaces, needed: set[Declaration], compiled: set[str]
) -> Iterator[HostVariable]:
    variables = compiled.union(*(d.names for d in spaces))
    managed = {name for d in spaces if "__managed__" in spaces[d] for name in d.names}
    arrays = {name for d in spaces if _is_writable_array(code, d, spaces[d]) for name in d.names}
    for names, d, token in (
        *_copied_to(code, variables),
        *_assigned(code, managed),
        *_left_to_other_kernels(code, variables, arrays, needed),
    ):
        line = code.texts[d.file].line_at(token.start)
        yield from (HostVariable(name, d.file, line) for name in sorted(names))


def _first_of_each(found: Iterable[HostVariable]) -> tuple[HostVariable, ...]:
    first: dict[str, HostVariable] = {}
    for variable in found:
        first.setdefault(variable.name, variable)
    return tuple(first.values())


def _is_writable_array(code: Dependencies, d: Declaration, spaces: set[str]) -> bool:
    is_fixed = {"const", "constexpr", "__constant__", "__shared__"} & {*d.specifiers, *spaces}
    return not is_fixed and "[" in code.tokens_in(d.file, d.start, d.end)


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
    code: Dependencies, variables: set[str], arrays: set[str], needed: set[Declaration]
) -> Iterator[_Mention]:
    """Each kernel is loaded with its own variables, so it never sees what another has written."""
    own: set[str] = set()
    others: list[tuple[Declaration, Token]] = []
    for outer in code.declarations:
        for d in (d for d in outer.members or [outer] if d.kind == "function"):
            tokens = _inside(code, d) if code.is_on_device(d) else []
            written = *_written(tokens, variables), *_handed_on(code, tokens, arrays)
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


def _handed_on(code: Dependencies, tokens: list[Token], arrays: set[str]) -> Iterator[Token]:
    """Those that become a pointer through which they can be written."""
    calls: list[tuple[str, int]] = []  # The open ones, and which argument each is at.
    is_const = False
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        is_const = token.text == "const" or (is_const and token.text not in ";{}")
        if token.text == "(":
            calls.append((before.text, 0))
        elif token.text == ")" and calls:
            calls.pop()
        elif token.text == "," and calls:
            calls[-1] = calls[-1][0], calls[-1][1] + 1
        elif token.text in arrays and after.text in ",;)+":
            if before.text in "(," and calls:
                is_read = _takes_const(code, *calls[-1])
            else:
                is_read = is_const or before.text not in ("=", ")")
            if not is_read:
                yield token


def _takes_const(code: Dependencies, function: str, argument: int) -> bool:
    if _ONLY_READS.fullmatch(function) or function == "__ldg":
        return True
    heads = (code.tokens_in(d.file, d.parameters, d.body) for d in code.named.get(function, ()))
    each = [" ".join(head).split(",")[argument : argument + 1] for head in heads]
    if not each:
        return function == "memcpy" and argument > 0
    return all("const" in "".join(parameter).split() for parameter in each)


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
