"""A part of a GPU, as Ray's users ask for one. Shares are reserved in bytes."""

from collections.abc import Iterable

from moorage_protocol.capabilities.matching import match
from moorage_protocol.capabilities.needs import Needs
from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.units import show_bytes
from moorage_protocol.limits import MIB

_USABLE = 0.95
"""The driver takes some of a card, and parts that add up to 1 must still fit."""
_SAME_SIZE = 1.1
"""Cards that are sold with one size report somewhat different ones."""


def on_card(needs: Needs, card_memory: int) -> Needs:
    """With `memory` in the place of `gpu_share`."""
    memory = int(needs.gpu_share * _USABLE * card_memory) // MIB * MIB
    return needs.replace(gpu_share=None, memory=max(memory, MIB))


def on_fleet(needs: Needs, reports: Iterable[Report]) -> Needs:
    """The same, if all the cards that could run the job have one size."""
    others = needs.replace(gpu_share=None, gpu=True)
    cards = sorted({(r.device.memory, r.device.model) for r in reports if not match(others, r)})
    if cards and cards[-1][0] <= cards[0][0] * _SAME_SIZE:
        return on_card(needs, cards[0][0])
    sizes = (f"{show_bytes(on_card(needs, size).memory)} of {model}" for size, model in cards)
    why = f"may be {' or '.join(sizes)}. Name the card, or give" if cards else _NO_CARD
    raise InvalidValue(f"gpu={needs.gpu_share:g} {why} the size, as in memory=20GiB.")


_NO_CARD = "has no size, since the cluster knows no GPU that meets the other needs. Give"
