"""Names for the kernels that one word does not name: templates and overloads."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from moorage_protocol.nvrtc.dependencies import Dependencies, dependencies_of
from moorage_protocol.nvrtc.outline import Declaration
from moorage_protocol.nvrtc.ptx import SourceLine
from moorage_protocol.nvrtc.source import Source

_LITERAL = re.compile(
    r"\d\w*|[-+*,]|true|false|bool|char|short|int|long|float|double|(un)?signed"
    r"|(__)?half2?|(__)?nv_bfloat162?|u?int\d+_t|size_t|(u?int|float|double)[234]"
)
_INDEX_TYPE = re.compile(r"ind|idx|int|size|offset", re.I)


class Template(NamedTuple):
    """`pattern` is as `gemm<T, N>`, and `instance` as `gemm<float, 4>` or empty.

    That is the first that the source spells out, or else the one for float.
    """

    pattern: str
    instance: str


def without_parameters(name: str) -> str:
    return re.sub(r"\s*\([^()]*\)$", "", name)


def address(name: str) -> str:
    """The expression for a kernel, which may have its parameters' types, as in `f(int*)`."""
    bare = without_parameters(name)
    return f"&{name}" if bare == name else f"(void(*){name[len(bare) :]})&{bare}"


def templates(source: Source) -> list[Template]:
    code = _dependencies(source)
    found: dict[str, Template] = {}
    for d in (d for d in code.declarations if d.is_template and code.is_kernel(d)):
        texts = code.tokens_in(d.file, d.start, d.end)
        parameters = _listed(texts[texts.index("template") + 1 :])
        for name in sorted(d.names - code.macros.keys()) if parameters else ():
            spelt = next(_instances(code, name), "")
            guess = ", ".join("int" if _INDEX_TYPE.search(p[-1]) else "float" for p in parameters)
            only_types = all(p[0] in ("class", "typename") for p in parameters)
            arguments, whole = spelt or (guess if only_types else ""), d.scope + name
            pattern = f"{whole}<{', '.join(p[-1] for p in parameters)}>"
            instance = arguments and f"{whole}<{arguments}>"
            found.setdefault(whole, Template(pattern, instance))
    return list(found.values())


def with_parameters(source: Source, name: str, place: SourceLine) -> str:
    """The name of the overload that is defined at `place`."""
    code = _dependencies(source)
    for d in code.named.get(name.rpartition("::")[2], ()):
        if d.parameters and d.file == place.file and _has_line(source, d, place.line):
            types = map(_type_of, _listed(code.tokens_in(d.file, d.parameters, d.end)))
            return f"{name}({', '.join(types)})"
    return name


def _dependencies(source: Source) -> Dependencies:
    return dependencies_of(tuple(source.files.items()), source.defines)


def _has_line(source: Source, declaration: Declaration, line: int) -> bool:
    text = source.files[declaration.file]
    return text.count("\n", 0, declaration.start) < line <= text.count("\n", 0, declaration.end) + 1


def _instances(code: Dependencies, name: str) -> Iterator[str]:
    for text in code.texts.values():
        for at, token in enumerate(text.tokens):
            if token.text == name:
                after = [t.text for t in text.tokens[at + 1 : at + 60]]
                arguments = _listed(after) if after[:1] == ["<"] != after[1:2] else []
                words = code.expanded(word for argument in arguments for word in argument)
                if arguments and all(map(_LITERAL.fullmatch, words - code.macros.keys())):
                    yield ", ".join(map(_spelt, arguments))


def _listed(texts: list[str]) -> list[list[str]]:
    """The items between the bracket that `texts` start with and its end, without defaults."""
    items: list[list[str]] = [[]]
    depth = 0
    for text in texts[1:]:
        depth += (text in "<(") - (text in ">)")
        if depth < 0:
            bare = (item[: item.index("=")] if "=" in item else item for item in items)
            return list(filter(None, bare))
        if text == "," and not depth:
            items.append([])
        else:
            items[-1].append(text)
    return []


def _type_of(parameter: list[str]) -> str:
    *before, last = [text for text in parameter if "restrict" not in text] or parameter
    is_name = last.isidentifier() and not _LITERAL.fullmatch(last) and before[-1:] != ["::"]
    return _spelt(before if is_name and {*before} - {"const"} else [*before, last])


def _spelt(texts: list[str]) -> str:
    return re.sub(r" (?=\W)|(?<=[<:-]) ", "", " ".join(texts))
