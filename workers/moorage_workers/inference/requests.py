"""What goes into an engine, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Adjustments:
    """What changes the logits before a token is chosen. The defaults change nothing."""

    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    biases: tuple[tuple[tuple[int, ...], float], ...] = ()
    """Each is added to the logit of its phrase's last token, where the others came just before."""
    no_repeat: int = 0
    """No run of so many tokens occurs twice."""
    never_first: tuple[int, ...] = ()
    min_tokens: int = 0
    """So many come before any end token."""
    allowed: Callable[[Sequence[int]], bytes] | None = None
    """Given the reply so far, a bit for each token that may follow, or nothing. It overrules."""


UNADJUSTED = Adjustments()


@dataclass(frozen=True)
class Request:
    id: int
    tokens: tuple[int, ...]
    max_tokens: int
    end_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    logprobs: int | None = None
    activations: tuple[str, ...] = ()
    prompt_cache: bool = True
    """Without it, the request neither reuses blocks nor leaves any behind."""
    forced: tuple[int, ...] = ()
    """The reply's first tokens, which an earlier attempt has streamed already."""
    adjustments: Adjustments = UNADJUSTED


@dataclass(slots=True)
class Token:
    request: int
    token: int
    cached: int
    """How many of the prompt's tokens were found in the cache."""
    last: bool = False
    """It is an end token, or there is no room for another. The engine has let the request go."""
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    activations: dict[str, Any] = field(default_factory=dict)
    """Float32 vectors on the host, from the position that predicted this token."""
