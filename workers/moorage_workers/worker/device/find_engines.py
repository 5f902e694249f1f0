"""Which outside engines a worker has, and what each proves. The answers are remembered."""

import contextlib
import fcntl
import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from moorage_protocol.capabilities.engine_offers import EngineOffer
from moorage_protocol.capabilities.worker_report import Device
from moorage_protocol.host.daemon_config import WorkerPlan, command
from moorage_protocol.host.engine_settings import KNOWN, EngineSettings
from moorage_workers.inference.outside.recipes import recipe_of
from moorage_workers.worker.device import run_probes, software

log = logging.getLogger("moorage")

_PROBE_SECONDS = 360
_FAILURE_SECONDS = 3600
"""How long a failure is remembered, so that a broken engine does not slow every start."""


class Trial(msgspec.Struct):
    offer: EngineOffer | None = None
    problem: str = ""


def candidates(plan: WorkerPlan, gpu: str) -> Iterator[tuple[EngineSettings, str]]:
    """Each engine with each of its formats. Those in the settings come first."""
    named = {settings.name: settings for settings in plan.engines}
    others = [EngineSettings(name) for name in KNOWN if plan.find_engines and name not in named]
    packages = dict(software.installed_packages()).keys()
    for settings in (*plan.engines, *others):
        recipe = recipe_of(settings)
        is_here = os.path.isabs(recipe.program[0]) and packages >= {*recipe.packages}
        suits = ("cuda" if gpu else "cpu") in recipe.on_device
        if settings.enabled and suits and (is_here or settings.name in named):
            for format in recipe.formats:
                if not (recipe.packages and format == "adapter" and "peft" not in packages):
                    yield settings, format


def _remembered_in(settings: EngineSettings, format: str, gpu: str, device: Device) -> Path:
    recipe, versions = recipe_of(settings), dict(software.installed_packages())
    files = [word for word in (*recipe.program, *settings.args) if os.path.isfile(word)]
    programs = [(file, os.stat(file).st_size, os.stat(file).st_mtime_ns) for file in files]
    packages = [versions.get(name) for name in (*recipe.packages, recipe.name, "peft")]
    hardware = (gpu, device) if gpu else os.uname()
    return run_probes.proof_file((settings, format, hardware, programs, packages))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The workers of one host start together, and only one need try."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield


def _try(settings: EngineSettings, format: str, gpu: str, device: Device) -> Trial:
    text = "trying the engine %s with %s. That delays this start, but not later ones."
    log.warning(text, settings.name, format)
    given = msgspec.json.encode(settings).decode(), format, str(device.memory)
    argv = [*command("moorage_workers.probes.outside"), str(os.getpid()), "cuda" if gpu else "cpu"]
    pipe = subprocess.PIPE
    env = run_probes.environment(gpu)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [*argv, *given, folder], env=env, stdout=pipe, stderr=pipe, process_group=0
        ) as process,
    ):
        try:
            found, said = process.communicate(timeout=_PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            return Trial(problem=f"its probe did not end in {_PROBE_SECONDS} s")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        return Trial(problem=said.decode(errors="replace").strip()[-2000:] or "its probe crashed")
    return Trial(msgspec.json.decode(found, type=EngineOffer))


def trial(
    settings: EngineSettings, format: str, gpu: str, device: Device, again: bool = False
) -> Trial:
    """`again` does not take a remembered failure's word."""
    with _locked(path := _remembered_in(settings, format, gpu, device)):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            known = msgspec.json.decode(path.read_bytes(), type=Trial)
            if known.offer or (not again and time.time() - path.stat().st_mtime < _FAILURE_SECONDS):
                return known
        made = _try(settings, format, gpu, device)
        run_probes.remember(path, msgspec.json.encode(made))
        return made


def find(plan: WorkerPlan, device: Device) -> list[tuple[EngineSettings, EngineOffer]]:
    gpu, found = "" if device.simulated else plan.gpu, []
    wanted = list(candidates(plan, gpu))
    with ThreadPoolExecutor(1 if gpu else min(os.cpu_count() or 1, 4)) as pool:
        trials = list(pool.map(lambda each: trial(each[0], each[1], gpu, device), wanted))
    for (settings, format), made in zip(wanted, trials, strict=True):
        if offer := made.offer:
            found.append((settings, offer))
        else:
            log.warning(
                "the engine %s is not offered for %s: %s", settings.name, format, made.problem
            )
    return found
