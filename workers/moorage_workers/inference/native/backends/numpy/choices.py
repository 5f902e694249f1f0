"""Choosing a token from a row of logits."""

import numpy as np

from moorage_workers.inference.native.backends.interface import Adjusted, Host


def draw(logits: Host, temperature: float, top_p: float, uniform: float, min_p: float = 0) -> int:
    weights = np.exp((logits - logits.max()).astype(np.float64) / temperature)
    if top_p < 1:
        total = weights.sum()
        # Those under this floor weigh less, all together, than what top-p leaves out.
        falling = -np.sort(-weights[weights >= (1 - top_p) * total / len(weights) / 2])
        enough = min(falling.cumsum().searchsorted(top_p * total), len(falling) - 1)
        weights[weights < falling[enough]] = 0
    if min_p:
        weights[weights < min_p] = 0
    running = weights.cumsum()
    return int(running.searchsorted(uniform * running[-1], "right"))


def _members(bits: bytes, width: int) -> Host:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=width, bitorder="little").view(bool)


def choose(logits: Host, how: Adjusted) -> int:
    row = logits.copy()
    row[[*how.biases]] += np.array([*how.biases.values()], np.float32)
    if how.seen:
        seen, penalty = np.flatnonzero(_members(how.seen, len(row))), how.repetition_penalty
        row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
    row[[*how.penalties]] += np.array([*how.penalties.values()], np.float32)
    if how.allowed:
        mask = _members(how.allowed, len(row))
        if (row := np.where(mask, row, -np.inf)).max() == -np.inf:
            row = np.where(mask, logits, -np.inf)
    if not how.temperature or not np.isfinite(row.max()):
        return int(row.argmax())
    if not 0 < how.top_k < len(row):
        return draw(row, how.temperature, how.top_p, how.uniform, how.min_p)
    kept = np.flatnonzero(row >= np.partition(row, -how.top_k)[-how.top_k])
    return int(kept[draw(row[kept], how.temperature, how.top_p, how.uniform, how.min_p)])
