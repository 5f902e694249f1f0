"""Output for people and for programs. Users' text is never taken for markup or control codes."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import typer

from moorage.client import display


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_json_line(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def plain(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def print_table(items: display.Table[Any], limit: int | None = None) -> None:
    from rich.cells import cell_len  # Its tables take longer to load and draw than all the rest.

    rows = [[*map(str.upper, items.columns)]]
    rows += ([re.sub(r"[\t\n]", " ", plain(cell)) for cell in row] for row in items.rows(limit))
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        cells = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        line = "  ".join(cells).rstrip()
        typer.secho(line, bold=not number or None)


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Gives a function to say what is being done. Only a terminal shows it, with the time spent."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    hidden = not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=hidden) as line:
        task = line.add_task("")
        yield lambda text: line.update(task, description=plain(text), refresh=True)


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to tell how much is done, and of how much."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(title)
        yield lambda done, total: bar.update(task, completed=done, total=total)
