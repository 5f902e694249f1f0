"""The user's files at one moment, and which of them some work depends on."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from moorage.client.code import references
from moorage.client.code.references import ANY_MODULE, SCRIPTS, SETS_VARIABLES, References
from moorage_protocol.launch import CodeRoot, SnapshotFile
from moorage_protocol.payloads import SALT, PayloadFiles


@dataclass(frozen=True)
class Source:
    path: Path
    content: bytes
    executable: bool

    @functools.cached_property
    def references(self) -> References:
        if self.path.suffix not in SCRIPTS and not self.content.startswith(b"#!"):
            return frozenset()
        text = self.content.decode(errors="replace")
        return (references.in_source if self.path.suffix == ".py" else references.in_shell)(text)


class Snapshot:
    def __init__(
        self, roots: tuple[CodeRoot, ...], sources: dict[Path, Source], files: PayloadFiles
    ) -> None:
        """Each source is under one of the roots. It is stored at once."""
        self.roots, self.sources = roots, sources
        self.names: dict[Path, bytes] = {}
        self._shipped: set[Path] = set()
        for path in sources:
            whole = os.fsencode(path)
            root = next(r for r in roots if (whole + b"/").startswith(r.path.rstrip(b"/") + b"/"))
            self.names[path] = os.path.normpath(root.name + b"/" + whole[len(root.path) :])
            if root.shipped:
                self._shipped.add(path)
        self.store(files)
        self.sets_variables = functools.lru_cache(maxsize=256)(self._sets_variables)
        self.digest_for = functools.lru_cache(maxsize=256)(self._digest_for)

    def store(self, files: PayloadFiles) -> None:
        order = sorted(self.sources, key=self.names.__getitem__)
        listing = [SnapshotFile(self.names[path], self.sources[path].executable) for path in order]
        parts = [msgspec.msgpack.encode(listing), *(self.sources[path].content for path in order)]
        # Unsalted, so that equal code is stored and unpacked once, whoever sends it.
        self.ref = files.ref_of(parts, bytes(SALT))
        if not files.touch(self.ref):
            files.store_file(parts, bytes(SALT))

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """Each file by its own name, and by those of the packages that it is in."""
        found: dict[str, list[Path]] = {}
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        for path in self.sources:
            found.setdefault(path.name, []).append(path)
            # The script's functions travel by value, so the rest of it may change.
            is_script = main and str(path) == os.path.abspath(main) and path.stem not in sys.modules
            if path.suffix == ".py" and not is_script:
                found.setdefault(path.stem, []).append(path)
                for package in path.parents:
                    if package / "__init__.py" not in self.sources:
                        break
                    found.setdefault(package.name, []).append(path)
        return found

    def _named(self, names: Iterable[str]) -> set[Path]:
        found: set[Path] = set()
        for name in names:
            if name == ANY_MODULE:
                modules = (paths for word, paths in self._by_name.items() if "." not in word)
                return found.union(*modules)
            script = [os.path.basename(name)] if name.endswith(SCRIPTS) or "/" in name else []
            for word in script if "/" in name else (*script, *name.split(".")):
                found.update(self._by_name.get(word, ()))
        return found

    def reached_from(self, names: References) -> set[Path]:
        """The files that code with these references names, directly or through other files."""
        reached: set[Path] = set()
        while new := self._named(names) - reached:
            reached |= new
            names = frozenset().union(*(self.sources[path].references for path in new))
        return reached

    def _sets_variables(self, names: References) -> bool:
        return any(SETS_VARIABLES in self.sources[p].references for p in self.reached_from(names))

    def _digest_for(self, names: References) -> bytes:
        """Of the files that such work may run. It does not depend on where the project lies."""
        sources = (self.sources[path] for path in self.reached_from(names) | self._shipped)
        each = (
            hashlib.sha256(os.fsencode(s.path.name) + b"/" + s.content).digest() for s in sources
        )
        return b"".join(sorted(each))
