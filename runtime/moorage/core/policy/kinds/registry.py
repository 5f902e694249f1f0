"""The policy of each kind of job."""

from moorage.core.event_table import by_event
from moorage.core.policy.kinds import chat, engine, session
from moorage.core.policy.kinds.interface import JobKind
from moorage_protocol.model.work import Kind

PLAIN = JobKind()
KINDS: dict[Kind, JobKind] = {
    "function": PLAIN,
    "command": PLAIN,
    "session": session.SessionKind(),
    "call": session.CallKind(),
    "chat": chat.ChatKind(),
    "turn": chat.TurnKind(),
    "engine": engine.EngineKind(),
}
OWN_RULES = by_event(chat, session)
"""For the facts that only one kind has."""
