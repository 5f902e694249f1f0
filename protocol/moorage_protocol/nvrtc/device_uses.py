"""How functions on the device use a variable: by name, or through a pointer or a reference."""

import enum
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from moorage_protocol.nvrtc.dependencies import Dependencies
from moorage_protocol.nvrtc.outline import Declaration
from moorage_protocol.nvrtc.tokens import Token

_CHANGE = r"(?P<change>(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)"
_WHOLE = re.compile(_CHANGE)
_IN_PART = re.compile(rf"\)*(?:\[(?:[^][]|\[[^][]*\])*\]|(?:\.|->)\w+)+{_CHANGE}")
_POINTED_AT = re.compile(rf"(?:\+[^();=]*)?\)*{_CHANGE}")
_STAR = re.compile(r"(?:^|[;{})]|else)\*(?:\([\w:]+\*+\)|\w+_cast<[^<>]*>\(|\()*$")
_ALIAS = re.compile(r"(?<![;{})] \* )\b(\w+) = (?:\( [\w:* ]+\* \) |\w+_cast < [^<>]*> \( |& )*$")
_NO_TYPES = {"return", "else", "do", "case", "sizeof"}
_DEEPEST = 8


class Use(enum.IntEnum):
    READS = 0
    PASSES = 1
    """To code that was not seen to write it."""
    CHANGES = 2
    """The new value depends on the old."""
    SETS = 3


Found = tuple[str, Use, Declaration, Token]


class DeviceUses:
    def __init__(self, code: Dependencies, variables: set[str]) -> None:
        self._code, self._variables = code, variables
        self._tokens = functools.cache(self._body)
        self._through = functools.cache(self._use_through)
        self._own = functools.cache(self._variables_in)
        self._functions: dict[str, list[Declaration]] = defaultdict(list)
        self._outer: dict[Declaration, Declaration] = {}
        self._accessors: dict[str, str] = {}
        """The functions that return a pointer or a reference to a variable, and which."""
        for outer in code.declarations:
            for d in (d for d in outer.members or [outer] if d.kind == "function"):
                self._outer[d] = outer
                if head := code.tokens_in(d.file, d.start, d.parameters):
                    self._functions[head[-1]].append(d)
                    self._note_accessor(d, head)

    def _note_accessor(self, d: Declaration, head: list[str]) -> None:
        if "&" in head or "*" in head:
            texts = [text for text in self._tokens(d)[1] if text not in "&("]
            for before, text in itertools.pairwise(texts):
                if before == "return" and text in self._own(self._outer[d]):
                    self._accessors[head[-1]] = text

    def in_order(self, kernels: Iterable[Declaration], rest: Iterable[Declaration]) -> list[Found]:
        """As the kernels' text has them, with each function's at its first call."""
        found: list[Found] = []
        seen: set[Declaration] = set()
        roots = (d for outer in (*kernels, *rest) for d in outer.members or [outer])
        stack: list[Iterator[Found | Declaration]] = [(d for d in roots if d in self._outer)]
        while stack:
            if (item := next(stack[-1], None)) is None:
                stack.pop()
            elif not isinstance(item, Declaration):
                found.append(item)
            elif item not in seen and self._code.is_on_device(item):
                seen.add(item)
                stack.append(self._uses_and_calls(item))
        return found

    def _uses_and_calls(self, d: Declaration) -> Iterator[Found | Declaration]:
        (tokens, texts), own = self._tokens(d), self._own(self._outer[d])
        for at, text in enumerate(texts):
            is_call = texts[at + 1 : at + 2] in (["("], ["<"])
            if text in self._accessors and is_call:
                ends = itertools.accumulate(
                    (t == "(") - (t == ")") for t in texts[at + 1 : at + 80]
                )
                end = at + 1 + next((n for n, depth in enumerate(ends) if not depth), 0)
                yield self._accessors[text], self._use(d, at, end, True, _DEEPEST), d, tokens[at]
            elif text in own and texts[at - 1] not in (".", "->"):
                yield text, self._use(d, at, at, True, _DEEPEST), d, tokens[at]
            elif is_call:
                yield from self._functions.get(text, ())

    def _variables_in(self, outer: Declaration) -> set[str]:
        texts = self._code.tokens_in(outer.file, outer.start, outer.end)
        named = self._variables.intersection(texts)
        return named - _declared_in(texts, named)

    def _body(self, d: Declaration) -> tuple[list[Token], list[str]]:
        tokens = self._code.texts[d.file].tokens_between(d.body, d.end)
        return tokens, [token.text for token in tokens]

    def _use(self, d: Declaration, at: int, end: int, is_itself: bool, depth: int) -> Use:
        """Of the tokens `at` to `end`, which are the variable itself or else a pointer to it."""
        texts = self._tokens(d)[1]
        earlier, later = texts[max(at - 16, 0) : at], texts[end + 1 : end + 80]
        before, after = "".join(earlier), "".join(later)
        write = _IN_PART.match(after) or (_STAR.search(before) and _POINTED_AT.match(after))
        if is_itself and not before.endswith("&"):
            write = write or _WHOLE.match(after)
        if write:
            statement = itertools.takewhile(";".__ne__, later)
            return Use.CHANGES if write["change"] != "=" or texts[at] in statement else Use.SETS
        if before.endswith(("++", "--")) and (is_itself or after.startswith("[")):
            return Use.CHANGES
        is_address = before.endswith("&") or not after.lstrip(")").startswith(("[", ".", "->"))
        function, argument = _call_around(texts, at)
        if alias := _ALIAS.search(" ".join(earlier) + " "):
            targets = [(d, alias[1], earlier[-3:-2] == ["&"])]
        elif is_address and not argument and function.startswith(("atomic", "memset", "memcpy")):
            return Use.CHANGES if function.startswith("atomic") else Use.SETS
        else:
            targets = [
                (f, *self._parameter(f, argument)) for f in self._functions.get(function, ())
            ]
        shared = (target for target in targets if depth and (is_address or target[2]))
        uses = [self._through(*target, depth - 1) for target in shared]
        return max([Use.PASSES if is_address else Use.READS, *uses])

    def _use_through(self, d: Declaration, name: str, is_reference: bool, depth: int) -> Use:
        texts = self._tokens(d)[1]
        places = (at for at, text in enumerate(texts) if text == name)
        free = (at for at in places if texts[at - 1] not in (".", "->"))
        uses = [self._use(d, at, at, is_reference, depth) for at in free]
        return overall([use for use in uses if use != Use.PASSES])

    def _parameter(self, d: Declaration, index: int) -> tuple[str, bool]:
        """Its name, and whether it is a reference."""
        head = " ".join(self._code.tokens_in(d.file, d.parameters, d.body)).rpartition(")")[0]
        text = "".join(re.sub(r"<[^<>]*>|\[[^]]*\]|=[^,]*", "", head).split(",")[index : index + 1])
        return "".join(re.findall(r"\w+", text)[-1:]), "&" in text


def overall(uses: list[Use]) -> Use:
    """What overwrites a variable after reading it only changes it."""
    if uses and uses[0] == Use.SETS:
        return Use.SETS
    return min(max(uses, default=Use.READS), Use.CHANGES)


def _declared_in(texts: list[str], names: set[str]) -> set[str]:
    """Those that are a parameter, a local or a member here, and so not the variable."""
    found = set()
    for at in (at for at, text in enumerate(texts) if text in names and at > 2):
        *_, start, kind, last = texts[at - 3 : at]
        is_pointer = last in "*&" and kind.isidentifier() and start in (*";{}(,", "const")
        if (last.isidentifier() and last not in _NO_TYPES) or (
            is_pointer and kind not in _NO_TYPES and _is_declared_pointer(texts, at)
        ):
            found.add(texts[at])
    return found


def _is_declared_pointer(texts: list[str], at: int) -> bool:
    """As `a * v` is a product in a body, unless a value or the statement's end follows."""
    return "{" not in texts[:at] or texts[at + 1 : at + 2] in (["="], [";"])


def _call_around(texts: list[str], at: int) -> tuple[str, int]:
    """The function whose argument this is, and which. Casts and brackets are looked through."""
    depth = argument = 0
    for i in range(at - 1, max(at - 200, 0), -1):
        if texts[i] in (*";{}",) or (texts[i] == "[" and not depth):
            break
        if texts[i] == "(" and not depth:
            name = re.search(r"(\w+) (?:< [^()]*> )?$", " ".join(texts[max(i - 16, 0) : i]) + " ")
            if name and not name[1].endswith("_cast"):
                return name[1], argument
        else:
            depth += (texts[i] in ")]") - (texts[i] in "([")
            argument += texts[i] == "," and not depth
    return "", 0
