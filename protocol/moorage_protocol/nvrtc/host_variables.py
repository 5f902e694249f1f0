"""The device's variables that a kernel uses and its host code, or another kernel, may fill."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from moorage_protocol.nvrtc.dependencies import Dependencies, dependencies_of
from moorage_protocol.nvrtc.device_uses import DeviceUses, Found, Use, overall
from moorage_protocol.nvrtc.outline import Declaration
from moorage_protocol.nvrtc.ptx import Module, demangled
from moorage_protocol.nvrtc.results import HostVariable
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.nvrtc.tokens import Token, words_of

# The host can write a variable that is not managed only through one of these.
_WRITES = re.compile(r"ToSymbol|GetSymbolAddress|cu(Module|Library)GetGlobal")
_ONLY_READS = re.compile(r"cudaMemcpyFromSymbol(Async)?|sizeof|f?printf|assert")
_VALUE = re.compile(r"=(?!\{?(?:0[0.]*[fuFU]?|false)?\}?;)")
_SPACES = {"__device__", "__constant__", "__managed__"}

_Mention = tuple[set[str], Declaration, Token]
_Spaces = dict[Declaration, set[str]]


def set_by_host(source: Source, module: Module, entry: str) -> tuple[HostVariable, ...]:
    kernels = sum(function.kernel for function in module.functions.values())
    may_share = any(variable.space == "global" for variable in module.variables.values())
    if not _may_fill(source, may_share, kernels):
        return ()
    compiled = {
        symbol: demangled(symbol)[0].rpartition("::")[2]
        for symbol, variable in module.variables.items()
        if variable.space != "shared"
    }
    # The compiler replaces a static variable that no device code writes by its value.
    used = variables_of(source) - {*compiled.values()}
    used |= {compiled[symbol] for symbol in module.reach(entry) if symbol in compiled}
    return _fills(source, used, compiled.values())


def variables_of(source: Source) -> set[str]:
    """Those on the device that its kernel may use, as far as its text shows."""
    code, spaces, needed = _read(source)
    if not (variables := needed & spaces.keys()):
        return set()
    others = (code.tokens_in(d.file, d.start, d.end) for d in needed - variables)
    words = code.expanded({word for tokens in others for word in tokens})
    return {name for d in variables for name in d.names & words or d.names}


def filled_in(source: Source, used: set[str]) -> tuple[HostVariable, ...]:
    """It takes no compiler, so the source may have what NVRTC could not read."""
    return _fills(source, used, ()) if _may_fill(source, True, 1) else ()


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


def _fills(source: Source, used: set[str], compiled: Iterable[str]) -> tuple[HostVariable, ...]:
    code, spaces, needed = _read(source)
    variables = {*compiled}.union(*(d.names for d in spaces))
    managed = {name for d in spaces if "__managed__" in spaces[d] for name in d.names}
    fixed = {name for d in spaces if "__constant__" in spaces[d] for name in d.names}
    valued = (d for d in spaces if _VALUE.search("".join(code.tokens_in(d.file, d.start, d.end))))
    blank = used.difference(*(d.names for d in valued))
    found, left = [], set(used)
    for names, d, token in itertools.chain(
        _copied_to(code, variables),
        _assigned(code, managed),
        _left_to_other_kernels(code, used - fixed, blank, needed),
    ):
        for name in sorted(left & names):
            found.append(HostVariable(name, d.file, code.texts[d.file].line_at(token.start)))
            left.remove(name)
    return tuple(found)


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
    tokens = code.tokens_in(d.file, d.start, d.end)
    return "=" in tokens and not ("template" in tokens or code.is_on_device(d))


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
    code: Dependencies, variables: set[str], blank: set[str], needed: set[Declaration]
) -> Iterator[_Mention]:
    """Each kernel is loaded with its own variables, so it never sees what another has written.

    Those that are `blank` hold zeros until something writes them.
    """
    kernels = [d for d in code.declarations if code.is_kernel(d)]
    if not variables or not (others := [d for d in kernels if d not in needed]):
        return
    uses = DeviceUses(code, variables)

    def found_in(roots: list[Declaration], reached: set[Declaration]) -> list[Found]:
        return uses.in_order(roots, (d for d in code.declarations if d in reached))

    each: dict[str, list[Use]] = defaultdict(list)
    for name, use, *_ in found_in([d for d in kernels if d in needed], needed):
        each[name].append(use)
    own = {name: overall(each[name]) for name in variables}
    for name, use, d, token in found_in(others, code.reach(others, (), ())[0]):
        if use >= _least_missed(own[name], name in blank):
            yield {name}, d, token


def _least_missed(own: Use, is_blank: bool) -> int:
    """The least that another kernel must do to a variable, for this one to depend on that."""
    return Use.CHANGES if own == Use.READS and not is_blank else own + 1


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
