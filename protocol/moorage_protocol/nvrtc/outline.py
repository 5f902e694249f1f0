"""Splits C++ into declarations and directives, without expanding macros or knowing any type.

It sees all branches of an #if. Where it cannot tell what a declaration is, it gives more names
than the true ones, or none. Where it cannot even tell where they end, the file is one piece.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from moorage_protocol.nvrtc.tokens import Macro, Token, words_of

Kind = Literal["function", "variable", "instantiation", "macro", "pragma", "other", "unsplit"]

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_CLASSES = {"struct", "class", "union", "enum"}
_NO_VARIABLE = _CLASSES | {"const", "constexpr", "typedef", "using", "template", "namespace"}
_ATTRIBUTE = re.compile(
    r"__(attribute|align|launch_bounds|maxnreg|cluster_dims|block_size|declspec|typeof)(__)?"
    r"|alignas|decltype|noexcept|throw|sizeof|requires|_Pragma"
)
_KEYWORD = re.compile(
    r"void|bool|char|short|int|long|float|double|(un)?signed|auto|const|volatile|final|override"
    r"|public|private|protected|template|struct|class|union|enum|static_assert|default|delete"
)
_DEEPEST = 50
_MOST_BRACES = 20  # A declaration with more before its end is taken to be no function.


class _Unbalanced(Exception):
    pass


class _Part(NamedTuple):
    """A token, or a pair of brackets with what is between. `text` is then the opening one."""

    text: str
    start: int
    end: int
    inside: tuple["_Part", ...] = ()


@dataclass(frozen=True, eq=False)
class Declaration:
    """Positions are offsets in `file`. `body` is `end` unless a function is defined."""

    file: str
    kind: Kind
    start: int
    body: int
    end: int
    names: frozenset[str] = frozenset()
    specifiers: frozenset[str] = frozenset()  # The words before its parameters or its value.
    members: tuple["Declaration", ...] = ()  # The functions of a class.
    scope: str = ""  # Its namespaces, as in "outer::inner::".
    is_template: bool = False
    parameters: int = 0  # Where a function's are.
    owner: str = ""  # The class or namespace before a function's name.
    specializes: bool = False  # It is a template's specialization, in full or in part.


def outline(file: str, tokens: list[Token], macros: Mapping[str, Macro]) -> list[Declaration]:
    """What `file` declares, also inside namespaces."""
    try:
        return list(_Splitter(file, macros).split(_nested(tokens)))
    except _Unbalanced:
        return [Declaration(file, "unsplit", tokens[0].start, tokens[-1].end, tokens[-1].end)]


def _nested(tokens: list[Token]) -> tuple[_Part, ...]:
    levels: list[list[_Part]] = [[]]
    opened: list[Token] = []
    for token in tokens:
        if token.repeated:  # It goes with what the first branch ended in.
            levels[-1][-1:] = [part._replace(end=token.end) for part in levels[-1][-1:]]
        elif token.text in _CLOSERS:
            opened.append(token)
            levels.append([])
            if len(opened) > _DEEPEST:
                raise _Unbalanced
        elif token.text in _CLOSERS.values():
            if not opened or _CLOSERS[opened[-1].text] != token.text:
                raise _Unbalanced
            opener, inside = opened.pop(), tuple(levels.pop())
            levels[-1].append(_Part(opener.text, opener.start, token.end, inside))
        else:
            levels[-1].append(_Part(token.text, token.start, token.end))
    if opened:
        raise _Unbalanced
    return tuple(levels[0])


def _flat(parts: tuple[_Part, ...] | list[_Part]) -> Iterator[str]:
    for part in parts:
        yield part.text
        yield from _flat(part.inside)


def _without_templates(parts: list[_Part]) -> list[_Part]:
    """Drops template parameters and arguments, and attributes."""
    kept: list[_Part] = []
    depth, compares = 0, False
    for part in parts:
        compares |= not depth and part.text in ("operator", "=")
        if part.text == "<" and not compares:
            depth += 1
        elif depth:
            depth -= part.text == ">"
        elif part.text == "(" and kept and _ATTRIBUTE.fullmatch(kept[-1].text):
            kept.pop()
        else:
            kept.append(part)
    return parts if depth else kept


def _specializes(run: list[_Part], head: list[_Part]) -> bool:
    if run[0].text != "template":
        return False
    after_name = next((p for p in head if p.text in ("(", "{", ":", "=", ";", "final")), run[0])
    before = [part.text for part in run if part.start < after_name.start]
    return "operator" not in before[-3:] and ">" in (*before[2:3], *before[-1:])


@dataclass
class _Splitter:
    file: str
    macros: Mapping[str, Macro]
    scope: str = ""

    def split(self, parts: tuple[_Part, ...]) -> Iterator[Declaration]:
        run: list[_Part] = []
        braces = 0
        for index, part in enumerate(parts):
            following = parts[index + 1].text if index + 1 < len(parts) else ""
            run.append(part)
            may_end = part.text == "{" and following not in ("{", ",", "catch")
            braces = (braces if len(run) > 1 else 0) + may_end
            may_end &= braces <= _MOST_BRACES
            if part.text in self.macros and self.macros[part.text].opens_block:
                raise _Unbalanced
            if part.text == ":" and len(run) == 2 and _KEYWORD.fullmatch(run[0].text):
                run = []  # public:
            elif may_end and self._opens_scope(run):
                texts = [p.text for p in run]
                names = texts[texts.index("namespace") + 1 :] if "namespace" in texts else []
                scope = self.scope + "".join(f"{name}::" for name in words_of(names))
                yield from replace(self, scope=scope).split(part.inside)
                run = []
            elif part.text == ";" or not following or self._ends(run, following, may_end):
                if run[0].text != ";":
                    yield self._declaration(run)
                run = []

    @staticmethod
    def _opens_scope(run: list[_Part]) -> bool:
        texts = [part.text for part in run]
        return "namespace" in texts or (texts[-3:-2] == ["extern"] and texts[-2][0] == '"')

    def _is_macro(self, run: list[_Part]) -> bool:
        """Whether it is only the use of a macro that stands for whole declarations."""
        macro = self.macros.get(run[0].text)
        return bool(macro and macro.declares and all(p.text in "(;" for p in run[1:]))

    def _is_pragma(self, run: list[_Part]) -> bool:
        macro = self.macros.get(run[0].text)
        is_one = macro.is_pragma if macro else run[0].text == "_Pragma"
        return is_one and len(run) <= 2

    def _ends(self, run: list[_Part], following: str, may_end: bool) -> bool:
        if self._is_pragma(run):
            return following != "("
        if len(run) <= 2 and self._is_macro(run):
            return following not in "({;"
        return may_end and self._parameters(_without_templates(run)) is not None

    def _parameters(self, head: list[_Part]) -> int | None:
        """Where a function's parameters are. None for anything else."""
        for index, part in enumerate(head):
            if part.text == "operator":
                return next((i for i in range(index, len(head)) if head[i].text == "("), None)
            if part.text in ("=", "{", "typedef", "using"):
                return None
            if part.text == "(" and index:
                # As in `struct ALIGN(16) Name {` and `float (*pointer)(int)`.
                after = [p.text for p in head[index + 1 : index + 2]]
                if index > 1 and head[index - 2].text in _CLASSES:
                    continue
                if after in (["("], ["["]) and part.inside and part.inside[0].text in "*&":
                    return None
                return index
        return None

    def _declaration(self, run: list[_Part]) -> Declaration:
        start, end = run[0].start, run[-1].end
        if self._is_pragma(run):
            return Declaration(self.file, "pragma", start, end, end)
        if self._is_macro(run):
            words = frozenset(words_of(_flat(run)))
            names = words | self.macros[run[0].text].names
            return Declaration(self.file, "macro", start, end, end, names, words)
        head = _without_templates(run)
        texts = [part.text for part in head]
        parameters = self._parameters(head)
        stop = next((i for i, text in enumerate(texts) if text in ("=", "{")), len(texts))
        body, opening, owner = end, 0, ""
        members: list[Declaration] = []
        kind: Kind
        if texts[:2] == ["using", "namespace"] or texts[:1] == ["static_assert"]:
            return Declaration(self.file, "other", start, end, end)
        if parameters is None:
            kind = "other" if _NO_VARIABLE & {*texts[:stop]} else "variable"
            if {*texts[:stop]} & (_CLASSES - {"enum"}) and "{" in texts[stop : stop + 1]:
                for member in self.split(head[stop].inside):
                    members += [member] if member.kind == "function" else member.members
        else:
            is_guide = texts[parameters + 1 :] == ["->", texts[parameters - 1], ";"]
            kind = "other" if is_guide else "function"
            if texts[-1] == "{":
                body = next(p.start for p in head[parameters:] if p.text in (":", "{", "try"))
                stop = next(i for i, part in enumerate(head) if part.start == body)
                head = head[: stop + 1]
            elif "template" in texts[:2] and "<" not in [part.text for part in run[:3]]:
                kind = "instantiation"
            stop = max(
                i for i, text in enumerate(texts[: max(stop, parameters + 1)]) if text == "("
            )
            opening, before = head[stop].start, [t for t in texts[:stop] if t != "~"]
            named = before.index("operator") if "operator" in before else len(before) - 1
            owner = before[named - 2] if named > 1 and before[named - 1] == "::" else ""
        names = frozenset(() if "operator" in texts else self._names(head))
        specifiers = frozenset(words_of(texts[:stop]))
        rest = names, specifiers, tuple(members), self.scope, "template" in texts
        return Declaration(
            self.file, kind, start, body, end, *rest, opening, owner, _specializes(run, head)
        )

    def _names(self, head: list[_Part]) -> Iterator[str]:
        found: list[str] = []
        is_value = is_enum = False
        for index, part in enumerate(head):
            before = head[index - 1].text if index else ""
            is_value = part.text == "=" or (is_value and part.text != ",")
            is_enum |= part.text == "enum"
            if part.text == "{" and is_enum:
                found += _flat(part.inside)
            if is_value and part.text != "=":
                continue
            if part.text in ("(", "[", "{", "=", ";", ",", ":", "final"):
                found.append(before)
                # A member that is defined outside its class belongs to whatever uses the class.
                qualifier = [p.text for p in head[max(0, index - 4) : index - 1] if p.text != "~"]
                found += qualifier[-2:-1] if index and qualifier[-1:] == ["::"] else ()
            is_pointer = bool(part.inside) and part.inside[0].text in "*&"
            if part.text == "(" and (is_pointer or before in self.macros):
                found += _flat(part.inside)
        return (word for word in words_of(found) if not _KEYWORD.fullmatch(word))
