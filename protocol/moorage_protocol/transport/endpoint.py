"""Where a client or a worker finds its coordinator."""

import os
from dataclasses import dataclass

from moorage_protocol.host.state_dir import Home
from moorage_protocol.transport.key_file import KeyFile, read_key_file

JOB_ENDED = "the job that opened this client has ended. Call moorage.connect() in each job."


@dataclass(frozen=True)
class Endpoint:
    home: Home
    """The coordinator's state directory; or with a key, this host's own, for its caches."""
    key: KeyFile | None = None
    addresses: tuple[str, ...] = ()
    is_a_jobs: bool = False
    """The key is the credential of the job that this process belongs to."""

    @classmethod
    def of(cls, dir: str, key: str = "", addresses: tuple[str, ...] = ()) -> "Endpoint":
        """`key` is a file. Without `addresses`, those in it count."""
        file = read_key_file(key) if key else None
        return cls(Home(dir), file, addresses or (file.addresses if file else ()))

    @property
    def uses_folder(self) -> bool:
        """Whether its large payloads are the files in the coordinator's own folder."""
        return not (self.key or os.path.exists(self.home.bucket))

    def __str__(self) -> str:
        return f"at {', '.join(self.addresses)}" if self.key else f"in {self.home.path}"
