"""Signs where the log ends: at the start, now and then while it grows, and at shutdown."""

import contextlib
import logging
from pathlib import Path

from moorage.store.errors import LogError
from moorage.store.event_log import Head
from moorage.store.signing import signed_heads
from moorage.store.signing.signed_heads import TreeHead
from moorage.store.signing.signing_key import SigningKey
from moorage_protocol.host.daemon_config import CoordinatorConfig
from moorage_protocol.host.state_dir import Home

log = logging.getLogger("moorage")


def key_path(home: Home, config: CoordinatorConfig) -> Path:
    return Path(config.signing_key) if config.signing_key else home.signing_key


class HeadSigner:
    def __init__(self, home: Home, config: CoordinatorConfig) -> None:
        self.key = SigningKey(path := key_path(home, config))
        self._folder = home.checkpoints
        self._every = config.sign_every
        self._due = 0.0
        self.signed = Head()
        if path.stat().st_mode & 0o077:
            log.warning("other users may read the signing key. Run: chmod 600 %s", path)
        for latest in signed_heads.paths_in(self._folder)[-1:]:
            with contextlib.suppress(LogError):
                if self.key.public not in signed_heads.read_text(latest):
                    log.warning("the signing key has changed: give auditors %s", self.key.public)

    def is_due(self, head: Head, now: float) -> bool:
        return now >= self._due and head != self.signed

    def sign(self, head: Head, tree: TreeHead, now: float) -> None:
        """`head` must be on disk. A checkpoint that cannot be written stops no work."""
        if head == self.signed:
            return
        self._due = now + self._every
        try:
            signed_heads.save(self._folder, signed_heads.sign(head, tree, self.key))
            self.signed = head
        except OSError as error:
            log.error("cannot write a checkpoint to %s: %s", self._folder, error)
