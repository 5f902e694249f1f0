"""The columns of a table of usage, in a terminal or on a page."""

from collections.abc import Callable, Sequence

from moorage.audit.reports.prices import Prices
from moorage.audit.reports.usage import UsageRow


def _hours(seconds: float) -> str:
    whole, millis = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}.{millis:03}" if seconds else ""


def _count(number: int) -> str:
    return f"{number:,}" if number else ""


def shown_columns(
    rows: Sequence[UsageRow], prices: Prices | None
) -> dict[str, Callable[[UsageRow], str]]:
    """Beyond the times, only those that any row has."""
    cost = f"cost {prices.currency}".strip() if prices else "cost"
    cells: dict[str, Callable[[UsageRow], str]] = {
        "gpu time": lambda row: _hours(row.amounts.gpu_seconds),
        "cpu workers": lambda row: _hours(row.amounts.cpu_worker_seconds),
        "simulated": lambda row: _hours(row.amounts.simulated_seconds),
        "busy": lambda row: "" if row.gpu_utilization is None else f"{row.gpu_utilization:.0%}",
        "kwh": lambda row: (
            f"{row.amounts.energy_joules / 3.6e6:,.3f}" * bool(row.amounts.energy_joules)
        ),
        "prompt tokens": lambda row: _count(row.amounts.prompt_tokens),
        "cached": lambda row: _count(row.amounts.cached_tokens),
        "completion": lambda row: _count(row.amounts.completion_tokens),
        "refused": lambda row: _count(row.refused),
        cost: lambda row: "" if row.amounts.cost is None else f"{row.amounts.cost:,.4f}",
    }
    shown = [name for at, name in enumerate(cells) if at < 3 or any(map(cells[name], rows))]
    return {name: cells[name] for name in shown}
