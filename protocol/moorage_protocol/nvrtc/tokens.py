"""Reads C++ text into tokens, macros, includes and #if groups. Nothing is expanded or decided."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)"
# What is not closed runs to the end of its line or file, so that no text is tried twice.
_LITERAL = r""""(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n]){1,16}'"""
_CODE = rf"""(?:u8|[uUL])?R"(?P<mark>[^\s()\\]{{0,16}})\(.*?(?:\)(?P=mark)"|\Z)|{_LITERAL}
    |\.?\d(?:'?\w|\.)*|[\w$]+|::|->|\#\#|[^\s\\]"""
_TOKEN = re.compile(rf"(?P<comment>{_COMMENT})|{_CODE}", re.S | re.X)
_DIRECTIVE = re.compile(rf"(?:{_COMMENT}|{_LITERAL}|\\[ \t]*\n|[^\n])*", re.S)
BRANCH_ENDS = frozenset({"elif", "elifdef", "elifndef", "else", "endif"})
_HEADER = re.compile(r'[\s\\]*include[\s\\]*(?:"([^"\n]+)"|<([^>\n]+)>)')


class Token(NamedTuple):
    text: str
    start: int
    end: int
    repeated: bool = False  # In an #else that opens or closes the same brackets as its #if.


class Directive(NamedTuple):
    """`parts` are the texts of the tokens after its name."""

    name: str
    parts: tuple[str, ...]
    start: int
    end: int
    group: "Group | None"  # The innermost that it is in.


class Include(NamedTuple):
    header: str
    quoted: bool
    start: int
    end: int
    group: "Group | None"


@dataclass(eq=False)
class Group:
    """From an #if to its #endif, and the macros that its branches test."""

    start: int
    end: int
    tested: set[str]
    outer: "Group | None"


@dataclass
class Macro:
    """All the definitions of one name together."""

    words: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # What it may declare.
    declares: bool = False  # It stands for whole declarations, or for the edge of a namespace.
    opens_block: bool = False  # Or closes one.
    pastes: bool = False
    outside: set[str] = field(default_factory=set)  # Its tokens that are in no parentheses.
    is_pragma: bool = False  # It stands for nothing else.

    def add(self, parts: tuple[str, ...]) -> None:
        self.words |= {*words_of(parts)}
        depth = 0
        for before, part in itertools.pairwise(parts):
            if not depth and part in "(<{=[;" and before != "template":
                self.names |= {*words_of([before])}
            depth += (part in "({") - (part in ")}")
        self.declares |= bool({"{", "}", ";", "template"} & {*parts[-1:], *parts[:1]})
        self.declares |= "{" in parts
        is_scope = bool({"namespace", "extern"} & {*parts})
        self.opens_block |= parts.count("{") > parts.count("}") and not is_scope
        self.pastes |= "##" in parts
        depths = itertools.accumulate((part == "(") - (part == ")") for part in parts)
        self.outside |= {p for p, inside in zip(parts, depths, strict=True) if not inside} - {")"}


@dataclass
class Text:
    tokens: list[Token] = field(default_factory=list)
    directives: list[Directive] = field(default_factory=list)
    includes: list[Include] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    line_starts: list[int] = field(default_factory=list)

    def line_at(self, offset: int) -> int:
        return bisect.bisect_right(self.line_starts, offset)

    def tokens_between(self, start: int, end: int) -> list[Token]:
        own = self.tokens
        first, last = (bisect.bisect_left(own, at, key=lambda t: t.start) for at in (start, end))
        return own[first:last]


@dataclass
class _Branch:
    group: Group
    first: int  # The index of its first token.
    depth: int  # How many brackets are open before it.
    is_off: bool  # It is under `#if 0`, where anything may stand.
    follows_uneven: bool = False  # An earlier branch left brackets open, or closed some.


def words_of(texts: Iterable[str]) -> Iterator[str]:
    return (text for text in texts if text.replace("$", "_").isidentifier())


def without_comments(text: str) -> str:
    """Blanks the comments, so that everything else keeps its place."""
    return _TOKEN.sub(lambda match: blank(match[0]) if match["comment"] else match[0], text)


def blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def read(text: str) -> Text:
    return _Reader(text).read()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._found = Text(line_starts=[0, *(match.end() for match in re.finditer("\n", text))])
        self._open: list[_Branch] = []
        self._depth = 0
        self._repeated: list[range] = []

    def read(self) -> Text:
        tokens, at, starts_line = self._found.tokens, 0, True
        while match := _TOKEN.search(self._text, at):
            is_first = starts_line or "\n" in self._text[at : match.start()]
            at, starts_line = match.end(), is_first and bool(match["comment"])
            if match[0] == "#" and is_first:
                at = self._directive(match.start())
            elif not match["comment"] and not self._is_off():
                tokens.append(Token(match[0], match.start(), at))
                self._depth += (match[0] in "([{") - (match[0] in ")]}")
        for indices in self._repeated:
            for index in indices:
                tokens[index] = tokens[index]._replace(repeated=True)
        return self._found

    def _is_off(self) -> bool:
        return bool(self._open) and self._open[-1].is_off

    def _directive(self, start: int) -> int:
        """Returns its end."""
        line = _DIRECTIVE.match(self._text, start + 1)
        assert line
        name, *parts = [m[0] for m in _TOKEN.finditer(line[0]) if not m["comment"]] or [""]
        end, group = line.end(), self._open[-1].group if self._open else None
        self._found.directives.append(Directive(name, tuple(parts), start, end, group))
        if name == "include" and (header := _HEADER.match(without_comments(line[0]))):
            written = header[1] or header[2]
            self._found.includes.append(Include(written, bool(header[1]), start, end, group))
        tested = {*words_of(parts)} - {"defined", "true", "false"}
        if "__has_include" in tested:
            tested = set()
        if name in ("if", "ifdef", "ifndef"):
            self._found.groups.append(inner := Group(start, len(self._text), tested, group))
            is_off = self._is_off() or parts == ["0"]
            self._open.append(_Branch(inner, len(self._found.tokens), self._depth, is_off))
        elif group and name in BRANCH_ENDS:
            is_uneven = self._end_branch()
            if name == "endif":
                group.end = end
            else:
                group.tested |= set() if name == "else" else tested
                first = len(self._found.tokens)
                self._open.append(_Branch(group, first, self._depth, self._is_off(), is_uneven))
        return end

    def _end_branch(self) -> bool:
        """Returns whether it or an earlier one is uneven."""
        branch = self._open.pop()
        is_uneven = self._depth != branch.depth
        if is_uneven and branch.follows_uneven:
            while self._repeated and self._repeated[-1].start >= branch.first:
                self._repeated.pop()
            self._repeated.append(range(branch.first, len(self._found.tokens)))
            self._depth = branch.depth
        return is_uneven or branch.follows_uneven
