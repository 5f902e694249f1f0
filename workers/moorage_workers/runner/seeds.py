"""Fresh seeds for the global random generators, after a fork or a job that has set them."""

import ctypes
import functools
import os
import random
import sys
from collections.abc import Callable
from typing import Any


def renew() -> None:
    """In a new fork. Python renews its own generator."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)


def _torch_seeds(torch: Any) -> list[int]:
    return [g.initial_seed() for g in (torch.default_generator, *torch.cuda.default_generators)]


class Seeds:
    """Seeding takes longer than a short job, so it is done only if a generator was touched."""

    def __init__(self) -> None:
        self._python = False
        self._seed = random.seed
        for name in ("seed", "setstate"):
            setattr(random, name, self._noting(getattr(random, name)))
        self._numpy: tuple[object, ctypes.c_uint64, int] | None = None
        self._torch: list[int] = []

    def _noting(self, function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def noting(*args: Any, **kwargs: Any) -> None:
            self._python = True
            function(*args, **kwargs)

        noting.__qualname__ = function.__name__
        return noting

    def after_job(self) -> None:
        modules = sys.modules
        if self._python:
            self._python = False
            self._seed()
        if "numpy.random" in modules:
            self._check_numpy(modules["numpy.random"])
        if (torch := modules.get("torch")) and _torch_seeds(torch) != self._torch:
            torch.seed()
            self._torch = _torch_seeds(torch)
        if cupy := modules.get("cupy.random._generator"):
            cupy._random_states.clear()

    def _check_numpy(self, numpy: Any) -> None:
        """Compilers know NumPy's functions by identity, so its state is watched and not those."""
        generator, seen = numpy.get_bit_generator(), self._numpy
        if not seen or seen[0] is not generator or seen[1].value != seen[2]:
            numpy.seed()
            word = ctypes.c_uint64.from_address(generator.ctypes.state_address)
            self._numpy = generator, word, word.value
