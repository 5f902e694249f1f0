"""Empties the branches of an #if that NVRTC never takes, so that they stay on the user's host."""

import itertools
import re

from moorage_protocol.nvrtc import tokens
from moorage_protocol.nvrtc.tokens import Directive, Group

_RTC = "__CUDACC_RTC__"
_EVERYWHERE = {"0": False, "! 0": True}
_IN_NVRTC = {_RTC: True, f"defined {_RTC}": True}
_IN_NVRTC |= {f"! {condition}": False for condition in _IN_NVRTC} | _EVERYWHERE
_MAY_HAVE_ONE = re.compile(rf"{_RTC}|if\W+0")


def _holds(directive: Directive, known: dict[str, bool]) -> bool | None:
    """None if only the compiler can tell."""
    form = directive.name.removeprefix("el")
    start = {"ifdef": ["defined"], "ifndef": ["!", "defined"]}.get(form, [])
    condition = re.sub(r"\( (\w+) \)", r"\1", " ".join([*start, *directive.parts]))
    terms = [] if re.search("[(|?]", condition) else condition.split(" & & ")
    return False if False in map(known.get, terms) else known.get(condition)


def without_false_branches(text: str) -> str:
    return _emptied(text, _IN_NVRTC)


def without_dead_branches(text: str) -> str:
    """Only those that no compiler takes."""
    return _emptied(text, _EVERYWHERE)


def _emptied(text: str, known: dict[str, bool]) -> str:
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
            if is_decided or _holds(d, known) is False:
                false.append((d.end, following.start))
            is_decided |= bool(_holds(d, known))
    pieces, at = [], 0
    for start, end in sorted(false):
        if start >= at:
            pieces += [text[at:start], "\n" * text.count("\n", start, end)]
            at = end
    return "".join([*pieces, text[at:]])
