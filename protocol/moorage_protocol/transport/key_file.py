"""The one file that a host or a person needs to reach a cluster."""

import json
import tomllib
from pathlib import Path

import msgspec

from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text_files import decode_text
from moorage_protocol.model.keys import Key, PublicKey
from moorage_protocol.transport.addresses import read_addresses

_LONGEST = 1 << 16
_HEADING = "# A key to a Moorage cluster. Keep it secret. To use it: moorage join FILE\n"


class KeyFile(Key, frozen=True, kw_only=True):
    """The role and the tenant are only a note: those in the coordinator's log count."""

    secret: PublicKey
    coordinator: PublicKey
    addresses: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<KeyFile of {self.name}>"

    def at(self, addresses: tuple[str, ...]) -> "KeyFile":
        return msgspec.structs.replace(self, addresses=addresses)

    def text(self) -> str:
        fields = msgspec.structs.asdict(self).items()
        return _HEADING + "".join(f"{name} = {json.dumps(value)}\n" for name, value in fields)


def read_key_file(path: str | Path) -> KeyFile:
    try:
        with open(path, "rb") as file:
            table = tomllib.loads(decode_text(file.read(_LONGEST)))
        if "addresses" in table:
            table["addresses"] = read_addresses(table["addresses"], "addresses")
        return msgspec.convert(table, KeyFile)
    except OSError as error:
        raise InvalidValue(f"cannot read the key file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        problem = "it is not UTF-8"
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        problem = str(error)
    raise InvalidValue(f"{path} is not a key file as `moorage keys create` writes it: {problem}")
