"""Sending the functions of a script that PyTorch has compiled. It cannot pickle those itself."""

import importlib
import inspect
import io
from typing import Any


def _load_script(saved: bytes) -> Any:
    return importlib.import_module("torch").jit.load(io.BytesIO(saved))


def _compile(function: Any, how: dict[str, Any]) -> Any:
    return importlib.import_module("torch").compile(function, **how)


def _how_compiled(compiled: Any) -> dict[str, Any]:
    """The arguments that `torch.compile` was given. Raises if this version keeps them elsewhere."""
    context = inspect.getclosurevars(compiled).nonlocals["self"]
    backend = context.callback
    while not type(backend).__name__.startswith("_TorchCompile"):
        backend = backend._torchdynamo_orig_backend
    how: dict[str, Any] = {"fullgraph": context.fullgraph, "dynamic": context._dynamic}
    if type(backend).__name__ == "_TorchCompileInductorWrapper":
        return how | {"options": dict(backend.config) or None}
    is_named = backend.compiler_name in importlib.import_module("torch").compiler.list_backends(())
    named = backend.compiler_name if is_named else backend.compiler_fn
    return {**how, **backend.kwargs, "backend": named}


def reduce_compiled(value: Any) -> Any:
    """For one that cannot be imported by its name."""
    kind = type(value)
    if kind.__name__ == "ScriptFunction" and kind.__module__.startswith("torch"):
        return _load_script, (value.save_to_buffer(),)
    if inspect.isfunction(value) and value.__code__.co_name == "compile_wrapper":
        try:
            return _compile, (vars(value)["__wrapped__"], _how_compiled(value))
        except (AttributeError, KeyError):
            pass
    return NotImplemented
