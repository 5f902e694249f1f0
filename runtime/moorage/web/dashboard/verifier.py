"""Runs `moorage audit verify` in a child process, and keeps what it found."""

import atexit
import contextlib
import os
import secrets
import signal
import subprocess
import sys
import threading
from typing import NamedTuple

import msgspec

from moorage.audit import Verification
from moorage.audit.time_ranges import now
from moorage.web.cluster_source import ClusterSource, Remote


class VerifierResult(NamedTuple):
    began: int
    ended: int
    found: Verification | None
    trouble: str = ""
    """Why there is no verdict. That says nothing about the log."""


def _end(group: int) -> None:
    """The check of a long log has a child of its own, which would run on without it."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGTERM)


class Verifier:
    def __init__(self, cluster: ClusterSource) -> None:
        self._path = cluster.path
        self._variables = cluster.variables if isinstance(cluster, Remote) else {}
        self._may_read = not (isinstance(cluster, Remote) and cluster.scope)
        self.form_token = secrets.token_urlsafe(16)
        """A page on another port of this host gets the cookie sent, but cannot know this."""
        self.running_since = 0
        self.last: VerifierResult | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.last and self.last.found and not self.last.found.ok)

    def start(self) -> None:
        """Does nothing while one runs, or with a key that may not read the log."""
        if self._may_read and not self.running_since:
            self.running_since = now()
            threading.Thread(target=self._run, name="moorage-verify", daemon=True).start()

    def _run(self) -> None:
        try:
            found, trouble = self._verify()
        except OSError as error:
            found, trouble = None, str(error)
        self.last = VerifierResult(self.running_since, now(), found, trouble)
        self.running_since = 0

    def _verify(self) -> tuple[Verification | None, str]:
        with contextlib.suppress(OSError):
            os.nice(10)  # On Linux this is the thread's own, and the child inherits it.
        where = "--dir" if os.path.isdir(self._path) else "--log"
        where, env = "--connect" if self._variables else where, os.environ | self._variables
        # With -P, no file in the working directory can stand in for a module of the check.
        python = [sys.executable, "-P", "-m", "moorage"]
        argv = [*python, "audit", "verify", "--json", where, str(self._path)]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env, process_group=0
        ) as child:
            atexit.register(_end, child.pid)
            output, errors = child.communicate()
            atexit.unregister(_end)
        with contextlib.suppress(msgspec.MsgspecError):
            found = msgspec.json.decode(output, type=Verification)
            if child.returncode == (0 if found.ok else 1):
                return found, ""
        said = errors.decode(errors="replace").strip()[-1000:]
        return None, said or f"it ended with the status {child.returncode}"
