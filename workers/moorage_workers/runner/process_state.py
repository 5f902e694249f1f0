"""Putting a process's settings back between jobs.

A module is imported only once, so what it sets as it is imported stays for later jobs.
"""

import contextlib
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from moorage_workers.runner import settings
from moorage_workers.runner.settings import Setting

Name = tuple[str, int]
"""A setting's library, or "" for Python, and its place among that one's settings."""


class Change(NamedTuple):
    setting: int
    before: Any
    after: Any

    def onto(self, value: Any) -> Any:
        """Of a list or a dict, only the items that changed."""
        before, after = self.before, self.after
        if all(isinstance(each, dict) for each in (value, before, after)):
            kept = {k: v for k, v in value.items() if k in after or k not in before}
            return kept | {k: v for k, v in after.items() if k not in before or before[k] != v}
        if type(value) is type(before) is type(after) is list and value != before:
            merged = [item for item in after if item in value or item not in before]
            return merged + [item for item in value if item not in before and item not in after]
        return after


def _copy(value: Any) -> Any:
    return value.copy() if type(value) in (list, dict) else value


def _unlike(one: dict[Any, Any], other: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in one.items() if key not in other or other[key] != value}


class ProcessState:
    def __init__(self) -> None:
        self._settings: list[Setting] = []
        self._names: list[Name] = []
        self._readers: list[Any] = []
        self._normal: list[Any] = []
        self._unmet = dict(settings.OF_LIBRARIES)
        self._add("", settings.of_python())
        for name in settings.OF_LIBRARIES:
            self.meet(name)

    def _add(self, library: str, found: Iterable[Setting]) -> None:
        with contextlib.suppress(AttributeError):
            for place, setting in enumerate(found):
                with contextlib.suppress(AttributeError, TypeError):
                    self._normal.append(_copy(setting.read()))
                    self._settings.append(setting)
                    self._names.append((library, place))
                    self._readers.append(setting.read)

    def meet(self, name: str) -> None:
        """As soon as a module is imported, before anything can change its settings."""
        if name in self._unmet and (module := sys.modules.get(name)):
            self._add(name, self._unmet.pop(name)(module))

    @property
    def has_other_variables(self) -> bool:
        return bool(self._readers[0]() != self._normal[0])

    @contextlib.contextmanager
    def noting(self, changes: list[Change]) -> Iterator[None]:
        """Adds to `changes` what the block has changed."""
        before = [_copy(read()) for read in self._readers]
        try:
            yield
        finally:
            before += self._normal[len(before) :]
            pairs = zip(before, (_copy(read()) for read in self._readers), strict=False)
            changes += (Change(n, old, new) for n, (old, new) in enumerate(pairs) if old != new)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """What the block changes is normal from then on."""
        changes: list[Change] = []
        try:
            with self.noting(changes):
                yield
        finally:
            for change in changes:
                is_only = self._normal[change.setting] == change.before
                now = change.after if is_only else change.onto(self._normal[change.setting])
                self._normal[change.setting] = now

    def apply(self, changes: list[Change]) -> None:
        """Make them again, until the job ends."""
        for change in changes:
            setting = self._settings[change.setting]
            if (wanted := change.onto(now := _copy(setting.read()))) != now:
                setting.write(wanted)

    def changes(self) -> dict[Name, tuple[Any, Any]]:
        """Each setting that is not normal, before and now. Of a dict, the items that differ."""
        found = {}
        if (values := [*map(operator.call, self._readers)]) != self._normal:
            for name, before, now in zip(self._names, self._normal, values, strict=False):
                if before != now:
                    both = isinstance(before, dict) and isinstance(now, dict)
                    pair = (_unlike(before, now), _unlike(now, before)) if both else None
                    found[name] = pair or (before, _copy(now))
        return found

    def redo(self, changes: dict[Name, tuple[Any, Any]]) -> None:
        """Make those of another process here."""
        places = {name: place for place, name in enumerate(self._names)}
        known = {places[name]: change for name, change in changes.items() if name in places}
        self.apply([Change(place, *c) for place, c in known.items() if c[1] is not None])

    def restore(self) -> bool:
        """False if something cannot be put back."""
        if [*map(operator.call, self._readers)] == self._normal:
            return True
        for setting, normal in zip(self._settings, self._normal, strict=False):
            if setting.read() != normal:
                setting.write(normal)
        if (now := [_copy(read()) for read in self._readers]) != self._normal:
            return False
        self._normal = now
        return True
