"""The periods that reports cover. Times are milliseconds since 1970."""

import time
from typing import NamedTuple, Self

from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.dates import utc
from moorage_protocol.format.times import parse_time

FOREVER = 1 << 62
DAY = 86_400_000


def now() -> int:
    return time.time_ns() // 1_000_000


class Period(NamedTuple):
    """It includes its start and not its end, so periods that adjoin count nothing twice."""

    since: int = 0
    until: int = FOREVER

    @classmethod
    def parse(
        cls,
        since: str | None,
        until: str | None,
        present: int = 0,
        names: tuple[str, str] = ("--since", "--until"),
    ) -> Self:
        """Ages count back from `present`, or from now. A refusal calls the two by `names`."""
        present = present or now()
        start = 0 if since is None else parse_time(since, names[0], present)
        end = FOREVER if until is None else parse_time(until, names[1], present)
        if end <= start:
            raise InvalidValue(
                f"{names[1]} ({utc(end)}) must be later than {names[0]} ({utc(start)}). "
                "A date means the start of that day, and an age counts back from now."
            )
        return cls(start, end)

    def clip(self, start: int, end: int) -> int:
        """How much of that stretch lies within it."""
        return max(min(end, self.until) - max(start, self.since), 0)
