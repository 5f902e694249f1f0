"""Plays seeds, and says what happened in them."""

import contextlib
import itertools
import logging
import os
import tempfile
import traceback
from collections import Counter
from typing import NamedTuple
from unittest import mock

from moorage.core.state import definitions, parameters
from moorage.store import snapshots
from moorage_protocol import limits
from tests.simulation.faults.guarantees import Violation
from tests.simulation.faults.pools import PoolWorld
from tests.simulation.faults.world import World

_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None

_LOW_LIMITS = [
    (limits, "DECISIONS", 3),
    (limits, "INPUT_PAGE", 400),
    (parameters.CURRENT, "most_buckets", 1),
    (definitions, "_SPARE", 0),
    (snapshots, "_JOBS", 3),
    (snapshots, "PART", 1000),
]
"""With these, the few jobs of an odd seed take the paths that a million would."""


class Played(NamedTuple):
    seed: int
    head: str
    """The hash of the log's last batch, which covers every byte of the log."""
    tally: Counter
    failure: str | None


def play(seed, dir=None, trace=None, store=None):
    """The log is kept if `dir` is given. That of an odd seed replays only under its limits."""
    with contextlib.ExitStack() as stack:
        dir = dir or stack.enter_context(tempfile.TemporaryDirectory("", "faults-", _MEMORY))
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        for module, name, value in _LOW_LIMITS if seed % 2 else ():
            stack.enter_context(mock.patch.object(module, name, value))
        make = PoolWorld if seed % 10 == 7 else World
        world, failure = make(dir, seed, trace=trace, store=store), None
        stack.callback(world.close)
        try:
            world.play()
        except Exception as error:
            problem = error if isinstance(error, Violation) else traceback.format_exc()
            failure = (
                f"seed {seed} fails at {world.clock.now} ms: {problem}\n"
                f"Reproduce it with: make test-faults SEED={seed}"
            )
        return Played(seed, world.oracle.head.hash, world.tally, failure)


def summary(tally):
    lines = []
    for group, rows in itertools.groupby(sorted(tally.items()), key=lambda row: row[0][0]):
        lines += [group, *(f"{count:12,}  {name}" for (_, name), count in rows)]
    return "\n".join(lines)
