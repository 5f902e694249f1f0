"""A request: whether a model can serve it, and its state while the engine has it."""

import hashlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from moorage_protocol.model.inference import BLOCK
from moorage_workers.inference.errors import Invalid, TooLong
from moorage_workers.inference.models.layout import Architecture
from moorage_workers.inference.native.adjusting import Adjuster
from moorage_workers.inference.native.backends.interface import ALTERNATIVES, Host
from moorage_workers.inference.native.kv_cache.block_hash import keys_of
from moorage_workers.inference.native.kv_cache.disk_cache import BlockStore
from moorage_workers.inference.native.kv_cache.tiers import Block
from moorage_workers.inference.requests import Request

_ACTIVATION = re.compile(r"embedding|norm|logits|layers\.(0|[1-9][0-9]{0,8})(\.attention|\.mlp)?")


def check_activations(architecture: Architecture, names: Iterable[str]) -> None:
    for name in names:
        match = _ACTIVATION.fullmatch(name)
        if not match or int(match[1] or 0) >= architecture.layers:
            raise Invalid(
                f"the model has no activation {name!r}. Use embedding, layers.N, "
                "layers.N.attention, layers.N.mlp, norm or logits, with N from 0 to "
                f"{architecture.layers - 1}."
            )


def check(request: Request, a: Architecture, room: int, paged: bool) -> None:
    """`room` is how many tokens the state's budgets hold."""
    count = len(request.tokens)
    if not count:
        raise Invalid("the prompt is empty. Give it at least one token.")
    if count >= a.context:
        raise TooLong(
            f"the prompt has {count:,} tokens, which leaves no room for a reply in the model's "
            f"context of {a.context:,}. Shorten it."
        )
    if count > room:
        larger = "state_host_budget or state_disk_budget" if paged else 'or use state="paged"'
        raise TooLong(
            f"the prompt has {count:,} tokens, but the budget for state holds {room:,}. "
            f"Raise state_budget, {larger}."
        )
    tokens = (*request.tokens, *request.forced)
    limits = (
        ("a token id", min(tokens), 0, a.vocabulary - 1),
        ("a token id", max(tokens), 0, a.vocabulary - 1),
        ("max_tokens", request.max_tokens, 1, math.inf),
        ("temperature", request.temperature, 0, 1e30),
        ("top_p", request.top_p, 0, 1),
        ("logprobs", request.logprobs or 0, 0, ALTERNATIVES),
    )
    for name, value, least, most in limits:
        if not least <= value <= most:
            allowed = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
            raise Invalid(f"{name} is {value}. Use a value {allowed}.")
    check_activations(a, request.activations)


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]
    keys: list[bytes]
    """The engine's root, then the keys of the blocks that were whole when one was last missing."""
    blocks: list[Block] = field(default_factory=list)
    computed: int = 0
    """How many tokens have their state in `blocks`."""
    reached: int = 0
    """The most that had, before a preemption."""
    cached: int = 0
    store: BlockStore | None = None
    adjuster: Adjuster | None = None
    table: Host | None = None
    """The blocks' slots, until a block is added or replaced, or the pool's `moves` change."""
    moves: int = 0
    spilled: list[int] = field(default_factory=list)
    """Which of the table's entries are -1."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def replied(self) -> int:
        return len(self.tokens) - len(self.request.tokens)

    @property
    def tail(self) -> Block | None:
        return self.blocks[-1] if self.blocks else None

    @property
    def reusable(self) -> int:
        """How many blocks may come from the cache. The last token is computed for its logits."""
        return (len(self.tokens) - 1) // BLOCK if self.request.prompt_cache else 0

    def key(self, index: int) -> bytes:
        if index + 1 >= len(self.keys):
            self.keys += keys_of(self.keys[-1], self.tokens[(len(self.keys) - 1) * BLOCK :])
        return self.keys[index + 1]

    def append(self, block: Block) -> None:
        self.blocks.append(block)
        self.table = None

    def uniform(self) -> float:
        """The next token's draw, which depends on nothing but the seed and its index."""
        digest = hashlib.sha256(f"{self.request.seed}:{self.replied}".encode()).digest()
        return int.from_bytes(digest[:3]) / (1 << 24)
