"""Pools: where further workers come from. A *node* is one allocation, with its workers."""

import re
from typing import Literal

from moorage_protocol.capabilities.worker_report import Report
from moorage_protocol.record import Count, Name, Record

LABEL = "pool"
"""Each of a pool's workers has this label, with the pool's name."""
NodePhase = Literal["starting", "ready", "draining", "released"]


class Pool(Record, frozen=True):
    """All that decisions depend on. How its provider is called stays out of the log."""

    name: Name
    provider: Name
    offers: Report
    """As declared, of each worker. Amounts and features that are zero are not known."""
    workers: Count
    """On each node."""
    least: Count
    most: Count
    """This and the last count nodes."""
    price: float
    """Of a node for an hour."""
    wait_ms: Count
    idle_ms: Count
    start_ms: Count


def node_id(pool: str, time: int, seq: int) -> str:
    """With the time, a log that was restored from a backup repeats no id."""
    return f"{pool}-{time // 1000:x}-{seq}"


def is_node_id(text: str) -> bool:
    """A worker may say anything, and ids become arguments of programs."""
    return bool(re.fullmatch(r"[a-z][a-z0-9-]*-[0-9a-f]{1,16}-[0-9]{1,18}", text))


def pool_of(node: str) -> str:
    return node.rsplit("-", 2)[0]


def ordered_at(node: str) -> int:
    """The number of the event."""
    return int(node.rpartition("-")[2])
