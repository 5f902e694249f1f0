"""The `moorage` command. Exit status: 0 fine, 1 the check or job failed, 2 wrong usage."""

import atexit
import gc
import importlib
import os
import sys
from typing import Annotated

import typer

from moorage.cli.flags import with_flag_groups
from moorage.cli.sbatch_flags import WithSbatchHints
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.host.daemon_config import first_error
from moorage_protocol.limits import RELEASE

_COMMANDS = (
    ("daemons", "up", "coordinator", "worker", "drain", "retire", "doctor"),
    ("running", "run"),
    ("terminals", "shell", "attach", "exec", "forward"),
    ("status", "status", "workers", "jobs", "sessions", "explain", "tenants", "pools"),
    ("top", "top"),
    ("chat", "chat"),
    ("scan", "scan"),
    ("jobs", "logs", "wait", "cancel"),
    ("queue", "show", "update", "hold", "release", "rerun", "get"),
    ("suspension", "suspend", "resume"),
    ("events", "events"),
    ("jobs", "erase"),
    ("backup", "backup", "restore"),
    ("simulate", "simulate"),
    ("web", "web"),
    ("health", "health"),
    ("keys", "join", "keys create", "keys list", "keys revoke", "keys confirm"),
    ("secrets", "secrets set", "secrets list", "secrets delete"),
    ("audit_verify", "audit verify"),
    ("audit_proofs", "audit receipt", "audit checkpoint", "audit consistency"),
    ("audit_reports", "audit jobs", "audit state"),
    ("audit_usage", "audit usage"),
    ("audit_export", "audit export"),
)
"""A module, and its commands in the order of the help. Each is the function of that name."""
_FUNCTIONS = {"keys list": "list_keys", "secrets list": "list_secrets", "secrets set": "set_secret"}
_FUNCTIONS["exec"] = "execute"
_GROUPS = {
    "keys": "Say who may connect over TCP.",
    "secrets": "Keep tokens and passwords for jobs.",
    "audit": "Check and query a log offline.",
}


def _moorage(version: Annotated[bool, typer.Option("--version")] = False) -> None:
    """Run work on a pool of GPUs, and prove why it ran where it did."""
    if version:
        print(f"moorage {RELEASE}")
        raise typer.Exit


def make_app(only: str = "") -> typer.Typer:
    """With only that command or group, if there is one: loading all would double the start."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(invoke_without_command=True)(_moorage)
    groups, known = {"": app}, [(module, name) for module, *names in _COMMANDS for name in names]
    for module, path in [each for each in known if each[1].split()[0] == only] or known:
        group, _, name = path.rpartition(" ")
        if group not in groups:
            groups[group] = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
            app.add_typer(groups[group], name=group, help=_GROUPS[group])
        functions = vars(importlib.import_module(f"moorage.cli.commands.{module}"))
        # What follows the program's name in `run` is that program's.
        submits = path in ("run", "shell")
        settings = {"allow_interspersed_args": False} if submits else None
        kind = WithSbatchHints if submits else None
        command = with_flag_groups(functions[_FUNCTIONS.get(path, name)])
        groups[group].command(name, cls=kind, context_settings=settings)(command)
    return app


def main() -> None:
    # Looking for garbage among freshly imported modules takes a tenth of a quick command's time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    try:
        make_app("".join(sys.argv[1:2]))(prog_name="moorage")
    except* Error as errors:
        error = first_error(errors)
        print(f"moorage: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidValue) else 1)
    except* BrokenPipeError:  # As under `| head`.
        os._exit(1)
