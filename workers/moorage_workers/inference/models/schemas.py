"""Which tokens keep a reply on its way to a JSON schema. llguidance works that out."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer

from moorage_protocol.chats import Tool
from moorage_workers.inference.errors import Invalid, Unsupported
from moorage_workers.inference.models.schema_trial import LIMITS, faults_of, grammar_of
from moorage_workers.inference.models.tokenizer import Tokenizer

_KEPT = 16


def _unenforceable(cause: str, option: str = "schema") -> Invalid:
    cause = cause.replace("<non-verbose/>", "").strip()[:500]
    if "coerce_one_of" in cause:  # That option of llguidance's would not keep to the schema.
        cause = "the choices of a oneOf may overlap, so it needs anyOf"
    return Invalid(f"{option}: it cannot be enforced: {cause}. Simplify it.")


def check_schema(schema: str) -> None:
    """Only a schema that has passed this is safe to make a matcher of."""
    if fault := faults_of(schema)[0]:
        raise _unenforceable(fault)


def enforceable(tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    """One that is not strict takes any object, if its own schema cannot be enforced."""
    kept = []
    for tool, fault in zip(tools, faults_of(*(tool.parameters for tool in tools)), strict=True):
        if fault and tool.strict:
            raise _unenforceable(fault, f"tools: the schema of {tool.name}, which is strict")
        kept.append(Tool(tool.name, parameters="{}" if fault else tool.parameters))
    return tuple(kept)


class SchemaMatcher:
    """Follows one reply."""

    def __init__(self, matcher: LLMatcher, ends: list[int]) -> None:
        self._matcher, self._ends = matcher, ends
        self._consumed = 0
        self.check()

    def allowed(self, reply: Sequence[int]) -> bytes:
        """A bit for each token. Once `check` would fail, only an end token is allowed."""
        matcher = self._matcher
        matcher.consume_tokens(list(reply[self._consumed :]))
        self._consumed = len(reply)
        bits = bytearray(matcher.compute_bitmask())
        may_end = matcher.is_error() or matcher.is_accepting()
        for end in self._ends:
            bits[end >> 3] = bits[end >> 3] & ~(1 << (end & 7)) | may_end << (end & 7)
        return bytes(bits)

    def check(self) -> None:
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())


class Schemas:
    """Makes the matchers of one model. The first takes about a second, to index the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._ends = sorted(end for end in tokenizer.end_tokens if 0 <= end < vocabulary)
        self._compiled, self._lock = OrderedDict[str, LLMatcher](), threading.Lock()

    def known(self, schema: str) -> SchemaMatcher | None:
        """A matcher, if that takes no compiling."""
        return self._copy(grammar_of(schema))

    def matcher(self, schema: str) -> SchemaMatcher:
        return self.of_grammar(grammar_of(schema))

    def of_grammar(self, grammar: str) -> SchemaMatcher:
        if known := self._copy(grammar):
            return known
        compiled = LLMatcher(self._indexed, grammar, log_level=0, limits=LIMITS)
        first = compiled.deep_copy()
        with self._lock:
            self._compiled[grammar] = compiled
            if len(self._compiled) > _KEPT:
                self._compiled.popitem(last=False)
        return SchemaMatcher(first, self._ends)

    def _copy(self, grammar: str) -> SchemaMatcher | None:
        with self._lock:
            if grammar not in self._compiled:
                return None
            self._compiled.move_to_end(grammar)
            return SchemaMatcher(self._compiled[grammar].deep_copy(), self._ends)

    def literal(self, text: str) -> str:
        """In a grammar, where no text matches a token that llguidance takes for special."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        is_special = len(tokens) == 1 and self._indexed.is_special_token(tokens[0])
        return f"<[{tokens[0]}]>" if is_special else json.dumps(text)

    def tokens_of(self, text: bytes) -> list[int]:
        return self._indexed.tokenize_bytes(text)

    @cached_property
    def _indexed(self) -> LLTokenizer:
        if not self._ends:
            raise Unsupported("the model has no end token, so a schema cannot end its reply")
        document, size = self._tokenizer.saved()
        try:
            return LLTokenizer(document, max(size, self._vocabulary), self._ends)
        except ValueError as error:
            raise Unsupported(f"the model's tokenizer cannot follow a schema: {error}") from None
