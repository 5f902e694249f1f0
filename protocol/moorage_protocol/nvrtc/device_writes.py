"""Which variables a function on the device writes: by name, or through a pointer to them."""

import functools
import re
from collections.abc import Iterator

from moorage_protocol.nvrtc.dependencies import Dependencies
from moorage_protocol.nvrtc.outline import Declaration
from moorage_protocol.nvrtc.tokens import Token

_PART = r"(?:\[(?:[^][]|\[[^][]*\])*\]|(?:\.|->)\w+)"
_CHANGE = r"(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)"
_WHOLE, _IN_PART = re.compile(_CHANGE), re.compile(rf"\)*{_PART}+{_CHANGE}")
_POINTED_AT = re.compile(rf"(?:\+[^();=]*)?\)*{_CHANGE}")
_CAST = r"(?:\([\w:]+\*+\)|\w+_cast<[^<>]*>\(|\()*"
_STAR = re.compile(rf"(?:^|[;{{}})]|else)\*{_CAST}$")
_ALIAS = re.compile(r"(?<![;{})] \* )\b(\w+) = (?:\( [\w:* ]+\* \) |\w+_cast < [^<>]*> \( |& )*$")
_WRITES_FIRST = re.compile(r"atomic\w+|mem(set|cpy)|__st(wb|cg|cs|wt)")
_NO_TYPES = {"return", "else", "do", "case", "sizeof"}
_DEEPEST = 8


class DeviceWrites:
    def __init__(self, code: Dependencies) -> None:
        self._code = code
        self._tokens = functools.cache(self._body)
        self._through = functools.cache(self._writes_through)

    def uses(self, d: Declaration, names: set[str]) -> Iterator[tuple[Token, bool]]:
        """Each that writes (True), or that gives the variable to code which may (False)."""
        tokens, texts = self._tokens(d)
        for at, token in enumerate(tokens):
            if token.text in names and texts[at - 1] not in (".", "->"):
                before, after = "".join(texts[max(at - 2, 0) : at]), _after(texts, at)
                if (
                    _WHOLE.match(after)
                    or before in ("++", "--")
                    or self._is_written(d, at, _DEEPEST)
                ):
                    yield token, True
                elif re.search(r"[(,=]&$", before) or after[:1] in ",;)+":
                    yield token, False

    def _body(self, d: Declaration) -> tuple[list[Token], list[str]]:
        tokens = self._code.texts[d.file].tokens_between(d.body, d.end)
        return tokens, [token.text for token in tokens]

    def _is_written(self, d: Declaration, at: int, depth: int) -> bool:
        """Whether this use of a variable, or of a pointer, changes what is there."""
        texts = self._tokens(d)[1]
        earlier, after = texts[max(at - 16, 0) : at], _after(texts, at)
        before = "".join(earlier)
        if _IN_PART.match(after) or (before.endswith(("++", "--")) and after.startswith("[")):
            return True
        if _STAR.search(before) and _POINTED_AT.match(after):
            return True
        if not depth:
            return False
        is_address = before.endswith("&") or not after.lstrip(")").startswith(("[", ".", "->"))
        if alias := _ALIAS.search(" ".join(earlier) + " "):
            is_reference = earlier[-3:-2] == ["&"]
            if not (is_address or is_reference):
                return False
            return self._through(d, alias[1], is_reference, depth - 1)
        function, argument = _call_around(texts, at)
        if _WRITES_FIRST.fullmatch(function):
            return is_address and not argument
        for callee in self._code.named.get(function, ()):
            for part in (part for part in callee.members or [callee] if part.kind == "function"):
                name, is_reference = self._parameter(part, argument)
                is_shared = is_address or is_reference
                if is_shared and self._through(part, name, is_reference, depth - 1):
                    return True
        return False

    def _writes_through(self, d: Declaration, name: str, is_reference: bool, depth: int) -> bool:
        texts = self._tokens(d)[1]
        for at in (at for at, text in enumerate(texts) if text == name):
            is_assigned = is_reference and texts[at - 1] != "&" and _WHOLE.match(_after(texts, at))
            if texts[at - 1] not in (".", "->") and (is_assigned or self._is_written(d, at, depth)):
                return True
        return False

    def _parameter(self, d: Declaration, index: int) -> tuple[str, bool]:
        """Its name, and whether it is a reference."""
        head = " ".join(self._code.tokens_in(d.file, d.parameters, d.body)).rpartition(")")[0]
        text = "".join(re.sub(r"<[^<>]*>|\[[^]]*\]|=[^,]*", "", head).split(",")[index : index + 1])
        return "".join(re.findall(r"\w+", text)[-1:]), "&" in text


def declared_in(texts: list[str], names: set[str]) -> set[str]:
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


def _after(texts: list[str], at: int) -> str:
    return "".join(texts[at + 1 : at + 80])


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
