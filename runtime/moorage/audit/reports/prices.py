"""A price list. Prices and costs are whole billionths of its currency, so that sums are exact."""

from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

from moorage.settings import read_toml
from moorage_protocol.capabilities.card_names import words_naming
from moorage_protocol.capabilities.worker_report import Device
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.record import Count, Record

BILLION = 10**9
_DEAREST = 9_000_000
_ANY = "*"


class TokenPrices(Record, frozen=True):
    """For a million."""

    prompt: Count
    cached: Count
    completion: Count


class Prices(Record, frozen=True):
    currency: str = ""
    gpu_hour: tuple[tuple[str, Count], ...] = ()
    cpu_worker_hour: Count = 0
    kwh: Count = 0
    million_tokens: tuple[tuple[str, TokenPrices], ...] = ()

    def of_hour(self, device: Device) -> int:
        """A simulated device costs nothing, unless a price names it as such."""
        if not (device.gpu or device.simulated):
            return self.cpu_worker_hour
        model = f"{device.model}{' simulated' * device.simulated}"
        fits = [
            (words, name, price)
            for name, price in self.gpu_hour
            if (words := words_naming(name, model)) or name == _ANY
            if not device.simulated or words_naming("simulated", name)
        ]
        if not fits and (device.simulated or not self.gpu_hour):
            return 0
        if not fits:
            raise InvalidValue(
                f'the price list has no price for {device.model}. Add it, or "*", to [gpu_hour].'
            )
        best = [each for each in fits if each[0] == max(fits)[0]]
        if len({price for *_, price in best}) > 1:
            names = " and ".join(repr(name) for _, name, _ in best)
            raise InvalidValue(
                f"in the price list, {names} fit {device.model}. Add its whole name."
            )
        return best[0][2]

    def of_tokens(self, model: str) -> TokenPrices | None:
        known = {name.lower(): prices for name, prices in self.million_tokens}
        return known.get(model.lower()) or known.get(_ANY)


def _price(value: object, where: str) -> int:
    if isinstance(value, dict):
        raise InvalidValue(f"{where} must be a number. A name with a dot in it needs quotes.")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= _DEAREST:
        raise InvalidValue(
            f"{where}: {value!r} is not a number from 0 to {_DEAREST:,}. Write it as in 2.50, "
            "without quotes or a currency."
        )
    return round(Decimal(str(value)) * BILLION)


def _table(value: object, where: str, known: Iterable[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidValue(f"{where} must be a table, with a line for each name")
    if not (names := [*known]):
        return value
    if len(table := {key.lower().replace("-", "_"): each for key, each in value.items()}) < len(
        value
    ):
        raise InvalidValue(f"{where} gives a name twice")
    for key in sorted(table.keys() - names):
        raise InvalidValue(f"{where}: {unknown('name', key, names)}")
    return table


def _token_prices(value: object, where: str) -> TokenPrices:
    given = _table(value, where, TokenPrices.__struct_fields__)
    if not {"prompt", "completion"} <= given.keys():
        raise InvalidValue(
            f"{where} needs both prompt and completion. A name with a dot needs quotes."
        )
    given.setdefault("cached", given["prompt"])
    return TokenPrices(**{kind: _price(each, f"{where}.{kind}") for kind, each in given.items()})


def read_prices(file: str) -> Prices:
    try:
        given = _table(read_toml(Path(file).expanduser()), file, Prices.__struct_fields__)
    except OSError as error:
        raise InvalidValue(f"cannot read {file}: {error.strerror}") from None
    if not isinstance(currency := given.pop("currency", ""), str):
        raise InvalidValue(f'{file}: currency must be text, as in "EUR"')
    if not given:
        raise InvalidValue(f"{file} has no prices")
    gpus, models = (
        _table(given.get(k, {}), f"{file}: {k}") for k in ("gpu_hour", "million_tokens")
    )
    for name in gpus:
        if name.lower().replace("-", "_") in Prices.__struct_fields__:
            raise InvalidValue(
                f"{file}: {name} is below [gpu_hour], and so names a GPU. Move it up."
            )
    return Prices(
        currency.strip(),
        tuple(
            (name.strip(), _price(each, f"{file}: gpu_hour.{name}")) for name, each in gpus.items()
        ),
        _price(given.get("cpu_worker_hour", 0), f"{file}: cpu_worker_hour"),
        _price(given.get("kwh", 0), f"{file}: kwh"),
        tuple(
            (name.strip(), _token_prices(each, f"{file}: million_tokens.{name}"))
            for name, each in models.items()
        ),
    )
