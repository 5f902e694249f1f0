"""Signed statements of where a log ended, as text that survives mail, and the folder of them.

One is a C2SP checkpoint of the tree of finished jobs, with the log's own head in further lines.
Those of release 0.2 have no tree, and a layout of their own.
"""

import contextlib
import hashlib
import os
import re
from base64 import b64decode, b64encode
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from moorage.store.errors import LogError
from moorage.store.event_log import Head
from moorage.store.signing.signing_key import SigningKey, is_signed
from moorage_protocol.format.text_files import decode_text
from moorage_protocol.payloads.payload_store import write_whole
from moorage_protocol.record import Record

KEPT = 256
SUFFIX = ".checkpoint"
_LONGEST = 16 << 20
_START = re.compile(r"(?=mooragecheckpoint\d+log:|moorage/[\w-]{1,64}/jobs\d[^=]{43,62}=events)")
_FIELDS = re.compile(
    r"moorage/([\w-]{1,64})/jobs(0|[1-9][0-9]{0,17})([A-Za-z0-9+/]{43}=)events([0-9]{1,18})"
    r"head([0-9a-f]{64})time([0-9TZ:.-]{24})key([0-9a-f]{64}).*?moorage/\1/jobs([A-Za-z0-9+/]{91}=)"
)
_WITHOUT_TREE = re.compile(
    r"mooragecheckpoint1log:([\w-]{1,64}?)events:([0-9]{1,18})head:([0-9a-f]{64})"
    r"time:([0-9TZ:.-]{24})key:([0-9a-f]{64})signature:([0-9a-f]{128})"
)
_ED25519 = b"\1"


class TreeHead(NamedTuple):
    size: int
    root: bytes


class Checkpoint(Record, frozen=True):
    log: str
    events: int
    head: str
    time: str
    """Of the last event, in UTC."""
    key: str
    signature: str = ""
    jobs: int | None = None
    root: bytes = b""

    @property
    def tree(self) -> TreeHead | None:
        return None if self.jobs is None else TreeHead(self.jobs, self.root)

    @property
    def origin(self) -> str:
        return f"moorage/{self.log}/jobs"

    @property
    def file_name(self) -> str:
        return f"{re.sub('[-:.]', '', self.time)}-{self.events:012}-{self.log}{SUFFIX}"

    def _key_id(self) -> bytes:
        named = f"{self.origin}\n".encode() + _ED25519 + bytes.fromhex(self.key)
        return hashlib.sha256(named).digest()[:4]

    def note_key(self) -> str:
        """Its key, as tools for signed notes take it."""
        key = b64encode(_ED25519 + bytes.fromhex(self.key)).decode()
        return f"{self.origin}+{self._key_id().hex()}+{key}"

    def statement(self) -> str:
        """What is signed."""
        if self.jobs is None:
            start, colon = f"moorage checkpoint 1\nlog: {self.log}\n", ":"
        else:
            start, colon = f"{self.origin}\n{self.jobs}\n{b64encode(self.root).decode()}\n", ""
        names = "events", "head", "time", "key"
        return start + "".join(f"{name}{colon} {getattr(self, name)}\n" for name in names)

    def text(self) -> str:
        if self.jobs is None:
            return f"{self.statement()}signature:\n{self.signature[:64]}\n{self.signature[64:]}\n"
        signature = b64encode(self._key_id() + bytes.fromhex(self.signature)).decode()
        return f"{self.statement()}\n\N{EM DASH} {self.origin} {signature}\n"

    def is_genuine(self) -> bool:
        """Whether the key that it names has signed it."""
        return is_signed(self.statement().encode(), self.signature, self.key)


def sign(head: Head, tree: TreeHead, key: SigningKey) -> Checkpoint:
    seconds, ms = divmod(head.time, 1000)
    time = f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{ms:03}Z"
    unsigned = Checkpoint(head.log, head.seq, head.hash, time, key.public, "", *tree)
    return replace(unsigned, signature=key.sign(unsigned.statement().encode()))


def _read_one(dense: str, name: str) -> Checkpoint:
    if found := _FIELDS.match(dense):
        log, jobs, root, events, head, time, key, signed = found.groups()
        signature, tree = b64decode(signed)[4:].hex(), (int(jobs), b64decode(root))
        return Checkpoint(log, int(events), head, time, key, signature, *tree)
    if found := _WITHOUT_TREE.match(dense):
        return Checkpoint(found[1], int(found[2]), found[3], found[4], found[5], found[6])
    if (version := re.match(r"mooragecheckpoint(\d+)", dense)) and version[1] != "1":
        raise LogError(f"{name} is a checkpoint of version {version[1]}. Upgrade Moorage.")
    raise LogError(
        f"{name} is not a whole checkpoint: that starts with a line such as 'moorage/ID/jobs', and "
        "ends with a line that has its signature. Copy it again, as plain text."
    )


def parse(text: str, name: str) -> list[Checkpoint]:
    """All that are in `text`. Spacing, line breaks, quoting and words around them do not count."""
    with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
        text = msgspec.json.decode(text, type=Checkpoint).text()
    texts = _START.split(re.sub(r'[\s>",]+', "", text))[1:]
    return [_read_one(each, name) for each in texts or [""]]


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LONGEST + 1)
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > _LONGEST:
        raise LogError(f"{path} is too large to be a checkpoint or a key")
    return decode_text(data, "replace")


def latest_in(path: str) -> Checkpoint:
    """Of those in a file. Raises unless the key that it names has signed it."""
    found = max(parse(read_text(Path(path).expanduser()), path), key=lambda each: each.events)
    if not found.is_genuine():
        raise LogError(f"the checkpoint {path} does not match its signature: it was changed")
    return found


def paths_in(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(folder.glob(f"*{SUFFIX}"))


def save(folder: Path, checkpoint: Checkpoint) -> None:
    """Add one, and drop the oldest beyond `KEPT`."""
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / checkpoint.file_name
    write_whole(path, checkpoint.text().encode(), os.replace)
    for old in paths_in(folder)[:-KEPT]:
        if old != path:
            old.unlink(missing_ok=True)
