"""The coordinator's private keys for connections and for secrets: 32 bytes in hex."""

import contextlib
import os
from pathlib import Path

from moorage_protocol.errors import Error
from moorage_protocol.format.text_files import decode_text
from moorage_protocol.payloads.payload_store import write_whole

_SIZE = 32


def read_secret(path: Path, if_damaged: str = "") -> bytes:
    try:
        if len(secret := bytes.fromhex(decode_text(path.read_bytes()))) == _SIZE:
            return secret
    except OSError as error:
        raise Error(f"cannot use {path}: {error.strerror}.") from None
    except ValueError:
        pass
    raise Error(f"{path} is damaged. {if_damaged}".rstrip())


def read_or_make_secret(path: Path, if_deleted: str) -> bytes:
    try:
        if not path.exists():
            with contextlib.suppress(FileExistsError):  # The other coordinator was quicker.
                write_whole(path.resolve(), os.urandom(_SIZE).hex().encode() + b"\n", os.link)
    except OSError as error:
        raise Error(f"cannot use {path}: {error.strerror}") from None
    return read_secret(path, f"Restore it, or delete it and {if_deleted}.")
