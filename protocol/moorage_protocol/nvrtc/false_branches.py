"""Empties the branches of an #if that NVRTC never takes, so that they stay on the user's host."""

import itertools
import re

from moorage_protocol.nvrtc import tokens
from moorage_protocol.nvrtc.tokens import Directive, Group

_RTC = "__CUDACC_RTC__"
_KNOWN = {"0": False, _RTC: True, f"defined {_RTC}": True}
_KNOWN |= {f"! {condition}": not holds for condition, holds in _KNOWN.items()}
_MAY_HAVE_ONE = re.compile(rf"{_RTC}|if\W+0")


def _holds(directive: Directive) -> bool | None:
    """None if only the compiler can tell."""
    form = directive.name.removeprefix("el")
    start = {"ifdef": ["defined"], "ifndef": ["!", "defined"]}.get(form, [])
    condition = re.sub(r"\( (\w+) \)", r"\1", " ".join([*start, *directive.parts]))
    terms = [] if re.search("[(|?]", condition) else condition.split(" & & ")
    return False if False in map(_KNOWN.get, terms) else _KNOWN.get(condition)


def without_false_branches(text: str) -> str:
    """Everything else keeps its line."""
    if not _MAY_HAVE_ONE.search(text):
        return text
    read = tokens.read(text)
    groups = {group.start: group for group in read.groups}
    branches: dict[Group, list[Directive]] = {group: [] for group in read.groups}
    for d in read.directives:
        if d.name in ("define", "undef") and d.parts[:1] == (_RTC,):
            return text
        if group := groups.get(d.start) or (d.name in tokens.BRANCH_ENDS and d.group):
            branches[group].append(d)
    false = []
    for directives in branches.values():
        is_decided = False
        for d, following in itertools.pairwise(directives):
            if is_decided or _holds(d) is False:
                false.append((d.end, following.start))
            is_decided |= bool(_holds(d))
    pieces, at = [], 0
    for start, end in sorted(false):
        if start >= at:
            pieces += [text[at:start], "\n" * text.count("\n", start, end)]
            at = end
    return "".join([*pieces, text[at:]])
