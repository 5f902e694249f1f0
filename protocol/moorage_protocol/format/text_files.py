"""The text of a file that a person saved, with any editor, shell or spreadsheet."""

import json
from pathlib import Path

from moorage_protocol.errors import InvalidValue


def decode_text(data: bytes, errors: str = "strict") -> str:
    """From UTF-8, UTF-16 or UTF-32, with plain newlines. Raises `UnicodeDecodeError`."""
    text = data.decode(json.detect_encoding(data), errors)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_of_file(data: bytes, name: str | Path) -> str:
    """The same, with an error that names the file and the line."""
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise at_line(name, line, "this is not UTF-8 text. Save the file as UTF-8.") from None


def read_text_file(path: Path) -> str:
    try:
        return text_of_file(path.read_bytes(), path)
    except OSError as error:
        raise InvalidValue(f"cannot read {path}: {error.strerror}") from None


def at_line(name: str | Path, line: int, problem: object) -> InvalidValue:
    return InvalidValue(f"{name}, line {line}: {problem}")
