"""Which of a source's declarations a kernel may depend on, judged by the names that they use."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from moorage_protocol.nvrtc import tokens
from moorage_protocol.nvrtc.outline import Declaration, outline
from moorage_protocol.nvrtc.tokens import Macro, words_of
from moorage_protocol.record import Pairs

Span = tuple[str, int, int]  # A file, and offsets in it.

_ON_DEVICE = {"__global__", "__device__", "__constant__", "__shared__", "__managed__"}


class Dependencies:
    """It errs towards more: two things that share a name count as one."""

    def __init__(self, files: Pairs, defines: Pairs) -> None:
        self.texts = {file: tokens.read(text) for file, text in files}
        self.macros: dict[str, Macro] = {}
        given = tokens.read("".join(f"#define {name} {body}\n" for name, body in defines))
        for text in (given, *self.texts.values()):
            for name, parts, *_ in text.directives:
                if name == "define" and parts:
                    self.macros.setdefault(parts[0], Macro()).add(parts[1:])
        in_code = {token.text for text in self.texts.values() for token in text.tokens}
        self._mark_pragmas()
        for name in sorted(in_code & self.macros.keys()):
            macro = self.macros[name]
            inner = (self.macros[w] for w in self.expanded(macro.words) if w in self.macros)
            for declaring in [each for each in inner if each.declares]:
                macro.declares = True
                macro.names |= declaring.names
        found = [d for f, text in self.texts.items() for d in outline(f, text.tokens, self.macros)]
        # What is included in the middle of a declaration is a part of that one.
        inside = (self.included(d.file, d.start, d.end) for d in found if d.kind != "unsplit")
        fragments = {file for files in inside for file in files}
        classes = {name for d in found if d.members for name in d.names}
        self.declarations = [
            # Whatever uses a member also leads to its class, and few things share that name.
            replace(d, names=frozenset([d.owner])) if d.owner in classes else d
            for d in found
            if d.file not in fragments
        ]
        self.named: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in self.declarations:
            for name in declaration.names:
                self.named[name].append(declaration)
        groups = (group for text in self.texts.values() for group in text.groups)
        self.tested = {macro for group in groups for macro in group.tested}
        self.in_std = {
            name.text
            for text in self.texts.values()
            for scope, _, name in zip(text.tokens, text.tokens[1:], text.tokens[2:], strict=False)
            if scope.text == "std"
        }
        self._words = functools.cache(self._words_in)

    def _mark_pragmas(self) -> None:
        users: dict[str, list[str]] = defaultdict(list)
        for name, macro in self.macros.items():
            for word in macro.outside:
                users[word].append(name)
        unknown = {name: len(macro.outside) for name, macro in self.macros.items()}
        queue = [word for word in ("_Pragma", "__pragma") if word not in self.macros]
        for word in queue:
            for name in users[word]:
                unknown[name] -= 1
                if not unknown[name]:
                    self.macros[name].is_pragma = True
                    queue.append(name)

    def expanded(self, words: Iterable[str]) -> set[str]:
        """With the words of the macros among them."""
        found, queue = set(), list(words)
        for word in queue:
            if word not in found:
                found.add(word)
                queue += self.macros[word].words if word in self.macros else ()
        return found

    def is_kernel(self, declaration: Declaration) -> bool:
        return "__global__" in self.expanded(declaration.specifiers)

    def is_on_device(self, declaration: Declaration) -> bool:
        return bool(_ON_DEVICE & self.expanded(declaration.specifiers))

    def is_for_host(self, declaration: Declaration) -> bool:
        """Whether nvcc would let no kernel use it."""
        words = self.expanded(declaration.specifiers)
        # A missing header may define such a word as __device__.
        unknown = (w for w in words if w not in self.macros and w not in self.named)
        return (
            declaration.kind in ("function", "variable")
            and not words & {*_ON_DEVICE, "constexpr", "consteval"}
            and not any(word.isupper() and len(word) > 1 for word in unknown)
        )

    def reach(
        self, roots: Iterable[Declaration], words: Iterable[str], without: Collection[Span]
    ) -> tuple[set[Declaration], set[str]]:
        """The declarations and words that `roots` and `words` lead to, outside `without`."""
        reached: set[Declaration] = set()
        seen: set[str] = set()
        queue: list[Declaration | str] = [*roots, *words]
        for item in queue:
            if isinstance(item, str) and item not in seen:
                seen.add(item)
                queue += self.named.get(item, ())
                queue += self.macros[item].words if item in self.macros else ()
            elif isinstance(item, Declaration) and item not in reached:
                reached.add(item)
                for span in remaining(item, without):
                    queue += self._words(*span) - seen
        return reached, seen

    def with_users(
        self, used: Iterable[Declaration], among: Iterable[Declaration], without: Collection[Span]
    ) -> set[Declaration]:
        """`used`, and those `among` the others that lead to a type or constant of them."""
        users: dict[str, list[Declaration]] = defaultdict(list)
        for d in among:
            for word in {word for span in remaining(d, without) for word in self._words(*span)}:
                users[word].append(d)
        found, queue = set(), list(used)
        for d in queue:
            if d not in found:
                found.add(d)
                if d.kind == "other" and not d.specializes:
                    queue += [user for name in d.names for user in users.pop(name, ())]
        return found

    def included(self, file: str, start: int, end: int) -> set[str]:
        found: set[str] = set()
        own = self.texts[file].includes
        first, last = (bisect.bisect_left(own, at, key=lambda i: i.start) for at in (start, end))
        queue = [include.header for include in own[first:last]]
        for header in queue:
            if header in self.texts and header not in found:
                found.add(header)
                queue += [include.header for include in self.texts[header].includes]
        return found

    def tokens_in(self, file: str, start: int, end: int) -> list[str]:
        return [token.text for token in self.texts[file].tokens_between(start, end)]

    def _words_in(self, file: str, start: int, end: int) -> frozenset[str]:
        texts = self.tokens_in(file, start, end)
        texts += [t.text for f in self.included(file, start, end) for t in self.texts[f].tokens]
        pairs = zip(["", *texts], texts, strict=False)
        free = (text for before, text in pairs if before not in (".", "->") or text in self.macros)
        return frozenset(words_of(free))


def remaining(declaration: Declaration, without: Collection[Span]) -> Iterator[Span]:
    """Its text, less the functions and bodies that are in `without`."""
    file, at = declaration.file, declaration.start
    if (file, at, declaration.end) in without:
        return
    for part in (*declaration.members, declaration):
        for start in (part.start, part.body):
            if (file, start, part.end) in without:
                if start > at:
                    yield file, at, start
                at = part.end
                break
    if at < declaration.end:
        yield file, at, declaration.end


@functools.lru_cache(maxsize=8)
def dependencies_of(files: Pairs, defines: Pairs) -> Dependencies:
    return Dependencies(files, defines)
