"""Reads the JSON files of a checkpoint, which anybody may have edited."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from moorage_protocol.format.text_files import decode_text
from moorage_workers.inference.errors import Unavailable

T = TypeVar("T")


def damaged(path: Path, cause: object) -> Unavailable:
    return Unavailable(f"{path} cannot be used: {cause}. Correct it, or fetch the model again.")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise damaged(path, error.strerror) from None
    except UnicodeDecodeError:
        raise damaged(path, "it is not UTF-8 text") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return convert(path, json.loads(read_text(path)), dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None


def convert(path: Path, value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise damaged(path, error) from None
