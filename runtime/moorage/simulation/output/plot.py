"""A run as a picture. Importing this needs the `plot` extra."""

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from moorage.simulation.clock import SECOND
from moorage.simulation.output.metrics import MeasuredSpan, Tally
from moorage.simulation.output.results import SimulationResult
from moorage.simulation.output.summary import heading
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import show_seconds

_BINS = 80
_MOST_TENANTS = 6
_MOST_NAMED = 16
_UNITS = ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds"))
_TICKS = (0, 0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400)
_ACTUAL = "dimgray"


def check_name(path: Path) -> None:
    """Before the run, which may be long."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InvalidValue(f"--plot: end {path} in .png, .svg or .pdf, which chooses the format")
    if not path.parent.is_dir():
        raise InvalidValue(f"--plot: there is no directory {path.parent}")


def _means(spans: Sequence[MeasuredSpan], end: int) -> list[float]:
    """The sum of the spans' amounts, averaged over each of the equal parts of the time."""
    starts, ends, amounts = np.array(spans, float).reshape(-1, 3).T
    edges = np.linspace(0, end, _BINS + 1)
    areas = [(np.clip(edge, starts, ends) - starts) @ amounts for edge in edges]
    return list(np.diff(areas) * _BINS / end)


def _over_time(
    busy: Axes, queue: Axes, result: SimulationResult, tally: Tally, actual: Tally | None
) -> None:
    end = max(tally.end, actual.end if actual else 0, 1)
    size, unit = next((each for each in _UNITS if end >= 3 * each[0] * SECOND), _UNITS[-1])
    edges = np.linspace(0, end / SECOND / size, _BINS + 1)
    runs = [(tally, result.workers, "simulated", "C0")]
    if actual and result.actual:
        runs.append((actual, result.actual.workers, "actual", _ACTUAL))
    for run, workers, label, colour in runs:
        paid = [MeasuredSpan(n.start, n.end, n.pool.workers) for n in run.nodes.paid(run.end)]
        present = workers + np.array(_means(paid, end))
        used = np.array(_means(run.working, end)) / np.where(present > 0, present, 1)
        for axes, values in ((busy, used), (queue, np.array(_means(run.waiting, end)))):
            axes.stairs(values, edges, color=colour, label=label, linewidth=1.5, baseline=None)
            if run is tally:
                axes.stairs(values, edges, color=colour, fill=True, alpha=0.15)
    busy.set(title=f"Utilisation: {result.utilisation:.0%} overall", ylim=(0, 1.05))
    busy.yaxis.set_major_formatter(PercentFormatter(1))
    queue.set(title="Jobs waiting", ylim=(0, max(queue.get_ylim()[1], 1)))
    for axes in (busy, queue):
        axes.set(xlabel=unit, xlim=(0, edges[-1]))
        if actual:
            axes.legend()


def _waits(axes: Axes, tally: Tally, actual: Tally | None) -> None:
    curves = {"simulated" if actual else "wait": list(itertools.chain(*tally.waits.values()))}
    if tally.first_tokens:
        curves["time to first token"] = tally.first_tokens
    elif actual:
        curves["actual"] = list(itertools.chain(*actual.waits.values()))
    elif 1 < len(tally.waits) <= _MOST_TENANTS:
        curves = {f"tenant {name}": waits for name, waits in sorted(tally.waits.items())}
    longest = max(max(micros, default=0) for micros in curves.values()) / SECOND or 1
    for label, micros in curves.items():
        if micros:
            colour = _ACTUAL if label == "actual" else None
            axes.ecdf(np.array(micros) / SECOND, label=label, color=colour, linewidth=1.8)
    # Logarithmic, but for a linear start: many waits are 0.
    ticks = [tick for tick in _TICKS if longest / 3000 <= tick <= longest * 1.3] or [longest]
    axes.set_xscale("symlog", linthresh=ticks[0], linscale=0.5)
    axes.set(xticks=[0, *ticks], xlim=(-ticks[0] / 10, longest * 1.3), ylim=(0, 1.05))
    axes.set_title("Share of jobs that waited at most this long")
    axes.minorticks_off()
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: show_seconds(x) if x else "0"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if axes.lines:
        axes.legend(loc="lower right")


def _workers(axes: Axes, result: SimulationResult) -> None:
    shares = [seconds / (result.seconds or 1) for seconds in result.busy_seconds.values()]
    shares += (pool.utilisation for pool in result.pools.values())
    names = [*result.busy_seconds, *(f"pool {name}" for name in result.pools)]
    if len(shares) <= _MOST_NAMED:
        axes.bar(names, shares, alpha=0.8)
        axes.set_xticks(range(len(shares)), names, rotation=30, ha="right")
    else:
        axes.stairs(sorted(shares, reverse=True), fill=True, alpha=0.8)
        axes.set(xlabel="workers, the busiest first", xlim=(0, len(shares)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.axhline(result.utilisation, color="black", linewidth=1, linestyle="--")
    ratio = f": at most {result.max_load_ratio:.2f} x the mean" if result.max_load_ratio else ""
    axes.set(title=f"Busy time by worker{ratio}", ylim=(0, 1.05))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def draw(path: Path, result: SimulationResult, tally: Tally, actual: Tally | None) -> None:
    with rc_context({"text.parse_math": False}):  # A tenant's name is no formula.
        figure = Figure(figsize=(11, 7), dpi=120, layout="constrained")
        busy, waits, queue, workers = panels = [figure.add_subplot(2, 2, n + 1) for n in range(4)]
        _over_time(busy, queue, result, tally, actual)
        _waits(waits, tally, actual)
        _workers(workers, result)
        for axes in panels:
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.3)
            axes.set_axisbelow(True)
        facts = [f"{count:,} {state}" for state, count in result.outcomes.items()]
        if result.hit_rate is not None:
            pooled = f"pooled: {result.pooled_hit_rate:.1%}"
            facts.append(f"cache hit rate {result.hit_rate:.1%} ({pooled})")
        figure.suptitle(f"{textwrap.fill(heading(result), 110)}\n{', '.join(facts)}")
        try:
            figure.savefig(path)
        except OSError as error:
            raise InvalidValue(f"--plot: cannot write {path}: {error.strerror}") from None
