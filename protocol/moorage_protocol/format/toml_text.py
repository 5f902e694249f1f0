"""TOML that a person wrote."""

import tomllib
from pathlib import Path
from typing import Any

from moorage_protocol.errors import InvalidValue


def parse_toml(text: str, name: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Text that is copied from a web page has them, and they look like any other space.
        hint = ". It has no-break spaces: type them again as plain ones." if "\xa0" in text else ""
        raise InvalidValue(f"{name} is not valid TOML: {error}{hint}") from None
