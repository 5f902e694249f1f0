"""Prints, as JSON, whether workers can run on this host and what to do if not."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence

import msgspec

from moorage_protocol.errors import Error
from moorage_protocol.format.units import show_bytes
from moorage_protocol.host.daemon_config import Finding, WorkerPlan
from moorage_protocol.host.state_dir import Home
from moorage_workers.isolation import landlock, levels
from moorage_workers.isolation.sandboxes import Sandboxes
from moorage_workers.worker import images
from moorage_workers.worker.device.find_engines import candidates, trial
from moorage_workers.worker.device.nvml import DiscoveryError, driver_cuda_version, survey
from moorage_workers.worker.device.run_probes import probe, prove
from moorage_workers.worker.suspension.gpu import Gpu
from moorage_workers.worker.suspension.probe import probe_suspension

_GIVES = {
    "namespaces": "jobs see none of Moorage's files, and only their own processes and GPUs",
    "landlock": "jobs cannot open Moorage's files or each other's, or look into other processes",
    "none": "jobs can do all that the worker can, so it takes only those of the cluster's owner",
}
_ADVICE = "For `namespaces`, allow user namespaces, or run the worker as root outside a container"


def _probed(plan: WorkerPlan, check: str, gpu: str) -> Iterator[Finding]:
    try:
        device = probe(gpu)
    except Error as error:
        yield Finding(check, False, str(error))
        return
    yield Finding(check, True, f"{device.model}, {show_bytes(device.memory)}: the probe passed")
    proof = prove(gpu, device)
    passed = "every mechanism passed" if proof.installed else "for chats, install moorage[text]"
    yield Finding(f"{check} text", not proof.failures, proof.failures or passed)
    for settings, format in candidates(plan, gpu) if proof.installed else ():
        found = trial(settings, format, gpu, device, again=True)
        applied = ", ".join(found.offer.features) if found.offer else ""
        text = f"offered{f', with {applied}' * bool(applied)}"
        text = f"not offered: {found.problem}" if found.problem else text
        is_named = settings in plan.engines
        yield Finding(
            f"{check} {settings.name}", bool(found.offer) or not is_named, f"{format}: {text}"
        )


def _in_sandboxes(gpus: Sequence[str]) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        plan = WorkerPlan(folder)
        sandboxes = Sandboxes(plan, Home(folder))
        with contextlib.closing(sandboxes.scratch):
            *failed, (level, _) = levels.tried(sandboxes, plan, "")
            no_images = images.problem(sandboxes, "")
            devices = [*map(Gpu, gpus)] if gpus else (None,)
            no_suspension = "; ".join({probe_suspension(sandboxes, gpu) for gpu in devices} - {""})
    text = f"{level}: {_GIVES[level]}"
    if level == "landlock" and landlock.version() < landlock.VERSION_WITH_SIGNALS:
        text += ". Before Linux 6.12 they can still signal other processes"
    text += "".join(f". Not {name}, as {why}" for name, why in failed)
    yield Finding("isolation", level != "none", text + (f". {_ADVICE}" if failed else ""))
    for name, problem in (("images", no_images), ("suspension", no_suspension)):
        yield Finding(name, True, f"not offered: {problem}" if problem else "offered")


def _gpus() -> list[str]:
    with contextlib.suppress(DiscoveryError):
        return [gpu.uuid for gpu in survey()[0]]
    return []


def findings(plan: WorkerPlan) -> Iterator[Finding]:
    yield from _probed(plan, "cpu", "")
    try:
        yield from _in_sandboxes(_gpus())
    except (Error, OSError) as error:
        yield Finding("isolation", False, str(error))
    try:
        (gpus, lost), version = survey(), driver_cuda_version()
    except DiscoveryError as error:
        yield Finding("driver", False, str(error))
        return
    if version is None:
        yield Finding("driver", True, "no NVIDIA driver, so workers use the CPU")
        return
    hidden = "; no GPU is visible (see CUDA_VISIBLE_DEVICES), so workers use the CPU"
    yield Finding("driver", True, f"CUDA {version[0]}.{version[1]}{'' if gpus else hidden}")
    for gpu in lost:
        yield Finding(gpu.label, False, f"NVML cannot reach it: {gpu.problem}")
    for gpu in gpus:
        yield from _probed(plan, gpu.label, gpu.uuid)


if __name__ == "__main__":
    given = msgspec.json.decode(os.fsencode(sys.argv[1]), type=WorkerPlan)
    sys.stdout.buffer.write(msgspec.json.encode(list(findings(given))))
