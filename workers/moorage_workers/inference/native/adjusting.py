"""What a request's adjustments come to for each token of its reply."""

import math

import numpy as np

from moorage_workers.inference.native.backends.interface import Adjusted
from moorage_workers.inference.requests import Request


def _repeats(given: list[int], size: int) -> list[int]:
    """The tokens that would complete a run of `size` for the second time."""
    tokens = np.array(given)
    starts = np.arange(max(len(tokens) - size + 1, 0))
    for offset in range(size - 1):
        if not len(starts):
            break
        starts = starts[tokens[starts + offset] == tokens[offset + 1 - size]]
    return list(tokens[starts + size - 1].tolist())


class Adjuster:
    """Follows one reply, as transformers would. Tokens that the model lacks are left out."""

    def __init__(self, request: Request, vocabulary: int) -> None:
        self._request, self._vocabulary, how = request, vocabulary, request.adjustments
        self._followed = 0
        self._repetition = min(max(how.repetition_penalty, 1e-30), 1e30)  # It fits a float32.
        self._seen = bytearray(-(-vocabulary // 32) * 4 if how.repetition_penalty != 1 else 0)
        self._penalties: dict[int, float] = {}
        self._biases: dict[int, float] = {}
        self._phrases = [(p, bias) for p, bias in how.biases if len(p) > 1 and p[-1] < vocabulary]
        for (token, *rest), bias in how.biases:
            if not rest and token < vocabulary:
                self._biases[token] = self._biases.get(token, 0) + bias

    def _follow(self, tokens: list[int]) -> None:
        how, penalties = self._request.adjustments, self._penalties
        for token in tokens[self._followed :] if self._seen else ():
            self._seen[token >> 3] |= 1 << (token & 7)
        if how.presence_penalty or how.frequency_penalty:
            for token in tokens[max(self._followed, len(self._request.tokens)) :]:
                earlier = penalties.get(token, -how.presence_penalty)
                penalties[token] = earlier - how.frequency_penalty
        self._followed = len(tokens)

    def next(self, row: int, tokens: list[int], uniform: float) -> Adjusted:
        """`tokens` are the prompt and the reply so far."""
        request, how = self._request, self._request.adjustments
        self._follow(tokens)
        biases, replied = dict(self._biases), len(tokens) - len(request.tokens)
        for phrase, bias in self._phrases:
            if tuple(tokens[1 - len(phrase) :]) == phrase[:-1]:
                biases[phrase[-1]] = biases.get(phrase[-1], 0) + bias
        banned = _repeats(tokens, how.no_repeat) if how.no_repeat else []
        banned += () if replied else how.never_first
        banned += request.end_tokens if replied < how.min_tokens else ()
        never = {token: -math.inf for token in banned if 0 <= token < self._vocabulary}
        return Adjusted(
            *(row, request.temperature, request.top_p, uniform, how.top_k, how.min_p),
            *(biases, self._repetition, bytes(self._seen), self._penalties | never),
            how.allowed(tokens[len(request.tokens) :]) if how.allowed else b"",
        )
