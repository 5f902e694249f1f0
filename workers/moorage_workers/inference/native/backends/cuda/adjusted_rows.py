"""Lays out what `sample_adjusted` of choices.cu reads, so that one copy brings it there."""

import struct

import numpy as np

from moorage_workers.inference.native.backends.interface import Adjusted, Host

_HEADER = struct.Struct("<4i5f4i")
"""`Adjusted` of choices.cu."""


def _changes(amounts: dict[int, float]) -> bytes:
    """The tokens, and then their amounts."""
    if not amounts:
        return b""
    tokens, values = np.fromiter(amounts, np.int32), np.fromiter(amounts.values(), np.float32)
    return tokens.tobytes() + values.tobytes()


def pack(rows: list[Adjusted]) -> Host:
    headers, parts, end = [], [], len(rows) * _HEADER.size
    for how in rows:
        offsets = []
        for part in _changes(how.biases), how.seen, _changes(how.penalties), how.allowed:
            offsets.append(end // 4 if part else 0)
            parts.append(part)
            end += len(part)
        counts = how.row, min(how.top_k, 2**31 - 1), len(how.biases), len(how.penalties)
        settings = how.temperature, how.top_p, how.uniform, how.min_p, how.repetition_penalty
        headers.append(_HEADER.pack(*counts, *settings, *offsets))
    return np.frombuffer(b"".join((*headers, *parts)), np.uint8)
