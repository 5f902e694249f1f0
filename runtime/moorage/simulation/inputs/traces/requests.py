"""Traces of text generation: Mooncake's JSON and Azure's CSV."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

from moorage.simulation.inputs.tables import Sheet, column, require, whole_number
from moorage.simulation.workload import ChatRequest
from moorage_protocol.errors import InvalidValue
from moorage_protocol.format.text_files import at_line

MOONCAKE = ("timestamp", "input_length", "output_length", "hash_ids")
AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_BETWEEN = re.compile(r"(?:[\s,]+|(?:#|//).*)*+")


def _json_number(text: str) -> float:
    """Data frames write 7 as 7.0."""
    return int(text[:-2]) if text.endswith(".0") else float(text)


class _JsonValues:
    """One after another, or in an array, however they are spread over lines."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    @property
    def line(self) -> int:
        """Where the latest one starts."""
        return self._text.count("\n", 0, self._at) + 1

    def __iter__(self) -> Iterator[object]:
        decoder, end, closer = json.JSONDecoder(parse_float=_json_number), 0, ""
        while (gap := _BETWEEN.match(self._text, end)) and gap.end() < len(self._text):
            self._at = gap.end()
            if self._text[self._at] == (closer or "["):
                end, closer = self._at + 1, "" if closer else "]"
                continue
            try:
                value, end = decoder.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is too large or too deep")
                raise InvalidValue(f"this is not one JSON object: {cause}") from None
            yield value
        if closer:
            raise InvalidValue("the file ends after this, but its array is not closed")


def _request(record: object, block_tokens: int) -> ChatRequest:
    if not isinstance(record, dict):
        raise InvalidValue(f"expected an object with {', '.join(MOONCAKE)}")
    values = {column(key): value for key, value in record.items()}
    require(values, MOONCAKE, "this request")
    time, prompt, reply, blocks = (values[column(name)] for name in MOONCAKE)
    if type(time) not in (int, float) or not 0 <= time < 1e14:
        raise InvalidValue(f"timestamp: {time!r} is not a number of milliseconds")
    if not isinstance(blocks, list) or any(type(block) is not int for block in blocks):
        raise InvalidValue("hash_ids must be a list of whole numbers")
    prompt, reply = whole_number(prompt, "input_length"), whole_number(reply, "output_length")
    if len(blocks) > math.ceil(prompt / block_tokens) + 1:
        raise InvalidValue(
            f"{len(blocks)} hash_ids are too many for {prompt} tokens in blocks of "
            f"{block_tokens}. Give their size with --block-tokens."
        )
    return ChatRequest(round(time * 1000), tuple(blocks), prompt, reply)


def read_mooncake(path: Path, text: str, block_tokens: int) -> list[ChatRequest]:
    records = _JsonValues(text)
    try:
        requests = sorted(_request(record, block_tokens) for record in records)
    except InvalidValue as error:
        raise at_line(path, records.line, error) from None
    # Real hashes are too wide for the log's names of blocks.
    names: dict[int, int] = {}
    return [
        request._replace(
            arrival=request.arrival - requests[0].arrival,
            blocks=tuple(names.setdefault(block, len(names)) for block in request.blocks),
        )
        for request in requests
    ]


def _token_counts(cells: dict[str, str]) -> list[int]:
    return [whole_number(cells[column(name)], name) for name in AZURE[1:]]


def read_azure(sheet: Sheet) -> list[ChatRequest]:
    rows = sheet.timed(AZURE, _token_counts)
    return sorted(ChatRequest(time, (), *counts) for time, counts in rows)
