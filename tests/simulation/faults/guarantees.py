"""How a broken guarantee is reported."""

FAIL_CLOSED = "fail closed"
LOG_FIRST = "log first"
ONE_OUTCOME = "one outcome"
INVISIBLE = "restarts are invisible"
REASON = "every wait has a reason"
SESSIONS = "sessions outlive their GPU"
CAPACITY = "no node is leaked or started twice"
PROOF = "the log proves itself"


class Violation(AssertionError):
    pass


def require(holds, guarantee, problem, *subjects):
    """`problem` is a format, filled in only on failure."""
    if not holds:
        raise Violation(f"{guarantee}: {problem.format(*subjects)}")
