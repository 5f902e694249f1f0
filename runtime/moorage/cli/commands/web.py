"""`moorage web`: the dashboard, the HTTP API and metrics."""

import secrets
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated

import typer

from moorage.cli.flags import UNSET, ClusterFlags, Option
from moorage_protocol.errors import Error, InvalidValue
from moorage_protocol.host.daemon_config import start_logging

_EXTRA = ("hypercorn", "jinja2", "prometheus_client", "starlette")


def web(
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Serve this model, keep it loaded, and print a key."),
    ] = None,
    log: Annotated[
        str | None, Option(metavar="FILE", help="Show this log, without a coordinator.")
    ] = None,
    host: Annotated[str | None, Option(help="Where to listen. Default: 127.0.0.1.")] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="0 takes any that is free. Default: 8470.")
    ] = None,
    tenant: Annotated[str | None, Option(help="Whose the key for --model is.")] = None,
    cluster: ClusterFlags = UNSET,
) -> None:
    """Serve the dashboard, an OpenAI-compatible API and Prometheus metrics."""
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise Error(f"`moorage web` needs {', '.join(missing)}. Run: pip install 'moorage[web]'")
    if log and (cluster.dir or cluster.connect):
        raise InvalidValue("give --log or a state directory, not both")
    if log and model:
        raise InvalidValue("--model needs a coordinator, and --log only shows a log")
    from moorage.store.reading.source import place_of
    from moorage.web import config as web_config
    from moorage.web import server
    from moorage.web.cluster_source import Directory, Recording, Remote

    chosen = cluster.load_settings(tenant)
    wanted, key = web_config.read(chosen), ""
    wanted = replace(wanted, host=host or wanted.host, port=wanted.port if port is None else port)
    if model:
        key = f"moorage-{secrets.token_urlsafe(24)}"
        wanted = wanted.serving(model, key, chosen.tenant)
    start_logging(quiet=False)
    try:
        if log:
            server.run(Recording(place_of(log)), wanted, key)
        else:
            source = (
                Remote(chosen.endpoint, chosen.key) if chosen.remote else Directory(chosen.home)
            )
            server.run(source, wanted, key)
    except KeyboardInterrupt:  # While a long log was being read.
        raise typer.Exit(130) from None
