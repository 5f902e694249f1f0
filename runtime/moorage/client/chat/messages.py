"""Messages, schemas and tools in OpenAI's forms, checked when they are given."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from moorage.client.jobs.options import several
from moorage_protocol import limits
from moorage_protocol.chats import Message, Tool, ToolCall
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.values import read_flag, read_text

Messages = Iterable[Mapping[str, Any]]
CHOICES = "auto", "none", "required"


def read_content(value: object, option: str) -> str:
    if not isinstance(value, str):
        raise InvalidValue(f"{option}: expected text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidValue(f"{option}: character {error.start} is not valid Unicode") from None
    return str(value)


def _as_json(value: Mapping[str, object], option: str) -> str:
    try:
        return json.dumps(dict(value), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValue(f"{option}: expected JSON values ({error})") from None


def read_schema(value: Any, option: str) -> str:
    schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
    if not isinstance(schema, Mapping):
        raise InvalidValue(f"{option}: expected a JSON schema as a mapping, or a pydantic model")
    if len(text := _as_json(schema, option)) > limits.SCHEMA:
        raise InvalidValue(f"{option}: as JSON it has more than {limits.SCHEMA:,} bytes")
    return text


def _function(item: object, known: tuple[str, ...], where: str) -> dict[str, Any]:
    """Its keys may be under "function", as in chat completions, or beside "type"."""
    if not isinstance(item, Mapping) or not isinstance(item.get("function", {}), Mapping):
        raise InvalidValue(f'{where}: expected a mapping such as {{"name": ...}}')
    keys = {k: v for k, v in {**item, **item.get("function", {})}.items() if v is not None}
    keys.pop("function", None)
    if (kind := keys.pop("type", "function")) != "function":
        raise InvalidValue(
            f"{where}: only tools of the type function are supported, not {kind!r:.40}"
        )
    for key in keys.keys() - known:
        raise InvalidValue(f"{where}: {unknown('key', str(key)[:100], known)}")
    if not (
        isinstance(name := keys.get("name"), str) and re.fullmatch(r"[\w.-]{1,128}", name, re.A)
    ):
        raise InvalidValue(f"{where}: give a name of up to 128 letters, digits, '_', '.' and '-'")
    return keys


def _tool(item: object, where: str) -> Tool:
    keys = _function(item, Tool.__struct_fields__, where)
    description = read_content(keys.get("description", ""), f"{where}.description")
    strict = read_flag(keys.get("strict", False), f"{where}.strict")
    if not keys.get("parameters"):
        return Tool(keys["name"], description, strict=strict)
    schema = read_schema(keys["parameters"], f"{where}.parameters")
    if json.loads(schema).get("type", "object") != "object":
        raise InvalidValue(
            f'{where}.parameters: arguments have names, so its type must be "object"'
        )
    return Tool(keys["name"], description, schema, strict)


def read_tools(value: object, option: str) -> tuple[Tool, ...]:
    items = [value] if isinstance(value, Mapping) else several(value)
    if len(items) > limits.TOOLS:
        raise InvalidValue(f"{option}: give at most {limits.TOOLS}")
    tools = tuple(_tool(item, f"{option}[{index}]") for index, item in enumerate(items))
    if len({tool.name for tool in tools}) < len(tools):
        raise InvalidValue(f"{option}: two of them have the same name")
    if sum(len(tool.parameters) for tool in tools) > limits.SCHEMA:
        raise InvalidValue(f"{option}: their schemas have more than {limits.SCHEMA:,} bytes")
    return tools


def read_tool_choice(value: object, option: str) -> str:
    if isinstance(value, str):
        return read_text(value, option)
    if (name := _function(value, ("name",), option)["name"]) in CHOICES:
        raise InvalidValue(f"{option}: a tool that is named {name} cannot be chosen. Rename it.")
    return str(name)


def _call(item: object, where: str) -> ToolCall:
    if isinstance(item, ToolCall):
        item = item.as_json()
    keys = _function(item, ("id", "name", "arguments", "index", "parsed_arguments"), where)
    if isinstance(arguments := keys.get("arguments") or "{}", Mapping):
        arguments = _as_json(arguments, f"{where}.arguments")
    arguments = read_content(arguments, f"{where}.arguments")
    return ToolCall(read_text(keys.get("id", ""), f"{where}.id"), keys["name"], arguments)


def read_message(item: object, where: str) -> Message:
    if not isinstance(item, Mapping) or "role" not in item:
        raise InvalidValue(f'{where}: expected {{"role": ..., "content": ...}}')
    role = read_text(item["role"], where)
    own = {"assistant": ["tool_calls"], "tool": ["tool_call_id"]}.get(role, [])
    for key in item.keys() - {"role", "content", *own}:
        raise InvalidValue(
            f'{where}: expected {{"role": ..., "content": ...}}, and no {key!r:.100} with the role '
            f"{role}"
        )
    given = several(item.get("tool_calls") or ())
    calls = tuple(_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(given))
    content = "" if calls and item.get("content") is None else item.get("content")
    answered = read_text(item.get("tool_call_id", ""), f"{where}.tool_call_id")
    return Message(role, read_content(content, where), calls, answered)


def read_messages(value: object, option: str) -> tuple[Message, ...]:
    items = [value] if isinstance(value, Mapping) else several(value)
    return tuple(read_message(item, f"{option}[{index}]") for index, item in enumerate(items))
