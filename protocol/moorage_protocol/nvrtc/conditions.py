"""Which macros decide, through an #if, what a piece of code means."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator

from moorage_protocol.nvrtc import stub_headers
from moorage_protocol.nvrtc.dependencies import Dependencies, Span
from moorage_protocol.nvrtc.ptx import SourceLine
from moorage_protocol.nvrtc.tokens import Directive, Group


def undecided(
    code: Dependencies, spans: Iterable[Span], words: Iterable[str]
) -> Iterator[tuple[str, SourceLine]]:
    """The macros that select among that code or those words' definitions, each with its #if.

    Only those that the source leaves for something else to define.
    """
    definitions: dict[str, list[tuple[str, Directive]]] = defaultdict(list)
    includers: dict[str, list[tuple[str, Group | None]]] = defaultdict(list)
    for file, text in code.texts.items():
        for d in text.directives:
            if d.name in ("define", "undef") and d.parts:
                definitions[d.parts[0]].append((file, d))
        for include in text.includes:
            includers[include.header].append((file, include.group))
    defaults = _defaults(code, definitions)

    # The group None stands for its whole file, which leads on to wherever that is included.
    queue = [(span[0], group) for span in spans for group in _groups_at(code, span)]
    followed = set(words)
    queue += [(file, d.group) for word in sorted(followed) for file, d in definitions[word]]
    seen: set[tuple[str, Group | None]] = set()
    for file, group in queue:
        if (file, group) in seen:
            continue
        seen.add((file, group))
        queue += [(file, group.outer)] if group else includers[file]
        for name in sorted(code.expanded(group.tested)) if group else ():
            if group and (name not in code.macros or name in defaults):
                yield name, SourceLine(file, code.texts[file].line_at(group.start))
            if name not in followed:
                followed.add(name)
                queue += [(place, d.group) for place, d in definitions[name]]


def byte_orders(code: Dependencies) -> str:
    """Definitions for the #ifs that ask for the system's byte order."""
    tested = code.expanded(code.tested)
    if tested.isdisjoint(("BYTE_ORDER", "__BYTE_ORDER", "__BYTE_ORDER__")):
        return ""
    return stub_headers.byte_orders(tested - code.named.keys())


def _defaults(code: Dependencies, definitions: dict[str, list[tuple[str, Directive]]]) -> set[str]:
    """The macros that are defined under an #if on themselves, as in `#ifndef N`, `#define N 1`."""
    starts: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name, places in definitions.items():
        for file, directive in places:
            starts[file, name].append(directive.start)
    return {
        name
        for file, text in code.texts.items()
        for group in text.groups
        for name in group.tested
        if bisect.bisect(starts[file, name], group.start)
        < bisect.bisect(starts[file, name], group.end)
    }


def _groups_at(code: Dependencies, span: Span) -> list[Group | None]:
    """The innermost group of each stretch of it that is between two directives."""
    file, start, end = span
    directives = code.texts[file].directives
    first, last = (bisect.bisect_left(directives, at, key=lambda d: d.start) for at in (start, end))
    return [None, *(directive.group for directive in directives[first : last + 1])]
