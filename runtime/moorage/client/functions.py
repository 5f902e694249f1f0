"""A function's name, code digest and pickle."""

import dis
import functools
import hashlib
import operator
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from moorage_protocol import codec
from moorage_protocol.launch import REUSABLE
from moorage_protocol.payloads import Part
from moorage_protocol.work import Ref

_STEADY = frozenset({type(None), bool, int, float, complex, str, bytes, ModuleType})
_ASSIGNMENTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"}
_UNBOUND = ModuleType("unbound")
_pickles: weakref.WeakKeyDictionary[FunctionType, tuple[list[Any], tuple[Part, Part]]]
_pickles = weakref.WeakKeyDictionary()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def code_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


@functools.lru_cache(maxsize=1024)
def _inspect(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """The digest of the bytecode and its names, which leaves constants private; and those names."""
    codes = list(_nested(code))
    names = tuple(dict.fromkeys(name for part in codes for name in part.co_names))
    place = f"{code.co_qualname}:{code.co_firstlineno}:{names}".encode(errors="replace")
    return code_digest(place, *(part.co_code for part in codes)), names


def describe(function: Callable[..., Any]) -> tuple[str, str]:
    """Its name and code digest."""
    while isinstance(function, functools.partial):
        function = function.func
    name = str(getattr(function, "__name__", None) or type(function).__name__)
    code = getattr(function, "__code__", None)
    if isinstance(code, CodeType):
        return name, _inspect(code)[0]
    return name, code_digest(f"{getattr(function, '__module__', '')}.{name}".encode())


def _captured(function: FunctionType) -> list[Any]:
    """All that its pickle depends on, after its code."""
    scope = function.__globals__
    return [
        function.__code__,
        *(scope.get(name, _UNBOUND) for name in _inspect(function.__code__)[1]),
        *(function.__defaults__ or ()),
        *(cell.cell_contents for cell in function.__closure__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *vars(function).values(),
    ]


def _is_reusable(function: FunctionType, data: Part) -> bool:
    """It is pickled by value, so no edit of a file changes it, and it assigns to no outer name."""
    codes = list(_nested(function.__code__))
    steps = {step.opname for code in codes for step in dis.get_instructions(code)}
    dynamic = {"globals", "exec", "eval"}.intersection(_inspect(function.__code__)[1])
    return b"cloudpickle" in data and not steps & _ASSIGNMENTS and not dynamic


def pickled(function: Callable[..., Any], pointers: list[str | Ref]) -> tuple[Part, Part]:
    """Whether it is reusable, and its pickle.

    Pickling by value is slow, so it is not repeated while nothing in it can have changed.
    """
    if type(function) is FunctionType:
        try:
            captured = _captured(function)
        except ValueError:  # One of its variables is not assigned yet.
            captured = []
        if captured and _STEADY.issuperset(map(type, captured[1:])):
            before, parts = _pickles.get(function, ((), (b"", b"")))
            if len(before) != len(captured) or not all(map(operator.is_, before, captured)):
                data = codec.dumps(function, buffers=False)[0]
                parts = REUSABLE if _is_reusable(function, data) else b"", data
                _pickles[function] = captured, parts
            return parts
    return b"", codec.dumps(function, pointers, buffers=False)[0]
