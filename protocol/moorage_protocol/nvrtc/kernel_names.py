"""Names for the kernels that one word does not name: templates and overloads."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from moorage_protocol.nvrtc.dependencies import Dependencies, dependencies_of
from moorage_protocol.nvrtc.ptx import SourceLine
from moorage_protocol.nvrtc.source import Source

_LITERAL = re.compile(
    r"\d\w*|[-+*,]|true|false|bool|char|short|int|long|float|double|(un)?signed"
    r"|(__)?half2?|(__)?nv_bfloat162?|u?int\d+_t|size_t|(u?int|float|double)[234]"
)
_INDEX_TYPE = re.compile(r"ind|idx|int|size|offset", re.I)


class Template(NamedTuple):
    """`pattern` is as `gemm<T, N>`, and each of `instances` as `gemm<float, 4>`.

    They are those that the source spells out, or else the one for float, if it takes only types.
    """

    pattern: str
    instances: tuple[str, ...]


def without_parameters(name: str) -> str:
    return re.sub(r"\s*\([^()]*\)$", "", name)


def address(name: str) -> str:
    """The expression for a kernel, which may have its parameters' types, as in `f(int*)`."""
    bare = without_parameters(name)
    return f"&{name}" if bare == name else f"(void(*){name[len(bare) :]})&{bare}"


def templates(source: Source) -> list[Template]:
    code = _dependencies(source)
    kernels = [d for d in code.declarations if d.is_template and code.is_kernel(d)]
    spelt = _spelt_arguments(code, {name for d in kernels for name in d.names})
    found: dict[str, Template] = {}
    taken: set[str] = set()
    for d in kernels:
        texts = code.tokens_in(d.file, d.start, d.end)
        parameters = _listed(texts[texts.index("template") + 1 :])
        for name in sorted(n for n in d.names if n not in code.macros) if parameters else ():
            guess = ", ".join("int" if _INDEX_TYPE.search(p[-1]) else "float" for p in parameters)
            only_types = all(p[0] in ("class", "typename") for p in parameters)
            arguments, whole = spelt.get(name) or ([guess] if only_types else []), d.scope + name
            pattern = f"{whole}<{', '.join(p[-1] for p in parameters)}>"
            # Which overload an instance belongs to is not known, so the first has them all.
            instances = () if whole in taken else tuple(f"{whole}<{a}>" for a in arguments)
            found.setdefault(pattern, Template(pattern, instances))
            taken.add(whole)
    return list(found.values())


def unlisted(source: Source, listed: Iterable[str]) -> list[SourceLine]:
    """Where kernels may be defined that are not among `listed`.

    An #if can turn one off, and a macro can hide a template.
    """
    code = _dependencies(source)
    known = {re.split("[<(]", name)[0].rpartition("::")[2] for name in listed}
    places = []
    for d in code.declarations:
        if d.kind in ("macro", "unsplit"):
            words = code.expanded(code.tokens_in(d.file, d.start, d.end))
            is_missed = {"template", "__global__"} <= words
        else:
            is_missed = d.body < d.end and code.is_kernel(d) and not d.names & known
            if any(name in code.macros for name in d.names):  # Its true name is not known.
                is_missed &= "template" in code.expanded(d.specifiers)
        if is_missed:
            places.append(SourceLine(d.file, code.texts[d.file].line_at(d.start)))
    return places


def with_parameters(source: Source, name: str, place: SourceLine) -> str:
    """The name of the overload that is defined at `place`."""
    code = _dependencies(source)
    for d in code.named.get(name.rpartition("::")[2], ()):
        first, last = map(code.texts[d.file].line_at, (d.start, d.end))
        if d.parameters and d.file == place.file and first <= place.line <= last:
            types = map(_type_of, _listed(code.tokens_in(d.file, d.parameters, d.end)))
            return f"{name}({', '.join(types)})"
    return name


def template_overloads(source: Source) -> list[str]:
    """The templates that have the kernel's name, with their parameters, as in `f<T>(T*)`."""
    code, wanted = _dependencies(source), re.split("[<(]", source.name)[0].strip().lstrip(":")
    found: dict[str, None] = {}
    for d in code.named.get(wanted.rpartition("::")[2], ()):
        is_named = f"::{d.scope}{wanted.rpartition('::')[2]}".endswith(f"::{wanted}")
        if is_named and d.is_template and d.parameters and code.is_kernel(d):
            texts = code.tokens_in(d.file, d.start, d.parameters)
            if arguments := [p[-1] for p in _listed(texts[texts.index("template") + 1 :])]:
                types = map(_type_of, _listed(code.tokens_in(d.file, d.parameters, d.end)))
                found[f"{wanted}<{', '.join(arguments)}>({', '.join(types)})"] = None
    return list(found)


def _dependencies(source: Source) -> Dependencies:
    return dependencies_of(tuple(source.files.items()), source.defines)


def _spelt_arguments(code: Dependencies, names: set[str]) -> dict[str, list[str]]:
    """For each of these templates, the lists of arguments that mean the same in any scope."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for text in code.texts.values():
        for at, token in enumerate(text.tokens):
            if token.text in names:
                after = [t.text for t in text.tokens[at + 1 : at + 60]]
                arguments = _listed(after) if after[:1] == ["<"] != after[1:2] else []
                words = code.expanded(word for argument in arguments for word in argument)
                if arguments and all(w in code.macros or _LITERAL.fullmatch(w) for w in words):
                    found[token.text][", ".join(map(_spelt, arguments))] = None
    return {name: list(arguments) for name, arguments in found.items()}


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
