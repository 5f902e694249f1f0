"""The directives that act on the code after them: macros, and pragmas such as `pack`."""

import bisect
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from moorage_protocol.nvrtc.dependencies import Dependencies, Span
from moorage_protocol.nvrtc.ptx import SourceLine

_LASTING = re.compile(r'"?\s*(?:pack\s*\(\s*(push|pop)?|(push|pop)_macro\b)')
# What a pragma does to the state that it is about.
_SAVES, _SETS, _RESTORES = "(", "=", ")"
_EFFECTS = {"push": _SAVES, None: _SETS, "pop": _RESTORES}


class Pragmas:
    """Written as `#pragma`, as `_Pragma`, or by a macro."""

    def __init__(self, code: Dependencies) -> None:
        self._code = code
        self._in_macro: dict[str, str] = defaultdict(str)
        self._found: dict[str, list[tuple[int, str]]] = {file: [] for file in code.texts}
        for file, text in code.texts.items():
            for d in text.directives:
                if d.name == "define" and d.parts:
                    self._in_macro[d.parts[0]] += "".join(e for _, e in self._written(d.parts))
                elif d.name == "pragma" and (effect := _effect(d.parts[:3])):
                    self._found[file].append((d.start, effect))
        of_macro = functools.cache(self._of_macro)
        for file, text in code.texts.items():
            found, texts = self._found[file], [token.text for token in text.tokens]
            found += [(text.tokens[index].start, e) for index, e in self._written(texts)]
            if any(self._in_macro.values()):
                uses = (token for token in text.tokens if token.text in code.macros)
                found += [(use.start, effect) for use in uses for effect in of_macro(use.text)]
            found.sort(key=lambda pragma: pragma[0])

    def _written(self, texts: Sequence[str]) -> Iterator[tuple[int, str]]:
        for index, text in enumerate(texts):
            may_be = text == "_Pragma" or (
                text in self._code.macros and self._code.macros[text].is_pragma
            )
            if may_be and (effect := _effect(texts[index + 2 : index + 5])):
                yield index, effect

    def _of_macro(self, name: str) -> list[str]:
        effects = "".join(self._in_macro.get(word, "") for word in self._code.expanded([name]))
        return sorted(effects, key=[_SAVES, _SETS, _RESTORES].index)

    def spans(self) -> list[Span]:
        return [(file, at, at) for file, found in self._found.items() for at, _ in found]

    def outlasting(self, file: str, start: int, end: int) -> int | None:
        """Where a pragma is in that span whose effect does not end in it."""
        found = self._found[file]
        first, last = (bisect.bisect_left(found, at, key=lambda p: p[0]) for at in (start, end))
        saved: list[int] = []
        for at, effect in found[first:last]:
            if effect == _SAVES:
                saved.append(at)
            elif not saved:
                return at
            elif effect == _RESTORES:
                saved.pop()
        return saved[0] if saved else None


def first_lost(
    code: Dependencies, left_out: Iterable[Span], words: Collection[str]
) -> SourceLine | None:
    """One in `left_out`, or in a file included there, that may change code with these `words`."""
    pragmas = Pragmas(code)
    places: list[tuple[str, int | None]] = []
    included: set[str] = set()
    for span in left_out:
        places.append((span[0], pragmas.outlasting(*span)))
        included |= code.included(*span)
    for file in sorted(included):
        places.append((file, pragmas.outlasting(file, 0, sys.maxsize)))
        guard = {macro for group in code.texts[file].groups[:1] for macro in group.tested}
        for d in code.texts[file].directives:
            macro = d.parts[0] if d.name in ("define", "undef") and d.parts else ""
            if macro in words or (macro in code.tested and macro not in guard):
                places.append((file, d.start))
    found = (SourceLine(f, code.texts[f].line_at(at)) for f, at in places if at is not None)
    return next(found, None)


def _effect(texts: Sequence[str]) -> str:
    match = _LASTING.match(" ".join(texts))
    return _EFFECTS[match[1] or match[2]] if match else ""
