"""The templates' environment. Whatever they print is escaped, and has no unseen characters."""

import datetime
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from moorage.audit.reports.usage import GROUPINGS
from moorage.core.explain.chat_text import route_notes
from moorage.web.dashboard.request import Context, PageRequest
from moorage_protocol.format.units import show_bytes, show_seconds
from moorage_protocol.model import explanations
from moorage_protocol.model.views import state_text, usage_text

_UNSEEN = re.compile(
    r"[\x00-\x1f\x7f-\x9f\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ufeff\ud800-\udfff]"
)
_MARKED = re.compile(r"`([^`]+)`|(?<![\w.-])([0-9k][0-9a-hjkmnp-tv-z]{19})(?![\w-])")
_TONES = {
    state: tone
    for tone, states in {
        "good": "succeeded present ready",
        "busy": "running open",
        "warn": "queued backoff stopped lost draining drained rejoining leaving starting",
        "quiet": "blocked held building released suspended parked cancelled returned settling",
    }.items()
    for state in states.split()
}


def tone(state: str) -> str:
    return _TONES.get(state, "bad")


def _visible(value: object) -> object:
    """Control and direction characters could hide text or reorder it, so show their codes."""
    if isinstance(value, Markup):
        return value
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], str(value))


def pieces(sentence: str) -> Iterator[tuple[str, str]]:
    """A reason's plain text, its commands and its jobs' ids, each with its kind."""
    parts = zip(itertools.cycle(("text", "command", "job")), _MARKED.split(sentence))
    return ((kind, part) for kind, part in parts if part)


def url(path: str, /, **query: object) -> str:
    """Names go in the query, where no slash or dot means anything."""
    given = urlencode({key: value for key, value in query.items() if value}, errors="replace")
    return f"{path}?{given}" if given else path


def utc(milliseconds: int) -> str:
    moment = datetime.datetime.fromtimestamp(milliseconds // 1000, datetime.UTC)
    return f"{moment:%Y-%m-%d %H:%M:%S}"


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals.update(
    url=url,
    groupings=GROUPINGS,
    wording=explanations,
    route_notes=route_notes,
    state_text=state_text,
    usage_text=usage_text,
)
_environment.filters.update(
    bytes=show_bytes,
    count="{:,}".format,
    path=os.fsdecode,
    share="{:.0%}".format,
    percent="{:.2f}%".format,
    pieces=pieces,
    span=lambda milliseconds: show_seconds(max(milliseconds, 0) / 1000),
    tone=tone,
    utc=utc,
)


def render(name: str, request: PageRequest, path: str, context: Context) -> str:
    template = _environment.get_template(f"{name}.html")
    return template.render({"visit": request, "path": path, "down": False} | context)
