"""Keeps a reply's tool calls well formed, and reads them."""

import json
import secrets
from collections.abc import Sequence

from moorage_protocol.chats import Sampling, ToolCall
from moorage_workers.inference.models.schema_trial import OPTIONS
from moorage_workers.inference.models.schemas import Schemas
from moorage_workers.inference.models.tokenizer import Tokenizer
from moorage_workers.inference.models.tool_prompt import (
    AFTER_ARGUMENTS,
    BEFORE_ARGUMENTS,
    BEFORE_NAME,
    CLOSE,
    OPEN,
)

_OPEN = OPEN.encode()


def _json(schema: str, **keywords: str) -> str:
    return f"%json {json.dumps({**json.loads(schema), **keywords, 'x-guidance': OPTIONS})}"


def _grammar(sampling: Sampling, schemas: Schemas, after_opening: bool) -> str:
    opening, closing = schemas.literal(OPEN), schemas.literal(CLOSE)
    calls = [
        f"{json.dumps(BEFORE_NAME + tool.name + BEFORE_ARGUMENTS)} "
        + _json(tool.parameters, type="object")
        for tool in sampling.callable_tools
    ]
    start = "calls" if after_opening else f"{opening} calls"
    if sampling.schema and sampling.tool_choice == "auto":
        start += f" | {_json(sampling.schema)}"
    many = sampling.parallel_tool_calls and sampling.tool_choice in ("auto", "required")
    more = f' ("\\n" {opening} call)*' if many else ""
    return (
        f"start: {start}\ncalls: call{more}\n"
        f"call: ({' | '.join(calls)}) {json.dumps(AFTER_ARGUMENTS)} {closing}\n"
    )


class ToolMatcher:
    """Follows one reply. Where the model may also just talk, it is free until it opens a call."""

    def __init__(self, sampling: Sampling, schemas: Schemas, tokenizer: Tokenizer) -> None:
        self._schemas, self._tokenizer = schemas, tokenizer
        self.may_talk = sampling.tool_choice == "auto" and not sampling.schema
        self._matcher = schemas.of_grammar(_grammar(sampling, schemas, self.may_talk))
        self._tail, self._seen = b"", 0
        self._opened_at = 0
        """How many tokens came up to the first call's opening, and with it."""
        self._early = b""
        """What the last of those had of the call itself."""

    def _follow(self, reply: Sequence[int]) -> None:
        while self._seen < len(reply) and not self._opened_at:
            self._tail += self._tokenizer.token_bytes(reply[self._seen])
            self._seen += 1
            before, opening, rest = self._tail.partition(_OPEN)
            if opening and (self.may_talk or not before):
                self._opened_at = self._seen
                self._early = rest if BEFORE_NAME.encode().startswith(rest) else b""
            elif self.may_talk:
                self._tail = self._tail[-len(_OPEN) :]
            else:  # A string in a JSON reply may spell an opening.
                self._tail = self._tail[: len(_OPEN)]

    def allowed(self, reply: Sequence[int]) -> bytes:
        if not self.may_talk:
            return self._matcher.allowed(reply)
        self._follow(reply)
        if not self._opened_at:
            return b""
        early = self._schemas.tokens_of(self._early)
        return self._matcher.allowed([*early, *reply[self._opened_at :]])

    def check(self) -> None:
        self._matcher.check()

    def has_opened(self, reply: Sequence[int]) -> bool:
        """Whether these tokens, the first of the reply, have begun a call."""
        self._follow(reply)
        return 0 < self._opened_at <= len(reply)

    def calls(self, reply: Sequence[int]) -> tuple[ToolCall, ...]:
        """Those that are whole."""
        if not self.has_opened(reply):
            return ()
        raw = b"".join(map(self._tokenizer.token_bytes, reply[self._opened_at :]))
        text, calls, at = (self._early + raw).decode(errors="replace"), [], 0
        while (name_end := text.find(BEFORE_ARGUMENTS, at)) >= 0:
            name, start = text[at:name_end].rpartition('"')[2], name_end + len(BEFORE_ARGUMENTS)
            try:
                _, at = json.JSONDecoder(parse_int=str, strict=False).raw_decode(text, start)
            except (ValueError, RecursionError):
                break
            calls.append(ToolCall(f"call_{secrets.token_hex(12)}", name, text[start:at]))
        return tuple(calls)
