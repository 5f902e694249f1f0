"""The settings of a process that are cheap to read and to put back.

Stored checkpoints name a setting by its place among its library's, so a new one goes last.
"""

import _signal  # type: ignore[import-not-found]
import functools
import gc
import logging
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Setting(NamedTuple):
    read: Callable[[], Any]
    """May give a list or a dict that goes on changing."""
    write: Callable[[Any], object]


class Unchanging(dict[Any, Any]):
    """It need not be copied, and so it can be compared by identity."""


def _attribute(owner: object, name: str) -> Setting:
    return Setting(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _list(owner: object, name: str, then: Callable[[], None] = lambda: None) -> Setting:
    def write(items: list[Any]) -> None:
        getattr(owner, name)[:] = items
        then()

    return Setting(functools.partial(getattr, owner, name), write)


def _noticed(
    read: Callable[[], dict[Any, Any]],
    write: Callable[[Any], object],
    owner: object,
    *changers: str,
) -> Setting:
    """For one that is slow to read: that is done only after one of these functions was called."""
    known: list[Any] = []

    def noticing(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            finally:
                known.clear()

        return call

    def cached() -> Any:
        try:
            return known[0]
        except IndexError:
            known.append(value := Unchanging(read()))
            return value

    for name in changers:
        setattr(owner, name, noticing(getattr(owner, name)))
    return Setting(cached, write)


def _variables() -> Setting:
    environ = os.environb

    def write(wanted: dict[bytes, bytes]) -> None:
        for name in environ.keys() - wanted.keys():
            del environ[name]
        environ.update(wanted.items() - environ.items())

    return _noticed(lambda: dict(environ), write, os, "putenv", "unsetenv")


def _umask() -> Setting:
    last = 0o077

    def read() -> int:
        nonlocal last
        if (mask := os.umask(last)) != last:
            os.umask(last := mask)
        return mask

    return Setting(read, os.umask)


def _signals() -> Setting:
    def read() -> dict[int, Any]:
        return {number: signal.getsignal(number) for number in signal.valid_signals()}

    def write(wanted: dict[int, Any]) -> None:
        for number, handler in read().items():
            if handler != wanted[number]:
                signal.signal(number, wanted[number])

    return _noticed(read, write, _signal, "signal")


def _loggers() -> Setting:
    """By logger, and then by handler or by the name of an attribute that is not at its default."""
    defaults = {"level": logging.NOTSET, "propagate": True, "disabled": False}

    def read() -> dict[tuple[logging.Logger, Any], Any]:
        found: dict[tuple[logging.Logger, Any], Any] = {}
        for logger in (logging.root, *logging.root.manager.loggerDict.copy().values()):
            if isinstance(logger, logging.Logger):
                found |= {(logger, handler): True for handler in logger.handlers}
                own = ((name, getattr(logger, name)) for name in defaults)
                found |= {(logger, name): value for name, value in own if value != defaults[name]}
        return found

    def write(wanted: dict[tuple[logging.Logger, Any], Any]) -> None:
        for logger, what in read() | wanted:
            if isinstance(what, str):
                setattr(logger, what, wanted.get((logger, what), defaults[what]))
            elif (logger, what) in wanted:
                logger.addHandler(what)
            else:
                what.flush()
                logger.removeHandler(what)
        logging.root.setLevel(logging.root.level)  # This empties the caches of levels.

    return _noticed(read, write, logging.Logger, "__setattr__", "addHandler", "removeHandler")


def of_python() -> Iterator[Setting]:
    """Call this once in a process. The variables come first."""
    yield from (_variables(), _umask(), _signals(), _loggers())
    yield _list(logging.root, "handlers")
    yield Setting(functools.partial(getattr, logging.root.manager, "_disable"), logging.disable)
    yield from (_list(sys, "path"), _list(sys, "argv"))
    yield _list(warnings, "filters", warnings._filters_mutated)  # type: ignore[attr-defined]
    yield from (_attribute(sys, name) for name in ("stdin", "excepthook"))
    yield Setting(sys.getrecursionlimit, sys.setrecursionlimit)
    yield Setting(socket.getdefaulttimeout, socket.setdefaulttimeout)
    yield Setting(gc.isenabled, lambda on: gc.enable() if on else gc.disable())


def _of_multiprocessing(context: Any) -> Iterator[Setting]:
    yield _attribute(context._default_context, "_actual_context")


def _of_decimal(decimal: Any) -> Iterator[Setting]:
    def read() -> tuple[int, str]:
        return (context := decimal.getcontext()).prec, context.rounding

    yield Setting(read, lambda value: decimal.setcontext(decimal.Context(*value)))


def _of_numpy(numpy: Any) -> Iterator[Setting]:
    yield Setting(numpy.geterr, lambda value: numpy.seterr(**value))
    yield Setting(numpy.get_printoptions, lambda value: numpy.set_printoptions(**value))


def _or_none(setting: Setting) -> Setting:
    """PyTorch refuses to tell its older flags for TF32 once a job has set the newer ones."""

    def read() -> Any:
        try:
            return setting.read()
        except RuntimeError:
            return None

    return Setting(read, setting.write)


def _of_torch(torch: Any) -> Iterator[Setting]:
    def default_device() -> Any:  # The public call would start CUDA.
        context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        return context and context.device

    def set_deterministic(value: tuple[bool, bool]) -> None:
        torch.use_deterministic_algorithms(value[0], warn_only=value[1])

    def deterministic() -> tuple[bool, bool]:
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        return torch.are_deterministic_algorithms_enabled(), warns

    backends, partial = torch.backends, functools.partial
    yield Setting(torch._C._get_default_device, lambda _: None)
    yield Setting(torch.is_inference_mode_enabled, lambda _: None)
    yield Setting(torch.get_default_dtype, torch.set_default_dtype)
    yield Setting(default_device, torch.set_default_device)
    yield Setting(torch.is_grad_enabled, torch.set_grad_enabled)
    yield Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled)
    yield Setting(torch.get_num_threads, torch.set_num_threads)
    yield Setting(deterministic, set_deterministic)
    yield Setting(torch.is_autocast_enabled, torch.set_autocast_enabled)
    yield Setting(
        partial(torch.is_autocast_enabled, "cpu"), partial(torch.set_autocast_enabled, "cpu")
    )
    yield _or_none(Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision))
    yield _or_none(_attribute(backends.cudnn, "allow_tf32"))
    yield from (
        _attribute(backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")
    )
    inner = (getattr(backends.cudnn, name, None) for name in ("conv", "rnn"))
    for owner in (backends, backends.cudnn, backends.cuda.matmul, *inner):
        yield _attribute(owner, "fp32_precision")
    yield _attribute(getattr(backends.mkldnn, "matmul", None), "fp32_precision")


def _of_cupy(cupy: Any) -> Iterator[Setting]:
    yield Setting(cupy.cuda.get_allocator, cupy.cuda.set_allocator)


def _of_jax(jax: Any) -> Iterator[Setting]:
    config = jax.config
    names = "enable_x64", "default_matmul_precision", "debug_nans", "disable_jit", "default_device"
    for name in (f"jax_{name}" for name in names):
        yield Setting(
            functools.partial(getattr, config, name), functools.partial(config.update, name)
        )


OF_LIBRARIES: dict[str, Callable[[Any], Iterator[Setting]]] = {
    "multiprocessing.context": _of_multiprocessing,
    "decimal": _of_decimal,
    "numpy": _of_numpy,
    "torch": _of_torch,
    "cupy": _of_cupy,
    "jax": _of_jax,
}
"""By module. A setting that its version lacks is left out. One that stays changed ends a runner."""
