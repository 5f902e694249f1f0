"""How a store fails."""

import sqlite3
from typing import Literal

from moorage_protocol.errors import Error

SqliteError = sqlite3.Error
SqliteUnusable = sqlite3.OperationalError
"""The disk is full, the file is locked, or a table is missing. It does not mean damage."""


class LogError(Error):
    """The log is missing, damaged, or from a newer release."""


class DamagedIndex(LogError):
    """The log itself may be sound, and the index can be made again from it."""


class BucketError(LogError):
    """The bucket does not answer, or refuses. That says nothing about what is in it."""

    def __init__(self, problem: str, may_pass: bool = True) -> None:
        super().__init__(problem)
        self.may_pass = may_pass
        """If not, a setting or a permission must change."""


class NotFetchedYet(Exception):
    """The coordinator does not wait for its bucket. It has asked, so try again in a later cycle."""


Cause = Literal[
    "unreadable",
    "edited",
    "reordered",
    "missing",
    "cut",
    "rule",
    "decision",
    "payload",
    "index",
    "checkpoint",
    "other_log",
    "rewritten",
    "key",
    "unsigned",
    "tree",
    "gone",
]


class Damage(LogError):
    def __init__(self, seq: int, problem: str, cause: Cause = "edited") -> None:
        super().__init__(f"at event {seq}: {problem}")
        self.seq = seq
        self.problem = problem
        self.cause = cause


class MissingSegment(Damage):
    """A file of sealed history is not there, or cannot be read. The rest may be sound."""

    def __init__(self, seq: int, problem: str) -> None:
        super().__init__(seq, problem, "missing")

    def __str__(self) -> str:
        return self.problem
