"""What a job asks of a worker, and the forms in which people may write it."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from moorage_protocol.capabilities.card_names import choices, is_card
from moorage_protocol.capabilities.engine_features import (
    GroupedOperationRequirement,
    StateResidencyMechanism,
    WeightResidencyMechanism,
)
from moorage_protocol.capabilities.engine_offers import EngineNeed
from moorage_protocol.capabilities.kernel_program import Program
from moorage_protocol.capabilities.kernel_requirements import RequiredCapabilities
from moorage_protocol.capabilities.need_spellings import (
    NO_ORDER,
    OTHER_NAMES,
    Given,
    as_pair,
    bare_word,
    respelled,
)
from moorage_protocol.capabilities.operators import OPERATOR_NAMES
from moorage_protocol.capabilities.weight_formats import lowering_name
from moorage_protocol.capabilities.worker_report import ISOLATION_LEVELS
from moorage_protocol.errors import InvalidValue, unknown
from moorage_protocol.format.units import parse_bytes, show_bytes
from moorage_protocol.format.values import (
    Reader,
    read_count,
    read_flag,
    read_items,
    read_labels,
    read_text,
)
from moorage_protocol.limits import GANG
from moorage_protocol.record import Count, Pairs, Record

N = TypeVar("N", bound="Needs")


def _gang_size(value: Any, need: str) -> int:
    if (count := read_count(value, need)) > GANG:
        raise InvalidValue(f"{need}: a gang has at most {GANG} workers, not {count}")
    return count


def _share(value: Any, need: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= (part := float(value)) < 1:
            return part
    raise InvalidValue(f"{need}: {value!r} is not a part of one GPU, such as 0.5")


def _models(value: object, need: str) -> tuple[str, ...]:
    return tuple(sorted({read_text(item, need) for item in read_items(value, need)}))


def _workgroup(value: object, need: str) -> tuple[int, ...]:
    axes = read_items(
        str(value).lower().split("x") if isinstance(value, str | int) else value, need
    )
    if not 1 <= len(axes) <= 3:
        raise InvalidValue(f"{need}: {value!r} must have one to three axes, as in 256x1x1")
    return (*(read_count(axis, need) for axis in axes), 1, 1)[:3]


def _compute_capability(value: object, need: str) -> tuple[int, int]:
    text = ".".join(map(str, value)) if isinstance(value, tuple | list) else str(value).lower()
    found = re.fullmatch(r"(?:sm_?)?([3-9]|1\d)(\d)|([0-9]|1\d)(?:\.(\d))?", text.strip(" >="))
    if not found:
        raise InvalidValue(f"{need}: {value!r} is not a compute capability, such as 8.0 or sm_80")
    return int(found[1] or found[3]), int(found[2] or found[4] or 0)


def _targets(value: object, need: str) -> tuple[int, ...]:
    items = read_items([value] if isinstance(value, int) else value, need)
    found = [_compute_capability(item, need) for item in items]
    if any(major < 3 for major, _ in found):  # As a number, such a target could not be read again.
        raise InvalidValue(f"{need}: {value!r} is older than any compiler's targets, such as sm_80")
    return tuple(sorted({10 * major + minor for major, minor in found}))


def _program(value: object, need: str) -> Program:
    if not isinstance(value, Program) or not value.builds:
        raise InvalidValue(f"{need}: this need is made by client.kernel(...).launch(...)")
    return value


def _engine(value: object, need: str) -> EngineNeed:
    if not isinstance(value, EngineNeed):
        raise InvalidValue(f"{need}: it is an option of the chat: client.chat(..., engine=...)")
    return value


def _names(known: Iterable[str]) -> Reader:
    choices = [str(name) for name in known]

    def read(value: object, need: str) -> tuple[str, ...]:
        names = {
            read_text(item, need).lower()
            for item in read_items(getattr(value, "names", value), need)
        }
        for name in sorted(names.difference(choices)):
            raise unknown(f"{need} value", name, choices)
        return tuple(sorted(names))

    return read


def _isolation(value: object, need: str) -> str:
    if (level := read_text(value, need).lower()) not in ("", *ISOLATION_LEVELS):
        raise unknown("isolation", level, ISOLATION_LEVELS)
    return "" if level == "none" else level


def _environment(value: object, need: str) -> Pairs:
    try:
        pairs: Pairs = msgspec.convert(value, Pairs)
    except msgspec.ValidationError:
        raise InvalidValue(f"{need}: it comes from requirements, project or image") from None
    return pairs


def _lowerings(value: object, need: str) -> tuple[str, ...]:
    items = read_items([value] if isinstance(value, Record) else value, need)
    try:
        return tuple(sorted({lowering_name(str(getattr(item, "name", item))) for item in items}))
    except ValueError as error:
        raise InvalidValue(f"{need}: {error}") from None


def _versions(value: object, need: str) -> str:
    """A version specifier. A bare version stands for its whole series."""
    if isinstance(value, float):
        raise InvalidValue(f'{need}: write the version as text ("3.10"), not as a number')
    clauses = {clause.replace(" ", "") for clause in read_text(value, need).split(",")} - {"", "*"}
    bare = {clause for clause in clauses if re.fullmatch(r"\d+(\.\d+)*", clause)}
    if written := clauses - bare:
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        try:
            SpecifierSet(",".join(written))
        except InvalidSpecifier:
            raise InvalidValue(f"{need}: {value!r} is not a version or range like >=2.4") from None
    return ",".join(sorted(written | {f"=={version}.*" for version in bare}))


def package_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _packages(value: object, need: str) -> Pairs:
    ranges: dict[str, str] = {}
    for item in value.items() if isinstance(value, Mapping) else read_items(value, need):
        if isinstance(item, str) and (found := re.fullmatch(r"\s*([\w.-]+)(.*)", item)):
            item = found.groups()
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise InvalidValue(f"{need}: {item!r} is not a requirement like torch>=2.4")
        name = package_name(read_text(item[0], need))
        versions = _versions(item[1] or "", f"package {name}")
        ranges[name] = _versions(f"{ranges.get(name, '')},{versions}", need)
    return tuple(sorted(ranges.items()))


_LISTS: dict[str, Reader] = {
    "operators": _names(OPERATOR_NAMES),
    "grouped_operations": _names(GroupedOperationRequirement),
    "weight_residencies": _names(WeightResidencyMechanism),
    "state_residencies": _names(StateResidencyMechanism),
    "weight_lowerings": _lowerings,
    "labels": read_labels,
    "packages": _packages,
    "compile_targets": _targets,
    "gpu_models": _models,
}
_VALUES: dict[str, Reader] = _LISTS | {
    "memory": parse_bytes,
    "host_memory": parse_bytes,
    "shared_memory": parse_bytes,
    "static_storage_bytes": parse_bytes,
    "gpu_share": _share,
    "cpus": read_count,
    "gpus": _gang_size,
    "processes": _gang_size,
    "max_workgroup_size": _workgroup,
    "compute_capability": _compute_capability,
    "gpu_model": read_text,
    "python": _versions,
    "kernel": _program,
    "isolation": _isolation,
    "environment": _environment,
    "engine": _engine,
}


def _read(given: Sequence[Given], known: Sequence[str]) -> dict[str, object]:
    values: dict[str, object] = {}
    for need, written in respelled([pair for pair in given if pair[1] is not None]):
        if need not in known:
            raise unknown("need", need, known)
        value = _VALUES.get(need, read_flag)(written, need)
        if values.setdefault(need, value) != value:
            raise InvalidValue(f"{need} is given two values")
    return values


def _checked(needs: N) -> N:
    if (needs.same_host or needs.processes or needs.mixed_models) and not needs.gpus:
        raise InvalidValue(
            "same_host, processes and mixed_models describe a gang: give gpus as well"
        )
    if needs.gpu_share and (needs.memory or needs.gpus or needs.gpu is False):
        raise InvalidValue("a part of a GPU cannot be combined with memory, gpus or no GPU")
    if needs.processes not in (0, 1, needs.gpus):
        raise InvalidValue(f"processes: give 1, or one for each of the {needs.gpus} GPUs")
    return needs


class _Lenient(msgspec.StructMeta):
    """Reads what a person passes to `Needs(...)`. Decoding skips this and stays strict."""

    def __call__(cls, *positional: object, **given: object) -> Any:
        if positional:
            raise InvalidValue('needs are keywords, as in Needs(bf16=True); or Needs.parse("bf16")')
        return _checked(super().__call__(**_read([*given.items()], cls.__struct_fields__)))


class Needs(Record, frozen=True, metaclass=_Lenient):
    """What a job requires. It runs only on a worker that is known to meet every one of them."""

    gpu: bool | None = None
    memory: Count = 0
    cpus: Count = 0
    host_memory: Count = 0

    subgroup_ops: bool = False
    f16: bool = False
    bf16: bool = False
    f64: bool = False
    async_dispatch: bool = False
    indirect_dispatch: bool = False
    tensor_ops: bool = False
    trap: bool = False
    distributed_collectives: bool = False
    max_workgroup_size: tuple[Count, Count, Count] = (0, 0, 0)
    static_storage_bytes: Count = 0

    operators: tuple[str, ...] = ()
    grouped_operations: tuple[str, ...] = ()
    weight_residencies: tuple[str, ...] = ()
    state_residencies: tuple[str, ...] = ()
    weight_lowerings: tuple[str, ...] = ()
    persistent_cache: bool = False
    output_observation: bool = False
    activation_inspection: bool = False
    prompt_cache: bool = False
    exact_completion: bool = False

    compute_capability: tuple[Count, Count] = (0, 0)
    shared_memory: Count = 0
    gpu_model: str = ""
    labels: Pairs = ()
    python: str = ""
    packages: Pairs = ()

    cuda: bool = False
    compile_targets: tuple[Count, ...] = ()
    kernel: Program | None = None

    gpus: Count = 0
    same_host: bool = False
    processes: Count = 0
    mixed_models: bool = False

    isolation: str = ""
    guest: bool = False
    environment: Pairs = ()
    engine: EngineNeed | None = None
    gpu_models: tuple[str, ...] = ()
    gpu_share: float = 0

    if TYPE_CHECKING:

        def __init__(self, **needs: object) -> None: ...

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the command line's form: "bf16,memory=20G,package=torch>=2.4,label=zone=a"."""
        given: list[Given] = []
        lists: dict[str, list[str]] = {}
        # A comma before a comparison continues a version range.
        for item in filter(None, map(str.strip, re.split(r",(?!\s*[<>=!~])", text))):
            word, sign, value = re.findall(r"(?s)^-*([^<>=!~]*)([<>=!~]*)(.*)", as_pair(item))[0]
            name = word.strip().lower().replace("-", "_")
            need = OTHER_NAMES.get(name, name)
            if (
                not sign
                and name not in cls.__struct_fields__
                and (meant := bare_word(word.strip()))
            ):
                given.append(meant)
                continue
            if need not in (*cls.__struct_fields__, "gres"):
                raise unknown("need", word.strip(), cls.__struct_fields__)
            if need == "python" and sign != "=":
                value = sign + value
            elif sign == ">=" and any(map(is_card, choices(value))) and need.startswith("gpu"):
                raise InvalidValue(f"{item!r}: {NO_ORDER}")
            elif sign not in ("", "=", ">="):
                raise InvalidValue(f"{item!r}: write it as {need}=VALUE")
            if need in _VALUES and not value.strip():
                raise InvalidValue(f"{need} needs a value, as in {need}=...")
            if need in _LISTS:
                lists.setdefault(need, []).append(value)
            else:
                given.append((name, value if sign else "true"))
        return cls(**_read([*given, *lists.items()], cls.__struct_fields__))

    @classmethod
    def of(cls, required: RequiredCapabilities, **more: object) -> Self:
        return cls(**(msgspec.structs.asdict(required) | more))

    def given(self) -> dict[str, Any]:
        """The needs that differ from their defaults."""
        values = msgspec.structs.asdict(self).items()
        return {need: value for need, value in values if value != getattr(_NONE, need)}

    def replace(self, **changes: object) -> Self:
        # The others are not read again: a log's decisions rest on them as they were stored.
        values: dict[str, object] = {}
        fields = self.__struct_fields__
        for need in (OTHER_NAMES.get(name, name) for name in changes):
            for each in ("gpu_model", "gpu_models") if need.startswith("gpu_model") else (need,):
                if each in fields:
                    values[each] = getattr(_NONE, each)
        values |= _read([*changes.items()], fields)
        return _checked(msgspec.structs.replace(self, **values))

    def static(self) -> Self:
        """Without the amounts that a job reserves. Jobs with equal static needs form a class."""
        gang = {"gpus": 0, "same_host": False, "processes": 0, "mixed_models": False}
        return msgspec.structs.replace(self, memory=0, cpus=0, host_memory=0, **gang)

    def __repr__(self) -> str:
        return f"Needs({', '.join(f'{need}={value!r}' for need, value in self.given().items())})"

    def __str__(self) -> str:
        return ", ".join(_show(need, value) for need, value in self.given().items()) or "nothing"

    def __reduce__(self) -> tuple[Any, ...]:
        return msgspec.convert, (self.given(), Needs)


def _show(need: str, value: Any) -> str:
    if isinstance(value, bool):
        return need if value else f"{need}=false"
    if _VALUES[need] is parse_bytes:
        return f"{need}={show_bytes(value)}"
    if need == "environment":
        if value[0][0] == "image":
            return f"image={value[0][1].partition('@')[0]}"
        return f"environment=Python {value[0][1]} + {len(value) - 1}"
    if need == "gpu_models":
        return f"gpu_model={'|'.join(value)}"
    if need == "kernel":
        return f"kernel={value.name}"
    if need == "compile_targets":
        return ", ".join(f"{need}=sm_{target}" for target in value)
    if need in _LISTS:
        joint = "=" if need == "labels" else ""
        items = (item if isinstance(item, str) else joint.join(item).rstrip("=") for item in value)
        return ", ".join(f"{need}={item}" for item in items)
    if isinstance(value, tuple):
        return f"{need}={('x' if len(value) == 3 else '.').join(map(str, value))}"
    return f"{need}{value}" if need == "python" else f"{need}={value}"


_NONE = Needs()
