"""A source without the host's code and headers, which NVRTC cannot compile.

Nothing that is left out may change what the kernel does. So a declaration goes only if no name
leads to it from the kernel, or if it is the host's and does not compile. A function loses its body
first: a call of it then fails, instead of finding another overload.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from moorage_protocol.nvrtc import conditions, host_headers, stub_headers
from moorage_protocol.nvrtc.dependencies import Span, dependencies_of, remaining
from moorage_protocol.nvrtc.errors import CompileError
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
        self._follow_names()

    def _follow_names(self) -> None:
        code = self._code
        roots = [*self._kernels, *(d for d in code.declarations if d.kind == "unsplit")]
        on_device = [d for d in code.declarations if code.is_on_device(d) and not code.is_kernel(d)]
        self._needed, self._needed_words = code.reach(roots, self._words, self._without)
        if any(code.macros[word].pastes for word in self._needed_words & code.macros.keys()):
            roots += on_device  # A name that is pasted together may be that of any of them.
            self._needed, self._needed_words = code.reach(roots, self._words, self._without)
        # Operators and pointers lead to code without naming it, so that stays while it compiles.
        unnamed = [d for d in code.declarations if not d.names or d.kind == "macro"]
        roots += on_device + unnamed
        self._kept, self._kept_words = code.reach(roots, self._words, self._without)

    def source(self) -> Source:
        """Everything that stays is in its old line."""
        by_file: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in self._code.declarations:
            by_file[declaration.file].append(declaration)
        files = {f: self._text(f, text, by_file[f]) for f, text in self._source.files.items()}
        text = files.pop(self._source.file)
        return replace(self._source, text=text, headers=tuple(files.items()))

    def stand_ins(self) -> str:
        """What nvcc and the headers that are left out would have declared."""
        own = {name for d in self._kept if d.kind != "macro" for name in d.names}
        own -= self._code.in_std  # As in `using std::forward;`.
        words = self._kept_words | self._code.tested
        return stub_headers.stand_ins(words, own | self._code.macros.keys(), self.headers_left_out)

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
        beyond = len(self._source.files[place.file]) + 1
        start, end = [*starts, beyond, beyond][:2]
        return [
            (outer, d)
            for outer in self._code.declarations
            if outer.file == place.file
            and outer.start < end
            and start < outer.end
            and outer in self._kept
            for d in (outer, *outer.members)
            if d.start < end and start < d.end and not self._is_gone(d)
        ]

    def is_needed(self, place: SourceLine) -> bool:
        """Whether the kernel may depend on that line."""
        found = self._at(place)
        return not found or any(outer in self._needed for outer, _ in found)

    def leave_out(self, errors: Iterable[SourceLine]) -> bool:
        """Leaves out what can be spared of the code in these lines. False if that is nothing."""
        before = len(self._without)
        suspects: dict[Declaration, Declaration] = {}
        for found in map(self._at, errors):
            hosts = [(outer, d) for outer, d in found if self._code.is_for_host(d)]
            suspects |= {d: outer for outer, d in hosts or found}
        for d, outer in suspects.items():
            is_listed = not self._source.name and d in self._kernels and d.kind == "function"
            if outer in self._needed and not self._code.is_for_host(d) and not is_listed:
                continue
            if is_listed and not d.is_template:
                self.failed_kernels += [d.scope + name for name in d.names]
            has_body = d.body < d.end and not self._has_lost_body(d)
            if outer in self._needed and "virtual" in d.specifiers and not has_body:
                continue  # It has a part in the layout of its class.
            is_operator = "operator" in self._code.expanded(d.specifiers)
            if is_operator and d is outer and not has_body and not self._code.is_for_host(d):
                continue  # No name shows who uses it, and a conversion could take its place.
            self._without.add((d.file, d.body if has_body else d.start, d.end))
        self._follow_names()
        return len(self._without) > before

    def check_macros(self, given: Collection[str]) -> None:
        """Raises if a header that is left out may decide an #if that the kernel depends on."""
        if all(map(host_headers.is_standard, self.headers_left_out)):
            return
        needed = (d for d in self._code.declarations if d in self._needed)
        spans = (span for d in needed for span in remaining(d, self._without))
        for macro, (file, line) in conditions.undecided(self._code, spans, self._needed_words):
            for header in self.headers_left_out:
                if macro not in given and host_headers.may_define(header, macro):
                    raise CompileError(
                        f"{file}({line}): error: the kernel depends on the macro {macro}, which "
                        f"{header} may define, and that header was not found or is only for the "
                        f"host.\nSet the macro with -D or -U, or {INCLUDE_HINT}.",
                        line if file == self._source.file else 0,
                    )
