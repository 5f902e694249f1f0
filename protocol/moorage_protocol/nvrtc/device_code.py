"""A source without the host's code and headers, which NVRTC cannot compile.

Nothing that is left out may change what the kernel does, and C++ has many ways to use a declaration
without naming it. So every declaration stays until it fails to compile, except other kernels and
the host's variables, which only a name can lead to. One that fails goes only if it is the host's,
or if the kernel cannot depend on it. A function loses its body first: a call of it then fails,
instead of finding another overload.
"""

import bisect
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from moorage_protocol.nvrtc import conditions, host_headers, stub_headers, unnamed_uses
from moorage_protocol.nvrtc.dependencies import Span, dependencies_of, remaining
from moorage_protocol.nvrtc.errors import CompileError
from moorage_protocol.nvrtc.lasting_directives import Pragmas, first_lost
from moorage_protocol.nvrtc.outline import Declaration
from moorage_protocol.nvrtc.ptx import SourceLine
from moorage_protocol.nvrtc.source import Source
from moorage_protocol.nvrtc.tokens import blank

INCLUDE_HINT = "give its folder with -I (in Python, `include_dirs`)"


class DeviceCode:
    """For the kernel that `source` names. Without a name, for the signatures of all kernels."""

    def __init__(self, source: Source, compiles: Callable[[str], bool]) -> None:
        """`compiles` says whether NVRTC has a header and can compile it."""
        self._source = source
        self._code = code = dependencies_of(tuple(source.files.items()), source.defines)
        self._words = re.findall(r"\w+", source.name)
        kernels = [d for d in code.declarations if code.is_kernel(d)]
        name = re.findall(r"\w+", re.split("[<(]", source.name)[0])[-1:]
        by_macro = [d for d in kernels if name and d.names & code.macros.keys()]
        self._kernels = {*([d for d in kernels if d.names & {*name}] or by_macro or kernels)}
        self._without: set[Span] = {
            (d.file, d.start, d.end) for d in code.declarations if d.kind == "instantiation"
        }
        if not source.name:
            self._without |= {(d.file, d.body, d.end) for d in kernels if d.body < d.end}
        self.may_have_kernels = bool(kernels) or any(d.kind == "unsplit" for d in code.declarations)
        self.failed_kernels: list[str] = []
        includes = (i for text in code.texts.values() for i in text.includes)
        foreign = {i.header: i for i in includes if i.header not in source.files}
        self.headers_left_out = [
            header
            for header, include in foreign.items()
            if header not in stub_headers.HOST_HEADERS
            and host_headers.is_known(header, include.quoted)
            and (host_headers.is_standard(header) or not compiles(header))
        ]
        self._absent = set(self.headers_left_out)
        self._by_file: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in code.declarations:
            self._by_file[declaration.file].append(declaration)
        self._namespaces = {"std", *(n for d in code.declarations for n in d.scope.split("::"))}
        self._follow_names()
        self._drop_launches()
        self._drop_bodies()

    def _follow_names(self) -> None:
        """Sets three sets of declarations, each a part of the next.

        The kernel may depend on the needed ones. The reached ones are also those that other device
        code leads to, and keep their bodies while these compile. The kept ones are compiled.
        """
        code = self._code
        roots = [*self._kernels, *(d for d in code.declarations if d.kind == "unsplit")]
        on_device = [d for d in code.declarations if code.is_on_device(d) and not code.is_kernel(d)]
        needed, words = code.reach(roots, self._words, self._without)
        if any(code.macros[word].pastes for word in words & code.macros.keys()):
            roots += on_device  # A name that is pasted together may be that of any of them.
            needed, words = code.reach(roots, self._words, self._without)
        roots += unnamed_uses.specializations(code, needed, words)
        self._needed, self._needed_words = code.reach(roots, self._words, self._without)
        unnamed = [d for d in code.declarations if not d.names or d.kind == "macro"]
        roots += on_device + unnamed
        self._overloads = unnamed_uses.overloads(
            code, self._needed, words, code.reach(roots, self._words, self._without)[1]
        )
        roots += self._overloads
        self._reached, self._reached_words = code.reach(roots, self._words, self._without)
        self._kept = {d for d in code.declarations if d in self._reached or not self._needs_name(d)}

    def _outside(self, chosen: Collection[Declaration]) -> list[Declaration]:
        """The other declarations, and their members."""
        others = (outer for outer in self._code.declarations if outer not in chosen)
        return [d for outer in others for d in (outer, *outer.members)]

    def _needs_name(self, d: Declaration) -> bool:
        """Whether it has no effect unless something names it, or its class."""
        is_definition = d.kind == "function" and (bool(d.owner) or d.names == {"main"})
        is_for_host = (d.kind == "variable" or is_definition) and self._code.is_for_host(d)
        return self._code.is_kernel(d) or (is_for_host and not d.specializes)

    def _drop_launches(self) -> None:
        """NVRTC would take the host's launches for the device's, and ask for linking."""
        for d in self._outside(self._needed):
            is_constant = (
                d.kind == "other" and not d.members and d not in self._reached
            )  # A lambda.
            start = d.start if is_constant else d.body
            launches = "<<<" in "".join(self._code.tokens_in(d.file, start, d.end))
            if launches and (is_constant or self._code.is_for_host(d)):
                self._without.add((d.file, start, d.end))
        self._follow_names()

    def _drop_bodies(self) -> None:
        for d in self._outside(self._reached):
            # The compiler may run such a body, or take the function's type from it.
            if d.body < d.end and not d.specifiers & {"auto", "constexpr", "consteval"}:
                self._without.add((d.file, d.body, d.end))

    def source(self) -> Source:
        """Everything that stays is in its old line."""
        files = {f: self._text(f, text, self._by_file[f]) for f, text in self._source.files.items()}
        text = files.pop(self._source.file)
        return replace(self._source, text=text, headers=tuple(files.items()))

    def stand_ins(self) -> str:
        """What nvcc and the headers that are left out would have declared."""
        own = {name for d in self._reached if d.kind != "macro" for name in d.names}
        own -= self._code.in_std  # As in `using std::forward;`.
        words = self._reached_words | self._code.expanded(self._code.tested)
        declared = own | self._code.macros.keys()
        stand_ins = stub_headers.stand_ins(words, declared, self.headers_left_out)
        return f"{stand_ins}\n{conditions.byte_orders(self._code)}"

    def _text(self, file: str, text: str, declarations: list[Declaration]) -> str:
        read = self._code.texts[file]
        characters = list(blank(text))
        at = 0
        for d in declarations:
            characters[at : d.start] = text[at : d.start]
            at = d.end
            for _, start, end in remaining(d, self._without) if d in self._kept else ():
                characters[start:end] = text[start:end]
        characters[at:] = text[at:]
        # An include inside a declaration goes with it.
        unwanted = {
            include.start
            for include in read.includes
            if include.header in self._absent or characters[include.start] != "#"
        }
        for name, parts, start, end, _ in read.directives:
            if start in unwanted:
                characters[start:end] = blank(text[start:end])
            elif not (name == "pragma" and parts[:1] in (("unroll",), ("nounroll",), ("omp",))):
                characters[start:end] = text[start:end]
        for outer in (d for d in declarations if d in self._kept):
            for d in (outer, *outer.members) if not self._is_gone(outer) else ():
                if self._has_lost_body(d) and not self._is_gone(d):
                    is_listed = d in self._kernels
                    characters[d.body] = "{" if is_listed else ";"
                    characters[d.end - 1] = "}" if is_listed else " "
        return "".join(characters)

    def _is_gone(self, declaration: Declaration) -> bool:
        return (declaration.file, declaration.start, declaration.end) in self._without

    def _has_lost_body(self, declaration: Declaration) -> bool:
        return (declaration.file, declaration.body, declaration.end) in self._without

    def _at(self, place: SourceLine) -> list[tuple[Declaration, Declaration]]:
        """The declarations in that line, each after the outermost one that it is in."""
        starts = self._code.texts[place.file].line_starts[place.line - 1 : place.line + 1]
        start, end = [*starts, sys.maxsize, sys.maxsize][:2]
        return [
            (outer, d)
            for outer in _overlapping(self._by_file[place.file], start, end)
            if outer in self._kept
            for d in (outer, *_overlapping(outer.members, start, end))
            if not self._is_gone(d)
        ]

    def is_needed(self, place: SourceLine) -> bool:
        """Whether the kernel may depend on that line."""
        found = self._at(place)
        return not found or any(outer in self._needed for outer, _ in found)

    def leave_out(self, errors: Iterable[SourceLine]) -> bool:
        """Leaves out what can be spared of the code in these lines. False if that is nothing."""
        before = len(self._without)
        suspects: dict[Declaration, Declaration] = {}
        for found in map(self._at, dict.fromkeys(errors)):
            found = [(outer, d) for outer, d in found if not self._is_sound_directive(d)]
            hosts = [(outer, d) for outer, d in found if self._code.is_for_host(d)]
            code = [(outer, d) for outer, d in found if d.kind != "pragma"]
            suspects |= {d: outer for outer, d in hosts or code or found}
        unreached = {d for d, outer in suspects.items() if outer not in self._reached}
        failing = self._code.with_users(unreached, self._kept - self._reached, self._without)
        self._without |= {(d.file, d.start, d.end) for d in failing}
        has_dropped = len(self._without) > before
        for d, outer in suspects.items():
            if d in failing or (has_dropped and outer in self._needed):
                continue  # An error in needed code may only follow from those in the rest.
            is_listed = not self._source.name and d in self._kernels and d.kind == "function"
            if outer in self._needed and not self._code.is_for_host(d) and not is_listed:
                continue
            if is_listed and not d.is_template:
                self.failed_kernels += [d.scope + name for name in d.names]
            has_body = d.body < d.end and not self._has_lost_body(d)
            if outer in self._needed and "virtual" in d.specifiers and not has_body:
                continue  # It has a part in the layout of its class.
            is_unnamed = d in self._overloads or "operator" in self._code.expanded(d.specifiers)
            if is_unnamed and d is outer and not has_body and not self._code.is_for_host(d):
                continue  # No name shows who uses it, and another function could take its place.
            self._without.add((d.file, d.body if has_body else d.start, d.end))
        self._follow_names()
        return len(self._without) > before

    def _is_sound_directive(self, d: Declaration) -> bool:
        """Whether it is a using-directive that cannot be the cause of an error in its line."""
        texts = [] if d.names else self._code.tokens_in(d.file, d.start, d.end)
        return texts[:2] == ["using", "namespace"] and texts[-2] in self._namespaces

    def _left_out(self) -> Iterator[Span]:
        for d in self._code.declarations:
            at = d.start
            for _, start, end in remaining(d, self._without) if d in self._kept else ():
                yield d.file, at, start
                at = end
            yield d.file, at, d.end

    def check_directives(self) -> None:
        """Raises if code that is left out has a pragma or a #define that acts beyond it."""
        if place := first_lost(self._code, self._left_out(), self._needed_words):
            raise CompileError(
                f"{place.file}({place.line}): error: this pragma or macro may change the kernel, "
                "but it is inside code that is left out.\nMove it out of that function or class.",
                place.line if place.file == self._source.file else 0,
            )

    def check_macros(self, given: Collection[str]) -> None:
        """Raises if a header that is left out may decide an #if that the kernel depends on."""
        unnamed = (d for d in self._reached if not d.names and not self._code.is_for_host(d))
        deciding = {*self._needed, *self._overloads, *unnamed}
        ordered = (d for d in self._code.declarations if d in deciding)
        spans = [span for d in ordered for span in remaining(d, self._without)]
        spans += Pragmas(self._code).spans()
        for macro, (file, line) in conditions.undecided(self._code, spans, self._needed_words):
            is_known = macro in given or stub_headers.has_macro(macro)
            for header in () if is_known else self.headers_left_out:
                if host_headers.may_define(header, macro):
                    raise CompileError(
                        f"{file}({line}): error: the kernel depends on the macro {macro}, which "
                        f"{header} may define, and that header was not found or is only for the "
                        f"host.\nSet the macro with -D or -U, or {INCLUDE_HINT}.",
                        line if file == self._source.file else 0,
                    )


def _overlapping(ordered: Sequence[Declaration], start: int, end: int) -> Sequence[Declaration]:
    first = bisect.bisect_right(ordered, start, key=lambda d: d.end)
    return ordered[first : bisect.bisect_left(ordered, end, key=lambda d: d.start)]
