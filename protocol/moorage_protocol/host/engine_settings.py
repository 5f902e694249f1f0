"""The [engines] table of the settings: which outside engines a worker tries, and how."""

import re
from collections.abc import Mapping

import msgspec

from moorage_protocol.capabilities.engine_offers import FORMATS
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.model.inference import NATIVE
from moorage_protocol.record import Record

KNOWN = "vllm", "sglang", "llama.cpp", "transformers", "sentence-transformers"
"""The engines that a worker finds by itself, the preferred first."""
PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDERS = (
    *("model", "socket", "port", "key_file", "context", "tokens"),
    *("memory_fraction", "threads", "device", "dtype", "gpus"),
)
_OWN = "command", "formats", "health", "key_variable"


class EngineSettings(Record, frozen=True):
    name: str
    enabled: bool = True
    program: str = ""
    """Of a known engine: what starts it, if that is not on the PATH."""
    args: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    """This and the rest describe any other engine."""
    formats: tuple[str, ...] = ("safetensors",)
    health: str = "/v1/models"
    key_variable: str = ""


def _check_own(engine: EngineSettings) -> None:
    if not engine.command:
        raise InvalidValue(
            f"{unknown('engine', engine.name, KNOWN)} For another, give its command."
        )
    if engine.program:
        raise InvalidValue("its command names its program, so leave out program")
    used = set(PLACEHOLDER.findall(" ".join(engine.command + engine.args)))
    if "model" not in used or len(used & {"socket", "port"}) != 1:
        raise InvalidValue("its command needs {model}, and either {socket} or {port}")
    if "port" in used and not ("key_file" in used or engine.key_variable):
        raise InvalidValue("any user can reach a {port}, so give it {key_file} or a key_variable")
    for format in engine.formats or ("",):
        if format not in FORMATS:
            raise unknown("format", format, FORMATS)
    if not re.fullmatch(r"/[!-~]*", engine.health):
        raise InvalidValue(f"health: {engine.health!r} is not a path such as /health")
    if not re.fullmatch(r"\w*", engine.key_variable, re.ASCII):
        raise InvalidValue("key_variable: give the name of a variable")


def _engine(name: str, table: Mapping[str, object]) -> EngineSettings:
    if name == NATIVE or not re.fullmatch(r"[a-z0-9_.-]{1,64}", name):
        raise InvalidValue("a name has small letters, digits, '.', '_' and '-', and is not native")
    given = {key.replace("-", "_"): value for key, value in table.items()}
    known = EngineSettings.__struct_fields__[1:]
    for key in sorted(given.keys() - set(known)):
        hint = ' Put a name that has a dot in quotes: [engines."llama.cpp"].'
        raise InvalidValue(f"{unknown('setting', key, known)}{hint * isinstance(given[key], dict)}")
    engine = msgspec.convert({"name": name, **given}, EngineSettings)
    for used in PLACEHOLDER.findall(" ".join(engine.command + engine.args)):
        if used not in _PLACEHOLDERS:
            raise unknown("placeholder", used, _PLACEHOLDERS)
    if name not in KNOWN:
        _check_own(engine)
    elif own := [key for key in _OWN if key in given]:
        raise InvalidValue(f"Moorage knows its {own[0]}. Give program or args, or another name.")
    return engine


def read_engines(value: object, where: str) -> tuple[EngineSettings, ...]:
    if not isinstance(value, Mapping) or not all(isinstance(t, Mapping) for t in value.values()):
        raise InvalidValue(f"{where}: give a table for each, such as [engines.vllm]")
    engines = []
    for name, table in value.items():
        try:
            engines.append(_engine(name, table))
        except (InvalidValue, msgspec.ValidationError) as error:
            raise InvalidValue(f"{name} among the {where}: {error}") from None
    return tuple(engines)
