"""What the coordinator asks of a provider. These calls block, and run on threads."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Protocol

from moorage_protocol.errors import Error

VARIABLE = "MOORAGE_NODE"
_OWN = re.compile("MOORAGE_|PG")
"""The coordinator's settings and its database's password are none of a node's business."""


class Provider(Protocol):
    def start(self, node: str) -> None:
        """Once for each id at most. Its workers must find that in `VARIABLE`."""

    def stop(self, node: str) -> None:
        """Also for a node that never started, or that has ended."""

    def nodes(self) -> Mapping[str, bool] | None:
        """This log's nodes that it has, and whether each may still run. None if it cannot tell."""


def own_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OWN.match(name)}


def call(
    argv: Sequence[str], folder: str, env: Mapping[str, str], seconds: float = 120, input: str = ""
) -> str:
    """What the program prints. Raises `Error`.

    It prints into files, since a process that it leaves running would keep a pipe open.
    """
    name = os.path.basename(argv[0])
    with (
        tempfile.TemporaryFile("a+", errors="replace") as out,
        tempfile.TemporaryFile("a+", errors="replace") as errors,
    ):
        try:
            status = subprocess.run(
                argv,
                cwd=folder,
                env=env,
                input=input.encode(),
                stdout=out,
                stderr=errors,
                timeout=seconds,
                start_new_session=True,
            ).returncode
        except subprocess.TimeoutExpired:
            raise Error(f"{name} did not end in {seconds:g} s") from None
        except OSError as error:
            raise Error(f"cannot run {name}: {error.strerror}") from None
        (printed := errors if status else out).seek(0)
        if status:
            said = " ".join(printed.read().split())[-300:]
            raise Error(f"{name} exited with status {status}{said and f': {said}'}")
        return printed.read()
