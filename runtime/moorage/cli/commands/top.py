"""`moorage top`."""

import contextlib
import shutil
import sys
import time
from typing import Annotated

from moorage.cli.flags import UNSET, ClusterFlags, Json, Option
from moorage.cli.printing import print_json, print_table
from moorage.client.client import Client
from moorage.client.display import ActiveJobs
from moorage_protocol.format.durations import parse_seconds

_REFRESH_SECONDS = 2.0


def _rows(client: Client, idle: float | None) -> ActiveJobs:
    rows = client.top()
    if idle is None:
        return rows
    return ActiveJobs(row for row in rows if row.holds_gpu and row.activity.idle_seconds >= idle)


def top(
    idle: Annotated[
        str | None, Option(metavar="TIME", help="Only jobs whose GPU has been unused for so long.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Do not refresh, also in a terminal.")] = False,
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Show what each running job uses. Those that hold a GPU come first, the idlest on top."""
    seconds = None if idle is None else parse_seconds(idle, "--idle")
    with cluster.client() as client:
        if json or once or not sys.stdout.isatty():
            (print_json if json else print_table)(_rows(client, seconds))
            return
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                rows = _rows(client, seconds)
                print("\033[H\033[2J", end="")
                print_table(rows, max(shutil.get_terminal_size().lines - 2, 1))
                time.sleep(_REFRESH_SECONDS)
