"""Standing in for the submitter's script, whose functions and classes came by value.

`pickle` finds them by name in `__main__`, and a child that `multiprocessing` starts anew is sent
them, since it cannot import the script.
"""

import contextlib
import inspect
import multiprocessing.spawn
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

from moorage_protocol import codec


class Script:
    def __init__(self, main: ModuleType) -> None:
        self._defined: dict[str, Any] = {}
        self._globals: dict[FunctionType, dict[str, Any]] = {}
        self.function: Any = None
        """That of the running job. It may have been unpickled for an earlier one."""
        main.__getattr__ = self._find  # type: ignore[method-assign]
        codec.Definitions.on_arrival = self._note
        prepare = multiprocessing.spawn.get_preparation_data

        def prepare_with_script(name: str) -> dict[str, Any]:
            return prepare(name) | {"moorage_script": _ForChild(self._pickled())}

        multiprocessing.spawn.get_preparation_data = prepare_with_script

    def clear(self) -> None:
        self.function = None
        self._defined.clear()
        self._globals.clear()

    def _note(self, value: Any, names: dict[str, Any]) -> None:
        if getattr(value, "__module__", "") == "__main__" and value.__qualname__.isidentifier():
            replaced = self._defined.get(value.__qualname__)
            if type(replaced) is FunctionType and replaced is not vars(value).get("__wrapped__"):
                self._globals.pop(replaced, None)
            self._defined[value.__qualname__] = value
            if type(value) is FunctionType:
                self._globals[value] = names

    def _definitions(self) -> dict[str, Any]:
        found = dict(self._defined)
        name = getattr(self.function, "__qualname__", "")
        if name.isidentifier() and getattr(self.function, "__module__", "") == "__main__":
            found[name] = self.function
        return found

    def _find(self, name: str) -> Any:
        if not name.startswith("__"):
            defined = self._definitions()
            for function in (self.function, defined.get(name), *defined.values()):
                names = getattr(inspect.unwrap(function), "__globals__", {})  # type: ignore[arg-type]
                if name in names and names.get("__name__") == "__main__":
                    return names[name]
            if name in defined:
                return defined[name]
            for kind in codec.rebuilt_classes:  # A resident object's, from an earlier job.
                if kind.__qualname__ == name:
                    return kind
        raise AttributeError(name)

    def _pickled(self) -> bytes:
        """With the globals that they came with, as running the script again would give."""
        first = self._globals

        class Pickler(codec.Pickler):
            def globals_of(self, function: FunctionType, now: dict[str, Any]) -> dict[str, Any]:
                return first.get(function, now)

        def dumps(value: object) -> bytes:
            return bytes(codec.dumps(value, buffers=False, pickler=Pickler)[0])

        defined = {name: self._find(name) for name in self._definitions()}
        with contextlib.suppress(Exception):
            return dumps(defined)
        for name in list(defined):  # One holds what cannot be pickled. The child may not need it.
            try:
                dumps(defined[name])
            except Exception:
                del defined[name]
        return dumps(defined)


class _ForChild:
    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_child, (sys.path, self._pickled)


def _start_child(path: list[str], pickled: bytes) -> None:
    sys.path[:] = path
    script = Script(sys.modules["__main__"])
    script._defined.update(pickle.loads(pickled))
