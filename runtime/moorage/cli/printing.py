"""Output for people and for programs. Users' text is never taken for markup or control codes."""

import datetime
import re
import sys
from collections.abc import Iterable, Sequence

import msgspec


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_json_line(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def plain(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*heads, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain("-" if cell in (None, "") else str(cell))) for cell in row))
    # Wide enough never to cut an id.
    Console(width=10_000).print(table)


def utc(milliseconds: int) -> str:
    moment = datetime.datetime.fromtimestamp(milliseconds // 1000, datetime.UTC)
    return f"{moment:%Y-%m-%dT%H:%M:%S}.{milliseconds % 1000:03}Z"
