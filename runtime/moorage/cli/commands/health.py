"""`moorage health`: a probe of the daemons in this host's state directory."""

import time
from typing import Annotated

import typer

from moorage.cli.flags import UNSET, ClusterFlags, Json, Option
from moorage.cli.printing import print_json
from moorage_protocol.errors import DirectoryError
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.host.liveness import last_beats


def health(
    ready: Annotated[
        bool, Option("--ready", help="Also fail for one that stands by, waits, starts or stops.")
    ] = False,
    or_standby: Annotated[
        bool, Option("--or-standby", help="As --ready, but a standby passes too.")
    ] = False,
    within: Annotated[
        str, Option(metavar="TIME", help="A main loop that is silent for longer is hung.")
    ] = "30s",
    cluster: ClusterFlags = UNSET,
    json: Json = False,
) -> None:
    """Check that this host's daemons run and that none hangs. Needs no coordinator or key."""
    patience = parse_seconds(within, "--within")
    home = cluster.load_settings().home
    try:
        beats = last_beats(home)
    except OSError as error:
        raise DirectoryError(
            f"cannot read {home.run}: {error.strerror}. Run this as the daemons' user."
        ) from None
    now = time.monotonic()
    daemons = [
        {
            "name": beat.name,
            "pid": beat.pid,
            "condition": "hung" if now - beat.at > patience else beat.condition,
            "silent": int((now - beat.at) * 1000),
        }
        for beat in beats
    ]
    conditions = {daemon["condition"] for daemon in daemons}
    if or_standby:
        failing = conditions - {"ready", "standby"}
    else:
        failing = conditions - {"ready"} if ready else conditions & {"hung"}
    ok = bool(daemons) and not failing
    if json:
        print_json({"ok": ok, "daemons": daemons})
    elif not daemons:
        print(f"no daemon is running in {home.path}, or none has finished starting")
    else:
        for beat, daemon in zip(beats, daemons, strict=True):
            turned = f"last turned {now - beat.at:.1f} s ago"
            print(f"{daemon['condition']:8} {beat.name} (pid {beat.pid}) {turned}")
    raise typer.Exit(0 if ok else 1)
