"""Reads C++ text into tokens, macros, includes and #if groups. Nothing is expanded or decided."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)"
_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+'"""
_CODE = rf"""(?:u8|[uUL])?R"(?P<mark>[^\s()\\]{{0,16}})\(.*?\)(?P=mark)"|{_LITERAL}
    |\.?\d(?:'?\w|\.)*|[\w$]+|::|->|\#\#|[^\s\\]"""
_TOKEN = re.compile(rf"(?P<comment>{_COMMENT})|{_CODE}", re.S | re.X)
_DIRECTIVE = re.compile(rf"(?:{_COMMENT}|{_LITERAL}|\\[ \t]*\n|[^\n])*", re.S)
_HEADER = re.compile(r'"([^"\n]+)"|<([^>\n]+)>')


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


class Include(NamedTuple):
    header: str
    quoted: bool
    start: int
    end: int


class Group(NamedTuple):
    """From an #if to its #endif, and the macros that its branches test."""

    start: int
    end: int
    tested: frozenset[str]


@dataclass
class Macro:
    """All the definitions of one name together."""

    words: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()  # What it may declare.
    declares: bool = False  # It stands for whole declarations, or for the edge of a namespace.
    opens_block: bool = False  # Or closes one.
    pastes: bool = False

    def add(self, parts: tuple[str, ...]) -> None:
        self.words |= {*words_of(parts)}
        depth = 0
        for before, part in zip(parts, parts[1:], strict=False):
            if not depth and part in "(<{=[;" and before != "template":
                self.names |= {*words_of([before])}
            depth += (part in "({") - (part in ")}")
        self.declares |= bool({"{", "}", ";", "template"} & {*parts[-1:], *parts[:1]})
        self.declares |= "{" in parts
        is_scope = bool({"namespace", "extern"} & {*parts})
        self.opens_block |= parts.count("{") > parts.count("}") and not is_scope
        self.pastes |= "##" in parts


@dataclass
class Text:
    tokens: list[Token] = field(default_factory=list)
    directives: list[Directive] = field(default_factory=list)
    includes: list[Include] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)


@dataclass
class _OpenGroup:
    start: int
    tested: set[str]
    branch: int  # The index of its current branch's first token.
    is_off: bool  # It is under `#if 0`, where anything may stand.
    is_uneven: bool = False  # An earlier branch left brackets open, or closed some.


def words_of(texts: Iterable[str]) -> Iterator[str]:
    return (text for text in texts if text.replace("$", "_").isidentifier())


def without_comments(text: str) -> str:
    """Blanks the comments, so that everything else keeps its place."""
    return _TOKEN.sub(lambda match: blank(match[0]) if match["comment"] else match[0], text)


def blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def read(text: str) -> Text:
    found, at = Text(), 0
    groups: list[_OpenGroup] = []
    while match := _TOKEN.search(text, at):
        at = match.end()
        if match[0] == "#":
            line = _DIRECTIVE.match(text, at)
            assert line
            at = line.end()
            name, *parts = [m[0] for m in _TOKEN.finditer(line[0]) if not m["comment"]] or [""]
            directive = Directive(name, tuple(parts), match.start(), at)
            found.directives.append(directive)
            if name == "include" and (header := _HEADER.search(without_comments(line[0]))):
                written = header[1] or header[2]
                found.includes.append(Include(written, bool(header[1]), match.start(), at))
            _follow_groups(directive, groups, found)
        elif not match["comment"] and not any(group.is_off for group in groups):
            found.tokens.append(Token(match[0], match.start(), at))
    return found


def _follow_groups(directive: Directive, groups: list[_OpenGroup], found: Text) -> None:
    tokens, tested = found.tokens, {*words_of(directive.parts)} - {"defined", "true", "false"}
    if "__has_include" in tested:
        tested = set()
    if directive.name in ("if", "ifdef", "ifndef"):
        groups.append(_OpenGroup(directive.start, tested, len(tokens), directive.parts == ("0",)))
    elif groups and directive.name.startswith(("el", "endif")):
        group = groups[-1]
        branch = tokens[group.branch :]
        if sum((t.text in "([{") - (t.text in ")]}") for t in branch if not t.repeated):
            if group.is_uneven:
                tokens[group.branch :] = [token._replace(repeated=True) for token in branch]
            group.is_uneven = True
        group.branch, group.is_off = len(tokens), False
        if directive.name == "endif":
            found.groups.append(Group(groups.pop().start, directive.end, frozenset(group.tested)))
        elif directive.name != "else":
            group.tested |= tested
