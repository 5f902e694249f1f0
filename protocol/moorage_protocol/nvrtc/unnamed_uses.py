"""The declarations that a library's templates can use, though no name leads to them."""

from collections.abc import Collection

from moorage_protocol.nvrtc import host_headers, stub_headers
from moorage_protocol.nvrtc.dependencies import Dependencies
from moorage_protocol.nvrtc.outline import Declaration

_OF_BINDINGS = {"tuple_size", "tuple_element"}  # `auto [a, b]` reads them.
_CALLED_BY_THE_LANGUAGE = {"begin", "end", "get"}
_STAND_INS_THAT_CALL = {"array", "pair", "make_pair"}  # They look for their elements' `swap`.


def specializations(
    code: Dependencies, needed: Collection[Declaration], words: Collection[str]
) -> list[Declaration]:
    """Those of a library's templates that the code `needed`, which has `words`, may instantiate."""
    primaries = (d for d in code.declarations if d.is_template and not d.specializes)
    own = {(d.scope, name) for d in primaries for name in d.names}
    own_names = {name for _, name in own}
    types, uses_traits = _types(needed), any(map(stub_headers.is_type_trait, words))
    found = []
    for d in (d for d in code.declarations if d.specializes and not code.is_kernel(d)):
        namespaces = {*d.scope.split("::"), *d.specifiers}
        if d.names & _OF_BINDINGS:
            may_act = bool(types & _head(code, d))
        elif any((d.scope, name) in own for name in d.names):
            may_act = False  # Its name leads to it.
        elif namespaces & host_headers.DEVICE_NAMESPACES:
            may_act = True
        elif "std" in namespaces:
            may_act = uses_traits and any(map(stub_headers.is_type_trait, d.names))
        else:
            may_act = not d.names & own_names and not namespaces & host_headers.HOST_NAMESPACES
        found += [d] if may_act else []
    return found


def overloads(
    code: Dependencies, needed: Collection[Declaration], words: set[str], device_words: set[str]
) -> set[Declaration]:
    """The functions that argument-dependent lookup may find for a type of the code `needed`.

    That code has `words`, and all device code together has `device_words`.
    """
    types = _types(needed)
    has_library = device_words & host_headers.DEVICE_NAMESPACES or (
        "std" in words and words & _STAND_INS_THAT_CALL
    )
    functions = (d for d in code.declarations if d.kind == "function" and not code.is_kernel(d))
    called = (d for d in functions if has_library or d.names & _CALLED_BY_THE_LANGUAGE)
    return {d for d in called if not d.owner and types & _head(code, d)}


def _types(declarations: Collection[Declaration]) -> set[str]:
    types = (d for d in declarations if d.kind in ("other", "macro") and not d.specializes)
    return {name for d in types if not d.specifiers & {"const", "constexpr"} for name in d.names}


def _head(code: Dependencies, d: Declaration) -> set[str]:
    return code.expanded(code.tokens_in(d.file, d.start, d.body))
