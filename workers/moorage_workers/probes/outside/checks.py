"""The questions for an engine that has loaded the probe's model, and their right answers."""

import http.client
import json
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from moorage_protocol.capabilities.engine_features import (
    BackendMechanismCapabilities,
    SessionCapabilities,
)
from moorage_protocol.capabilities.engine_offers import EMBEDDINGS, EngineOffer
from moorage_protocol.chats import Message, Prepared, Reply, Sampling, Tool, Transcript
from moorage_protocol.errors import Error
from moorage_protocol.model.inference import Pin
from moorage_workers.inference.errors import TextError, TooLong
from moorage_workers.inference.outside import replies, requests
from moorage_workers.inference.outside.schema_features import features_of_schema
from moorage_workers.inference.outside.server_process import ServerProcess
from moorage_workers.probes.outside.model import CONTEXT, GAP, LETTERS, embedding_of

_PIN = Pin("probe", "", "")
_GREEDY = f"{LETTERS}~~~~~~"
_PORT = {"port": "Brest"}
_SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"port": {"enum": ["Brest"]}},
        "required": ["port"],
        "additionalProperties": False,
    }
)
_INTEGER, _NUMBER = ({"type": kind} for kind in ("integer", "number"))
_TEXT, _LIST = {"type": "string"}, {"type": "array", "items": {"const": 1}}
_DAY, _HOUR = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d.*"
_FORMATS = {
    "date": _DAY,
    "time": _HOUR,
    "date-time": f"{_DAY}T{_HOUR}",
    "uuid": r"\w{8}(-\w{4}){3}-\w{12}",
    "ipv4": r"\d+(\.\d+){3}",
    "email": ".+@.+",
}
_CONSTRAINED: list[tuple[dict[str, Any], str]] = [
    *((kind | {"minimum": 500, "maximum": 600}, "") for kind in (_INTEGER, _NUMBER)),
    *(
        (kind | {"exclusiveMinimum": 500, "exclusiveMaximum": 600}, "")
        for kind in (_INTEGER, _NUMBER)
    ),
    (_INTEGER | {"minimum": 1, "maximum": 99, "multipleOf": 7}, ""),
    (_TEXT | {"minLength": 3, "maxLength": 5}, ""),
    (_TEXT | {"pattern": r"^\d{3}-\w{2}$"}, ""),
    (_LIST | {"minItems": 2, "maxItems": 3}, ""),
    *((_TEXT | {"format": name}, pattern) for name, pattern in _FORMATS.items()),
]
"""Values that the model would not give by itself, and what a format's must look like."""


def _holds(check: Callable[[], object]) -> bool:
    try:
        return bool(check())
    except (TextError, ValueError, LookupError, OSError, http.client.HTTPException):
        return False


def _is_refused(ask: Callable[[], object]) -> bool:
    try:
        ask()
    except TooLong:
        return True
    return False


class _Questions:
    def __init__(self, server: ServerProcess) -> None:
        self._server = server

    def ask(
        self,
        said: str = "1",
        text: str | None = None,
        tokens: tuple[int, ...] = (),
        template: dict[str, str] | None = None,
        cached: bool = True,
        **sampling: Any,
    ) -> Reply:
        transcript = Transcript(_PIN, 0, (Message("user", said),), template)
        options = Sampling(**{"seed": 1, "max_tokens": len(_GREEDY), **sampling})
        with self._server.connection() as connection:
            prepared = Prepared(transcript, tokens, options, text)
            return replies.generate(self._server, connection, prepared, lambda _: None, cached)

    def drawn(self, **sampling: Any) -> str:
        return self.ask(temperature=1.0, max_tokens=len(LETTERS), **sampling).text

    def draws(self) -> bool:
        return (text := self.drawn()) != LETTERS and text.lower() == LETTERS

    def stops(self) -> bool:
        reply = self.ask(stop=("de",))
        return (reply.text, reply.finish_reason) == ("abc", "stop") and reply.completion_tokens < 9

    def calls(self) -> bool:
        tools = (Tool("high_water", "", _SCHEMA),)
        reply = self.ask(tools=tools, tool_choice="high_water", max_tokens=200)
        made = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        return made == [("high_water", _PORT)]

    def enforces(self, schema: str, pattern: str) -> bool:
        reply = self.ask(schema=schema, max_tokens=100)  # That checks a finished reply.
        return reply.finish_reason == "stop" and bool(
            re.match(pattern, str(json.loads(reply.text)["port"]))
        )

    def keywords(self) -> set[str]:
        found = set()
        for value, pattern in _CONSTRAINED:
            schema = json.dumps(json.loads(_SCHEMA) | {"properties": {"port": value}})
            if _holds(partial(self.enforces, schema, pattern)):
                found |= features_of_schema(schema)
        return found

    def observes(self) -> bool:
        first, odds = (self.ask(logprobs=2).logprobs or ())[0], math.exp(-GAP)
        wanted = [("a", -math.log(1 + odds)), ("A", math.log(odds / (1 + odds)))]
        pairs = zip((first, first.top[1]), wanted, strict=True)
        return all(
            got.text == text and abs(got.logprob - value) < 0.15 for got, (text, value) in pairs
        )

    def reused(self, cached: bool) -> int:
        return [self.ask("2" * 200, cached=cached).cached_tokens for _ in range(2)][-1]

    def features(self) -> dict[str, Callable[[], object]]:
        ask, drawn, once = self.ask, self.drawn, f"{LETTERS}~!"
        return {
            "temperature": self.draws,
            "seed": lambda: drawn(seed=7) == drawn(seed=7) != drawn(seed=8),
            "top_p": lambda: drawn(top_p=0.3) == LETTERS,
            "top_k": lambda: drawn(top_k=1) == LETTERS,
            "min_p": lambda: drawn(min_p=0.9) == LETTERS,
            "stop": self.stops,
            "logit_bias": lambda: ask(logit_bias=((ord("B"), 2.0),)).text.startswith("aBc"),
            "repetition_penalty": lambda: ask(repetition_penalty=1.1).text.lower() == once,
            # These two must not count the prompt's letters.
            "presence_penalty": lambda: ask(presence_penalty=1.0).text == once,
            "frequency_penalty": lambda: ask(frequency_penalty=0.2).text == f"{LETTERS}~~~!",
            "schema": lambda: json.loads(ask(schema=_SCHEMA, max_tokens=100).text) == _PORT,
            "tools": self.calls,
            "template": lambda: ask(template={"opening": "m"}).text.startswith("nop"),
            "logprobs": self.observes,
            requests.TEXT: lambda: ask(text="u", max_tokens=3).text == "vwx",
            requests.TOKENS: lambda: ask(tokens=(ord("u"),), max_tokens=3).text == "vwx",
            requests.MODEL_SETTINGS: lambda: ask(text="#", max_tokens=1).text == "%",
            requests.UNCACHED: lambda: not self.reused(cached=False),
        }


def _generation(server: ServerProcess) -> EngineOffer:
    questions = _Questions(server)
    if ((reply := questions.ask()).text, reply.finish_reason) != (_GREEDY, "length"):
        raise Error(f"its greedy reply is {reply.text[:100]!r}, and not {_GREEDY!r}")
    if not _is_refused(lambda: questions.ask("3" * 2 * CONTEXT)):
        raise Error("it takes a prompt that is longer than the model's context")
    reply = questions.ask("4" * (CONTEXT - 64), max_tokens=None)
    if abs(reply.prompt_tokens + reply.completion_tokens - CONTEXT) > 8:
        raise Error("a reply without max_tokens does not end where the context does")
    features = tuple(name for name, check in questions.features().items() if _holds(check))
    features += tuple(sorted(questions.keywords())) if "schema" in features else ()
    mechanisms = BackendMechanismCapabilities(
        session=SessionCapabilities(output_observation="logprobs" in features),
        prompt_cache=_holds(lambda: questions.reused(cached=True) > 100),
    )
    return EngineOffer(server.recipe.name, server.launch.format, mechanisms, features)


def _embedding(server: ServerProcess) -> EngineOffer:
    def embed(*texts: str) -> Any:
        prepared = Prepared(Transcript(_PIN, 0), (), Sampling(0), embed=texts)
        return replies.embed(server, prepared, server.connection, lambda: None).vectors

    texts = "tide", "high water"
    found, wanted = embed(*texts), np.stack([embedding_of(text) for text in texts])
    if found.shape != wanted.shape or not np.allclose(found, wanted, atol=0.02):
        raise Error("its embeddings are wrong")
    if not _is_refused(lambda: embed("3" * 2 * CONTEXT)):
        raise Error("it takes a text that is longer than the model's context")
    return EngineOffer(server.recipe.name, server.launch.format, BackendMechanismCapabilities())


def offer_of(server: ServerProcess) -> EngineOffer:
    """Raises if it is not to be offered at all."""
    embeds = server.launch.format.endswith(EMBEDDINGS)
    if server.port:
        with server.connection(with_key=False) as connection:
            path = "/v1/embeddings" if embeds else "/v1/chat/completions"
            if connection.ask(path, {"model": "probe"}).status not in (401, 403):
                raise Error("it listens on a port, and does not ask for its key")
    offer = _embedding(server) if embeds else _generation(server)
    return msgspec.structs.replace(offer, splits=server.recipe.splits)
