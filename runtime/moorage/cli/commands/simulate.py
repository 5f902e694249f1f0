"""The command that answers "what if"."""

import contextlib
import dataclasses
import math
import typing
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

from msgspec.structs import replace

from moorage import settings
from moorage.cli.flags import UNSET, ClusterFlags, Json, Option
from moorage.cli.printing import plain, print_json, progress_bar
from moorage_protocol.errors import Error, InvalidValue, unknown
from moorage_protocol.format.durations import parse_seconds
from moorage_protocol.format.units import parse_bytes
from moorage_protocol.host.state_dir import Home
from moorage_protocol.model.events import Routing
from moorage_protocol.model.tenants import OTHERS, Allowance

if TYPE_CHECKING:
    from moorage.simulation.inputs.fleets import SimulatedFleet

_ROUTINGS = typing.get_args(Routing)
_NEVER = 10**10


def _flag(name: str, metavar: str, help: str, **bounds: Any) -> Any:
    return Option(f"--{name}", metavar=metavar, help=help, **bounds)


def _plotter(path: Path) -> ModuleType:
    try:
        from moorage.simulation.output import plot
    except ModuleNotFoundError as error:
        raise Error(f"--plot needs {error.name}. Run: pip install 'moorage[plot]'") from None
    plot.check_name(path)
    return plot


def _changes(given: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The flags that were given, as the fields of `SimulationSettings` that have their names."""
    from moorage.core.policy.decide import POLICY
    from moorage.simulation.settings import Preemption, SimulationSettings

    for name in SimulationSettings.__annotations__:
        if (value := given[name]) is None:
            continue
        flag = f"--{name.replace('_', '-')}"
        match name:
            case "policy" if not 1 <= value <= POLICY:
                raise InvalidValue(f"{flag}: this release has policies 1 to {POLICY}, not {value}")
            case "routing" if (value := value.lower().replace("-", "_")) not in _ROUTINGS:
                raise unknown("routing", value, _ROUTINGS)
            case "preemption" if (value := value.strip().lower()) not in typing.get_args(
                Preemption
            ):
                raise unknown("way to preempt", value, typing.get_args(Preemption))
            case "speed" if not 0 < value < math.inf:
                raise InvalidValue(f"{flag}: {value} is not a positive number")
            case "utilisation" if not 0 < value <= 5:
                raise InvalidValue(f"{flag}: {value:g} is not a fraction. For 70%, give 0.7.")
            case "reserve_after":
                value = parse_seconds(_NEVER if value.lower() == "never" else value, flag)
            case "model_size" if not (value := parse_bytes(value, flag)):
                raise InvalidValue(f"{flag}: a model cannot be empty")
        yield name, value


def _fleet(
    own: "SimulatedFleet | None", given: "SimulatedFleet | None", weights: list[str]
) -> "SimulatedFleet":
    """What is given goes over what the log had."""
    from moorage.simulation.inputs.fleets import SimulatedFleet

    own, given = own or SimulatedFleet([]), given or SimulatedFleet([], keeps_workers=True)
    machines = own.machines if given.keeps_workers else given.machines
    pools = given.pools or ([] if given.machines else own.pools)
    if not machines and not any(each.pool.most for each in pools):
        raise InvalidValue(
            "there are no workers. Give --fleet 8xh100, or a file with [[workers]] or [pools.NAME]."
        )
    allowances = own.allowances | given.allowances
    for item in (item for items in weights for item in items.split(",")):
        tenant, _, weight = map(str.strip, item.partition("="))
        if not weight.isdecimal():
            raise InvalidValue(f"--weight: write {item!r} as TENANT=NUMBER, as in research=3")
        for name, read in settings.read_tenants({tenant: {"weight": int(weight)}}, "--weight"):
            before = allowances.get(name) or allowances.get(OTHERS) or Allowance()
            allowances[name] = replace(before, weight=read.weight)
    return SimulatedFleet(machines, allowances, pools)


def simulate(
    fleet: Annotated[
        str | None, _flag("fleet", "FLEET", "As in 8xh100,4xt4, or a TOML file. Else the log's.")
    ] = None,
    trace: Annotated[
        Path | None, _flag("trace", "FILE", "From sacct, a public trace, or a CSV of jobs.")
    ] = None,
    log: Annotated[
        str | None, _flag("log", "PATH", "Replay this log, state directory or postgresql:// URL.")
    ] = None,
    policy: Annotated[int | None, _flag("policy", "N", "The placement policy's version.")] = None,
    routing: Annotated[str | None, _flag("routing", "RULE", f"{', '.join(_ROUTINGS)}.")] = None,
    reserve_after: Annotated[
        str | None, _flag("reserve-after", "TIME", "The wait that earns a reservation, or never.")
    ] = None,
    preemption: Annotated[
        str | None,
        _flag("preemption", "HOW", "suspend (the default), stop or none, for preemptible jobs."),
    ] = None,
    weight: Annotated[list[str] | None, _flag("weight", "TENANT=N", "A tenant's weight.")] = None,
    speed: Annotated[
        float | None, _flag("speed", "X", "Work arrives this many times faster.")
    ] = None,
    utilisation: Annotated[
        float | None,
        Option("--utilisation", "--utilization", metavar="U", help="Scale arrivals to this load."),
    ] = None,
    limit: Annotated[int | None, _flag("limit", "N", "Only the first N jobs.", min=1)] = None,
    cache_blocks: Annotated[
        int | None, _flag("cache-blocks", "N", "Each worker's cache, in the trace's blocks.", min=0)
    ] = None,
    block_tokens: Annotated[
        int, _flag("block-tokens", "N", "The size of the trace's blocks.", min=1, max=1 << 20)
    ] = 512,
    model_size: Annotated[
        str | None, _flag("model-size", "SIZE", "The served model's weights; 16GB by default.")
    ] = None,
    out: Annotated[Path | None, _flag("out", "DIR", "Keep the simulated log here.")] = None,
    plot: Annotated[Path | None, _flag("plot", "FILE", "Draw a PNG, SVG or PDF.")] = None,
    json: Json = False,
    cluster: ClusterFlags = UNSET,
) -> None:
    """Run a trace, or a real log again, through the scheduler on a virtual clock."""
    from moorage.simulation import run
    from moorage.simulation.inputs.fleets import read_fleet
    from moorage.simulation.inputs.from_log import read_history
    from moorage.simulation.inputs.traces.formats import read_trace
    from moorage.simulation.output.summary import summary
    from moorage.simulation.settings import SimulationSettings
    from moorage.store.sqlite.database import new_log

    if sum(source is not None for source in (trace, log, cluster.dir or cluster.connect)) > 1:
        raise InvalidValue("give one workload: --trace, --log or --dir. The output goes to --out.")
    if speed is not None and utilisation is not None:
        raise InvalidValue("give --speed or --utilisation, not both")
    changes = dict(_changes(locals()))
    plotter = _plotter(plot) if plot else None
    given = None if fleet is None else read_fleet(fleet)
    history = None
    if trace:
        workload = read_trace(trace.expanduser(), block_tokens, limit)
        if fleet and workload.host:
            given = read_fleet(fleet, workload.host)
    else:
        path = log or cluster.log_path()
        with progress_bar("reading") as progress:
            is_own = not (given and (given.machines or given.pools))
            history = read_history(path, is_own, limit, progress)
        workload = history.workload
    workers = _fleet(history.fleet if history else None, given, weight or [])
    if workers.pools:  # The log's policy may be from before there were any.
        changes.setdefault("policy", SimulationSettings.policy)
    setup = dataclasses.replace(history.setup if history else SimulationSettings(), **changes)
    with (
        new_log(Home(out)) if out else contextlib.nullcontext() as db,
        progress_bar("simulating") as progress,
    ):
        result, tally = run.simulate(workload, workers, setup, db, progress)
    result.actual = history.figures if history else None
    print_json(result) if json else print(plain(summary(result)))
    if plotter:
        plotter.draw(plot, result, tally, history.tally if history else None)
